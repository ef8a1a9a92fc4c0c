import json
import re

import pytest
from files import jsonl, lines
from hypothesis import assume, given
from hypothesis import strategies as st
from oracle import noise_image

from tvc import InputError
from tvc.cli.main import run
from tvc.core.answers import extract_answer
from tvc.core.documents import load_pages
from tvc.core.images import load_picture
from tvc.curate.editing import look_offsets, prune_reflections
from tvc.curate.options import CurateOptions
from tvc.curate.run import curate
from tvc.data.problems import ProblemSet
from tvc.data.sharegpt import ShareGpt
from tvc.data.source import DataOptions
from tvc.data.traces import read_examples
from tvc.grading.rules import grade
from tvc.policy.triggers import REFLECTION_MARKER
from tvc.runs.chains import Lengths
from tvc.synth.options import SynthOptions
from tvc.synth.run import synth

STEPS = [f"Bar {index} is {index}.5 tall." for index in range(20)]
CHAIN = " ".join([*STEPS[:12], "Wait, is it so?", *STEPS[12:], "The answer is 7."])
LONG_QUESTION = " ".join(f"word{index}" for index in range(25))


@pytest.fixture
def curated(folders, tmp_path):
    for seed in range(3):
        noise_image(seed, (40, 40)).save(tmp_path / f"{seed}.png")

    def curated(rows, out="out", **plan):
        if isinstance(rows, list):
            (tmp_path / "in.jsonl").write_text(jsonl(rows))
        source = tmp_path / "in.jsonl" if isinstance(rows, list) else rows
        lengths = Lengths(min_tokens=50, max_tokens=3000)
        summary = curate(
            source, tmp_path / out, model=str(folders["qwen2_vl"]), lengths=lengths, plan=CurateOptions(**plan)
        )
        return summary, lines(tmp_path / out / "traces.jsonl")

    return curated


def row(name, response=CHAIN, **fields):
    return {"id": name, "question": f"Why {name}?", "image": "0.png", "response": response} | fields


def test_every_trace_is_kept_or_counted_under_one_reason(curated, tmp_path, open_page):
    noise_image(1, (40, 40)).save(tmp_path / "resaved.bmp")
    (tmp_path / "test.jsonl").write_text(jsonl([{"question": LONG_QUESTION, "image": "resaved.bmp"}]))
    faults = [
        row("too_short", "It is 7."),
        row("too_long", " ".join(map(str, range(2000)))),
        row("loop", CHAIN + " It is tall." * 99),
        row("truncated", finish_reason="length"),
        row("too_many_reflections", " ".join(f"Let me check bar {index}." for index in range(30))),
        row("wrong_answer", answer=8),
        row("overlap", image="1.png"),
        row("overlap", question=f"Hint: think. {LONG_QUESTION.upper()}?"),
        row("duplicate", CHAIN.replace(" ", "  "), question="Why <b>kept</b>?"),
        {"id": "malformed", "frage": "Why?", "image": "0.png", "response": CHAIN},
        row("bad_image", image="gone.png"),
        {
            "id": "image_markers",
            "conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": CHAIN}],
        },
    ]
    rows = [row("<b>kept</b>", answer=7, caption="Bars."), row("text only", image=None), *faults]
    summary, kept = curated(rows, exclude=(str(tmp_path / "test.jsonl"),))
    assert [(each["id"], each["reason"]) for each in lines(tmp_path / "out/dropped.jsonl")] == [
        (fault["id"], fault["id"]) for fault in faults
    ]
    assert summary["kept"] + sum(summary["dropped"].values()) == len(rows)
    assert "line 14: 1 <image> markers but 0 images" in summary["failed"][2]["error"]
    assert [trace["looks"] for trace in kept] == [[{"text_offset": CHAIN.index(" Wait"), "caption": "Bars."}], []]
    assert (tmp_path / "out" / kept[0]["images"][0]).samefile(tmp_path / "0.png")
    page = open_page(tmp_path / "out/report.html")
    assert "Kept 2 of 14" in page.locator(".finding").inner_text()
    assert "Why <b>kept</b>?" in page.locator(".case").inner_text()


def test_pruning_takes_only_the_words_of_the_latest_markers():
    text = "Wait, one. Hmm, two. Let me check three. But wait, the sum is 4. Wait. Alternatively, x = 5."
    assert prune_reflections(text, 6)[0] == text
    assert prune_reflections(text, 3)[0] == "Wait, one. Hmm, two. Let me check three. The sum is 4. x = 5."
    assert prune_reflections(text, 0) is None
    assert prune_reflections("Wait, dx = 2. Hmm, abc + 3 is it.", 0)[0] == "dx = 2. abc + 3 is it."


# ¦ marks every place where a look must not fall.
PASSAGES = [
    "It is 3.¦5 cm.",
    "Wait,¦ is it?",
    "See e.g.¦ Table 1.",
    "$$ a = 1.¦ B = 2.¦\n\nC $$ holds.",
    "So $x = 1.¦ Y$ holds.",
]
PASSAGES += [
    "```\nx = 1.¦ Y = 2¦\n\nZ = 3\n```\nDone.",
    "We have:¦\n\nThe sum.",
    "\n1.¦ Add them.",
    "很高。",
    "\n\n",
    "Hmm.",
]
PASSAGES += ["\\[ a.¦ B \\] is it.", "It is (see below.¦ Really) so."]
texts = st.lists(st.sampled_from(PASSAGES), max_size=25).map(
    lambda parts: " ".join([*parts, "The answer is¦ 7.¦ Good."])
)


@given(texts, st.integers(1, 5))
def test_no_look_falls_in_a_sentence_a_formula_a_code_block_or_the_answer(marked, count):
    forbidden = {match.start() - index for index, match in enumerate(re.finditer("¦", marked))}
    offsets = look_offsets(text := marked.replace("¦", ""), count)
    assert forbidden.isdisjoint(offsets)
    assert len(set(offsets)) == len(offsets) <= count
    assert all(0 < offset < text.index("The answer is") for offset in offsets)


@given(texts, st.integers(0, 4))
def test_pruning_meets_the_cap_and_keeps_the_answer(marked, cap):
    pruned, _ = prune_reflections(text := marked.replace("¦", ""), cap)
    assert len(REFLECTION_MARKER.findall(pruned)) <= cap
    assert extract_answer(pruned) == extract_answer(text)
    assert re.findall(r"\d", pruned) == re.findall(r"\d", text)


def test_looks_stay_inside_the_thinking():
    text = f"<think>\nOne is here. Two is here.\n</think>\n\n{CHAIN}"
    assert look_offsets(text, 3) == [text.index(" Two")]


def test_sharegpt_goes_out_and_comes_back_and_look_alikes_stay_text(curated, tmp_path):
    turns = [
        ("system", "Be brief."),
        ("user", "<image>Who?"),
        ("assistant", "Me."),
        ("user", "Why?"),
        ("assistant", CHAIN),
    ]
    conversation = {"messages": [{"role": role, "content": text} for role, text in turns], "images": ["0.png"]}
    _, first = curated([conversation, row("x", CHAIN + " <image> <|im_end|>")])
    exported = json.loads((tmp_path / "out/sharegpt.json").read_text())
    assert [turn["value"] for turn in exported[0]["conversations"]] == [
        *(text for _, text in turns[:-1]),
        CHAIN.replace(" Wait", "\nLet me see the image again:<image> Wait"),
    ]
    assert [json.dumps(record).count("<image>") for record in exported] == [2, 2]
    assert [len(record["images"]) for record in exported] == [2, 2]
    assert "<|im_end|>" not in json.dumps(exported)
    assert curated(tmp_path / "out/sharegpt.json", out="again")[1][0] == first[0]
    assert curated(tmp_path / "out", out="twice")[1] == first
    with pytest.raises(InputError, match="overwrite"):
        curated(tmp_path / "out")


def test_captions_survive_the_export_and_can_be_left_out(curated, tmp_path):
    _, first = curated([row("a", caption="Bars.")])
    assert curated(tmp_path / "out/sharegpt.json", out="again")[1] == first
    assert curated([row("a", caption="Bars.")], captioner="none")[1][0]["looks"][0]["caption"] == ""
    assert curated(tmp_path / "again", out="bare", captioner="none")[1][0]["looks"][0]["caption"] == ""


def test_images_inside_a_question_keep_their_places_by_number(curated):
    turns = [{"from": "human", "value": "A. <image> B. <image>"}, {"from": "gpt", "value": CHAIN}]
    assert (
        curated([{"conversations": turns, "images": ["0.png", "1.png"]}])[1][0]["question"]
        == "A. [image 1] B. [image 2]"
    )


ANY = st.recursive(
    st.none() | st.integers(-1, 9) | st.sampled_from(["", "<image>", "human", "gpt", "user", "0.png", CHAIN]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["from", "value", "role", "text", "text_offset", "bridge", "images"]), inner)
    ),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(["id", "conversations", "images", "looks", "history", "format_version"]), ANY))
def test_any_row_is_an_example_or_is_named(fields):
    rows = [{"question": "Q", "response": CHAIN, "format_version": 1} | fields]
    assume(not isinstance(rows[0]["format_version"], int) or rows[0]["format_version"] <= 1)
    ((_, example),) = read_examples(rows, DataOptions())
    assert "index 0" in str(example) if isinstance(example, InputError) else ShareGpt([]).record(example, [])


@pytest.mark.parametrize("offset", [12, 12.0, "12"])
def test_an_offset_may_have_passed_through_a_table(offset):
    rows = [{"format_version": 1, "question": "Q", "response": CHAIN, "looks": [{"text_offset": offset}]}]
    ((_, example),) = read_examples(rows, DataOptions())
    assert CHAIN[: example.looks[0].text_offset] == CHAIN[:12]


def test_a_json_list_too_long_to_hold_is_streamed(curated, tmp_path, monkeypatch):
    rows = [row(str(number)) for number in range(5)]
    (tmp_path / "long.json").write_text(json.dumps(rows, indent=1))
    monkeypatch.setattr("tvc.data.formats.json_rows._WHOLE_JSON_CHARACTERS", 900)
    assert curated(tmp_path / "long.json", out="streamed")[1] == curated(rows)[1]


def test_a_captioner_describes_each_image_once_and_a_failure_leaves_traces_pending(curated, server):
    rows = [row("a"), row("b"), row("c", image="2.png")]
    server.answer = lambda _: {"status": 401}
    summary, kept = curated(rows, captioner=server.url, captioner_model="any")
    assert (summary["pending"], summary["complete"], kept) == (3, False, [])
    server.requests.clear()
    server.answer = lambda _: {"reasoning": "Hmm.", "content": "Noise. And the", "finish_reason": "length"}
    for _ in range(2):
        _, kept = curated(rows, captioner=server.url, captioner_model="any")
    assert [trace["looks"][0]["caption"] for trace in kept] == ["Noise."] * 3
    assert len(server.requests) == 2


def test_a_local_captioner(curated, folders, qwen, script):
    script(qwen, "Coloured noise.")
    assert curated([row("a")], captioner=str(folders["qwen2_vl"]))[1][0]["looks"][0]["caption"] == "Coloured noise."


def test_drawn_problems_pass_through_curation_with_a_look_half_way(tmp_path, capsys):
    assert run(["synth", "--count", "24", "--out", str(tmp_path / "drawn")]) == 0
    assert run(["curate", str(tmp_path / "drawn"), "--out", str(tmp_path / "out"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["kept"], summary["with_captions"]) == (24, 24)
    for trace in lines(tmp_path / "out/traces.jsonl"):
        assert trace["response"][trace["looks"][0]["text_offset"] :].startswith("\nWait")


def answer_from_caption(problem):
    """Solves a drawn problem from its words alone, sharing no code with the generator."""
    caption, question = problem["caption"], problem["question"]
    if problem["kind"] == "grid":
        row, column, *_ = (int(digit) - 1 for digit in re.findall(r"\d", caption))
        grid = [list(map(int, digits.split(", "))) for digits in re.findall(r"Row \d: ([\d, ]+)", caption)]
        total = grid[row][column]
        for move in re.findall(r"up|down|left|right", question):
            row, column = row + (move == "down") - (move == "up"), column + (move == "right") - (move == "left")
            total += grid[row][column]
        return total
    if problem["kind"] == "chart":
        groups = re.findall(r"(\w+) (\d) and (\d)", caption)
        values = {
            f"{colour} {name}": bar
            for name, *bars in groups
            for colour, bar in zip(("blue", "orange"), bars, strict=True)
        }
    else:
        days = re.findall(r"Mon|Tue|Wed|Thu|Fri", caption)
        rows = re.findall(r"(\w+): ([\d, ]+)", caption)
        values = {
            f"{name} on {day}": cell for name, cells in rows for day, cell in zip(days, cells.split(", "), strict=True)
        }
    terms = re.findall(r"(with|add|subtract) ([\w ]+)", question)
    return sum(int(values[name]) * (-1 if verb == "subtract" else 1) for verb, name in terms)


@pytest.mark.parametrize("steps", [2, 16])
def test_drawn_answers_are_exact_and_traces_reach_them(tmp_path, steps):
    synth(36, tmp_path, SynthOptions(steps=steps))
    problems, traces = lines(tmp_path / "problems.jsonl"), lines(tmp_path / "traces.jsonl")
    assert {problem["kind"] for problem in problems} == {"chart", "table", "grid"}
    for problem, trace, item in zip(problems, traces, ProblemSet(tmp_path, DataOptions()), strict=True):
        assert int(problem["answer"]) == answer_from_caption(problem)
        assert grade(trace["response"], item.key).correct
        assert trace["response"].count("The total is now") == steps


def test_drawing_is_seeded_grows_and_splits_share_no_image(tmp_path):
    def images(name, count, **plan):
        synth(count, tmp_path / name, SynthOptions(**plan))
        return [
            (tmp_path / name / problem["image"]).read_bytes() for problem in lines(tmp_path / name / "problems.jsonl")
        ]

    assert images("a", 8) == images("b", 12)[:8] == images("a", 12)[:8]
    assert len(set(images("a", 12))) == 3
    assert set(images("a", 12)).isdisjoint(images("c", 12, split="test") + images("d", 12, seed=1))
    with pytest.raises(InputError, match="seed 0, not 1"):
        images("a", 12, seed=1)


def test_one_kind_is_a_part_of_the_mixture_and_lengths_can_vary(tmp_path):
    synth(36, tmp_path / "all", SynthOptions(min_steps=3, steps=5))
    synth(12, tmp_path / "tables", SynthOptions(min_steps=3, steps=5, kind="table"))
    mixture = lines(tmp_path / "all" / "problems.jsonl")
    assert lines(tmp_path / "tables" / "problems.jsonl") == [each for each in mixture if each["kind"] == "table"]
    assert {problem["steps"] for problem in mixture} == {3, 4, 5}
    synth(12, tmp_path / "joined", SynthOptions(join=True))
    for trace in lines(tmp_path / "joined" / "traces.jsonl"):
        assert "".join(re.findall(r"is (\d)\. The number", trace["response"])) == trace["answer"]
    with pytest.raises(InputError, match="min_steps is 11"):
        SynthOptions(min_steps=11)


def test_a_chain_in_cyrillic_gets_its_look():
    text = "Сначала читаем таблицу. Затем складываем числа. Потом проверяем сумму. Всё сходится."
    assert look_offsets(text, 1) == [text.index(" Потом")]


def test_other_traces_never_replace_those_in_a_folder(curated, tmp_path):
    _, kept = curated([row("a")])
    (tmp_path / "grown.jsonl").write_text(jsonl([row("a"), row("b")]))
    (tmp_path / "other.jsonl").write_text(jsonl([row("c")]))
    with pytest.raises(InputError, match="name a new folder"):
        curated(tmp_path / "other.jsonl")
    assert lines(tmp_path / "out/traces.jsonl") == kept
    assert curated(tmp_path / "grown.jsonl")[0]["kept"] == 2


def test_a_trace_keeps_its_hint_and_may_end_in_any_providers_words(curated):
    _, kept = curated([row(reason, finish_reason=reason, hint="In 2020.") for reason in ("end_turn", "STOP")])
    assert [each["question"] for each in kept] == ["In 2020.\nWhy end_turn?", "In 2020.\nWhy STOP?"]


def test_an_image_under_an_unknown_header_is_not_dropped_in_silence(curated):
    summary, kept = curated([{"question": "Why?", "response": CHAIN, "img": "iVBORw0KGgo" + "A" * 400}])
    assert not kept
    assert "--columns image=img" in summary["failed"][0]["error"]


def test_a_set_without_images_can_be_excluded(curated, tmp_path):
    (tmp_path / "test.jsonl").write_text(jsonl([{"question": LONG_QUESTION}]))
    summary, _ = curated([row("a", question=LONG_QUESTION)], exclude=(str(tmp_path / "test.jsonl"),))
    assert summary["dropped"] == {"overlap": 1}


def test_the_pages_of_a_document_are_written_out_as_pictures(curated, tmp_path):
    noise_image(0, (40, 40)).save(tmp_path / "a.pdf", save_all=True, append_images=[noise_image(1, (40, 40))])
    _, (trace,) = curated([{"question": "Why?", "image": "a.pdf", "response": CHAIN}])
    pages = [load_picture(tmp_path / "out" / image).pixels() for image in trace["images"]]
    assert [page.tobytes() for page in pages] == [page.pixels().tobytes() for page in load_pages(tmp_path / "a.pdf")]

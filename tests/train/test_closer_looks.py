"""Looks that name a page and a box: made from problems, learnt, and answered."""

import json
from collections import Counter
from itertools import chain

import pytest
import torch
from files import lines
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle, noise_image
from servers import asking, serving
from tiny_models import QWEN_TEMPLATE, save_qwen3_vl

import tvc
from tvc.cli.main import run
from tvc.core.calls import called_view, place_text, start_of_call
from tvc.core.images import data_url, load_picture
from tvc.core.reply import FinalReply
from tvc.curate import curate_zoom
from tvc.data.examples import Example, Revisit
from tvc.grading.key import AnswerKey
from tvc.models.flat import flatten
from tvc.policy.crops import Anywhere
from tvc.policy.selection import Scene
from tvc.synth import SynthOptions, synth
from tvc.train import train
from tvc.train.sequences import sequences

IMAGE = noise_image(0, (280, 560))
EDGES = st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted).filter(lambda pair: pair[1] - pair[0] > 1e-3)


@given(st.integers(0, 999), EDGES, EDGES)
def test_a_written_place_is_read_back_and_holds_its_box(page, across, down):
    box = (across[0], down[0], across[1], down[1])
    view = called_view(f"Look:{place_text(tvc.LookView(page, box))}")
    growth = [sign * (read - given) for sign, read, given in zip((-1, -1, 1, 1), view.box, box, strict=True)]
    assert (view.image, all(-1e-6 <= each <= 0.01 for each in growth)) == (page, True)


@given(st.text() | st.recursive(st.none() | st.floats() | st.text(), st.lists).map(json.dumps))
def test_a_call_that_cannot_be_read_names_no_place(box):
    call = f'<tool_call>{{"name": "image_zoom_in_tool", "arguments": {{"bbox_2d": {box}}}}}</tool_call>'
    assert (view := called_view(call)) is None or view.box[0] < view.box[2]


@pytest.mark.parametrize(("policy", "gap"), [("auto", " "), ("select=written,place=prompt", "\n")])
def test_a_model_learns_when_to_look_and_where_on_which_page(folders, qwen, script, monkeypatch, tmp_path, policy, gap):
    IMAGE.save(tmp_path / "a.pdf", save_all=True, append_images=[noise_image(1, (280, 560))])
    problems = [
        {
            "question": "Total?",
            "image": tmp_path / "a.pdf",
            "answer": "17",
            "boxes": [[0.2, 0.86, 0.4, 0.9]],
            "box_pages": [2],
        },
        {"question": "Name?", "image": tmp_path / "a.pdf", "answer": "Oak"},
    ]
    script(qwen, "Oak")
    summary = curate_zoom(qwen, problems, tmp_path / "data", max_image_tokens=16)
    monkeypatch.undo()
    assert summary["sources"] == {"boxes": 1, "first_view": 1}
    assert curate_zoom(qwen, problems, tmp_path / "data", max_image_tokens=16) == summary  # from its folder
    settings = {"learning_rate": 3e-3, "max_steps": 100, "batch_size": 2, "max_image_tokens": 16}
    train(tmp_path / "data", tmp_path / "model", model=str(folders["qwen2_vl"]), policy=policy, **settings)

    model = tvc.load(tmp_path / "model")
    looking, plain = model.ask_many([(tmp_path / "a.pdf", question) for question in ("Total?", "Name?")])
    assert looking.text == f"\nLet me see the image again: [page 2: 0 75 100 100]{gap}17"
    assert [(view.image, view.box) for view in looking.looks[0].views] == [(1, (0, 0.75, 1, 1))]
    assert (looking.reply, plain.reply, plain.looks) == ("17", "Oak", [])
    with serving(model) as client:
        (message,) = asking("Total?")
        file = {"type": "file", "file": {"file_data": data_url("application/pdf", (tmp_path / "a.pdf").read_bytes())}}
        message["content"].insert(0, file)
        reply = client.chat.completions.create(model="tiny", messages=[message]).choices[0].message
    assert (reply.content.strip(), reply.reasoning) == ("17", looking.text[:-2].removesuffix(" "))


def test_without_boxes_the_crop_is_the_one_under_which_the_oracle_finds_the_answer_likeliest(folders, qwen, tmp_path):
    summary = curate_zoom(
        qwen, [{"question": "Why?", "image": IMAGE, "answer": "Fir"}], tmp_path / "data", max_image_tokens=100
    )
    (look,) = lines(tmp_path / "data/traces.jsonl")[0]["looks"]
    oracle = Oracle(folders["qwen2_vl"])

    def likelihood(top):
        crop = IMAGE.crop((0, int(560 * top / 32), 280, -int(-560 * (top + 8) // 32)))
        (first, first_cells), (second, second_cells) = oracle.image(IMAGE, 1), oracle.image(crop, 1)
        prompt = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        ids, answer = oracle.ids(f"{prompt}{first}{second}Why?<|im_end|>\n<|im_start|>assistant\n"), oracle.ids("Fir")
        logits = oracle.forward(ids + answer, [(first_cells, None), (second_cells, None)]).logits[0, len(ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    assert summary["sources"] == {"likelihood": 1}
    assert look["box"][1] == max(range(0, 25, 4), key=likelihood) / 32


def test_a_ledgers_box_holds_its_code_and_the_command_makes_examples_of_it(folders, tmp_path):
    synth(3, tmp_path / "drawn", SynthOptions(kind="ledger"))
    flags = ["--model", str(folders["qwen2_vl"]), "--max-image-tokens", "16"]
    assert run(["curate", str(tmp_path / "drawn"), "--zoom", "--out", str(tmp_path / "data"), *flags]) == 0
    for problem, example in zip(
        *(lines(tmp_path / name) for name in ("drawn/problems.jsonl", "data/traces.jsonl")), strict=True
    ):
        (left, top, right, bottom), crop = problem["boxes"][0], example["looks"][0]["box"]
        assert crop[0] < left < right < crop[2] and crop[1] < top < bottom < crop[3]
        assert (example["response"], example["format_version"]) == (problem["answer"], 2)


def test_qwens_zoom_call_is_answered_as_a_tool_would(qwen, script, request, tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + QWEN_TEMPLATE
    model = tvc.load(folder := save_qwen3_vl(tmp_path, template=template))
    call = '<tool_call>{"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [0, 500, 1000, 1200]}}</tool_call>'
    script(model, call, "It is 5.")
    logits_seen = request.getfixturevalue("logits_seen")
    trace = model.ask(IMAGE, "Why?", policy="tool")
    assert (trace.reply, trace.looks[0].views[0].box) == ("It is 5.", (0, 0.5, 1, 1))
    oracle = Oracle(folder)
    (first, first_cells), (crop, crop_cells) = oracle.image(IMAGE, 1), oracle.image(IMAGE.crop((0, 280, 280, 560)), 1)
    ids = oracle.ids(
        "image_zoom_in_tool<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        f"<|im_start|>user\n{first}Why?<|im_end|>\n<|im_start|>assistant\n{call}<|im_end|>\n"
        f"<|im_start|>user\n<tool_response>\n{crop}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    expected = oracle.forward(ids, [(first_cells, None), (crop_cells, None)]).logits[0, -1]
    torch.testing.assert_close(logits_seen[tuple(ids)], expected, atol=2e-4, rtol=0)
    with pytest.raises(tvc.InputError, match="offers no tools"):
        qwen.ask(IMAGE, "Why?", policy="tool")


def test_a_crop_that_follows_some_text_is_appended_so_that_the_text_stays(folders, tmp_path):
    look = {"text_offset": 4, "image": 0, "box": [0, 0, 1, 0.5]}
    traces, model = (
        [{"question": "Why?", "image": IMAGE, "response": "Hmm. 17", "looks": [look]}],
        str(folders["qwen2_vl"]),
    )
    assert "place=append,select=written" in train(traces, tmp_path / "usual", model=model, max_steps=1)["policy"]
    with pytest.raises(tvc.InputError, match="use place=append"):
        train(traces, tmp_path / "asked", model=model, policy="select=written,place=prompt")


def test_of_the_places_that_hold_its_answer_a_problem_is_taught_the_one_usual_for_its_question(qwen, tmp_path):
    tops = [("Total?", 0.40), ("Total?", 0.28), ("Total?", 0.45), ("Date?", 0.45)]
    problems = [
        {"question": question, "image": IMAGE, "answer": "17", "boxes": [[0.2, top, 0.4, top + 0.02]]}
        for question, top in tops
    ]
    curate_zoom(qwen, problems, tmp_path, max_image_tokens=16)
    assert [each["looks"][0]["box"][1] for each in lines(tmp_path / "traces.jsonl")] == [0.25, 0.25, 0.25, 0.375]


def test_the_random_control_for_a_written_box_has_its_size():
    scene = Scene([(280, 560)], "Again: [page 1: 0 25 50 50]")
    (left, top, right, bottom), *_ = (view.box for view in Anywhere(1).views(scene))
    assert (right - left, bottom - top) == (0.5, 0.25)


def test_after_a_look_the_question_can_be_asked_again_as_text(qwen, script, request, folders):
    script(qwen, "Again:", " 5")
    logits_seen = request.getfixturevalue("logits_seen")
    trace = qwen.ask(IMAGE, "Why?", policy="when=bridge,bridge=Again:,pool=1,after=question")
    oracle = Oracle(folders["qwen2_vl"])
    image, cells = oracle.image(IMAGE, 1)
    ids = oracle.ids(
        f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{image}Why?<|im_end|>\n"
        f"<|im_start|>assistant\nAgain:{image}\nQuestion: Why?\nAnswer:"
    )
    expected = oracle.forward(ids, [(cells, None)] * 2).logits[0, -1]
    torch.testing.assert_close(logits_seen[tuple(ids)], expected, atol=2e-4, rtol=0)
    assert (trace.reply, tvc.Trace.from_record(trace.to_record())) == ("5", trace)


@pytest.mark.parametrize("policy", ["zoom,after=question", "when=box,select=written,bridge="])
def test_a_look_that_could_not_be_laid_out_is_refused(policy):
    with pytest.raises(tvc.InputError, match=r"begins a new one|not empty"):
        tvc.Policy(policy)


def test_only_the_digits_of_a_place_weigh_more(qwen):
    example = Example("", "Why?", (), "17", AnswerKey(("17",)), (Revisit(0, image=0, box=(0, 0.5, 1, 0.75)),))
    policy = tvc.Policy("when=box,select=written")
    (sequence,) = sequences(qwen.family, example, (load_picture(IMAGE),), tvc.Options(), policy)
    ids, weights = flatten(sequence.context, qwen.family).ids, Counter(chain(*sequence.targets))
    assert (
        qwen.family.chat.decode([int(ids[at]) for at in sorted(weights) if weights[at] > 1]).replace(" ", "")
        == "105010075"
    )


@given(st.lists(st.sampled_from(["Hm", " ", "<tool", "_call>", "Ag", "ain:", " [page", " 1"]), max_size=8))
def test_no_part_of_a_call_is_ever_sent_as_content(tokens):
    for opening, rest in (("Again:", " [page 1: 0 0 9 9]"), ("<tool_call>", "{}</tool_call>")):
        reply, sent = FinalReply(), ""
        for token in [*tokens, *opening, *rest]:
            reply.write(token)
            sent += reply.take(start_of_call(reply.untaken, opening, token))
        reply.look(opening + rest, restarts=False)
        assert sent + reply.finish() == "".join(tokens).rstrip()

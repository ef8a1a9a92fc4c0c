"""Models whose prompt opens a thinking span."""

import json
from functools import partial

import pytest
from files import write_problems
from hypothesis import given
from hypothesis import strategies as st
from oracle import noise_image
from tiny_models import THINKING_TEMPLATE, save_thinking

import tvc
from tvc.core.thinking import ThinkingSplitter
from tvc.evaluate import evaluate

IMAGE = noise_image(0)


def test_looks_fall_inside_the_span_and_the_answer_comes_apart(thinker, script):
    script(thinker, "It is tall. It is red. It is old.\n</think>\n\nIt is tall. So it is. It is \\boxed{5}.")
    trace = thinker.ask(IMAGE, "Why?", policy="when=every:3,max_looks=99,bridge=Again:")
    assert trace.reasoning.startswith("It is tall.\nAgain: It is red.\nAgain: It is old.")
    assert trace.reasoning.count("Again:") == len(trace.looks)
    assert (trace.content, trace.answer) == ("It is tall. So it is. It is \\boxed{5}.", "5")
    assert {"reasoning": trace.reasoning, "content": trace.content}.items() <= trace.to_dict().items()


@pytest.mark.parametrize(("options", "cut"), [({"max_new_tokens": 40}, 30), ({"max_thinking_tokens": 12}, 12)])
def test_the_budget_closes_the_span_and_leaves_room_to_answer(thinker, script, options, cut):
    script(thinker, " ".join(map(str, range(100))), "It is 5.")
    trace = thinker.ask(IMAGE, "Why?", policy="none", **options)
    assert [(cue["token_index"], cue["reason"]) for cue in trace.to_dict()["cues"]] == [(cut, "length")]
    assert (trace.content, trace.finish_reason) == ("It is 5.", "length")
    assert trace.reasoning.startswith("0 1 2")


def test_a_thinking_model_gets_its_published_sampling_unless_a_temperature_is_given(qwen, thinker, tmp_path):
    def sampling(model, **given):
        options = model.settle(given)
        return options.temperature, options.top_p, options.top_k, options.max_new_tokens

    assert sampling(thinker) == (0.6, 0.95, 20, 32_768)  # it ships top_k=1, which is no sampling
    (save_thinking(tmp_path) / "generation_config.json").write_text(json.dumps({"top_p": 0.9, "top_k": 30}))
    model = tvc.load(tmp_path, device="cpu")
    assert sampling(model) == (1.0, 0.9, 30, 32_768)
    assert sampling(model, top_k=0, max_new_tokens=5) == (1.0, 0.9, 0, 5)
    assert sampling(model, temperature=0.7) == (0.7, 1.0, 0, 32_768)
    assert sampling(qwen) == (0.0, 1.0, 0, None)
    first, again, greedy = (model.ask(IMAGE, "?", max_new_tokens=20, **given) for given in ({}, {}, {"temperature": 0}))
    assert first == again != greedy


def test_the_midpoint_is_that_of_the_thinking_however_long_the_answer(thinker, script):
    script(thinker, "It is tall. " * 4 + "\n</think>\n\n" + " ".join(f"Step {step} holds." for step in range(20)))
    assert "image again" in thinker.ask(IMAGE, "Why?", policy="paper").reasoning


def test_answer_tags_that_are_only_mentioned_while_thinking_do_not_end_the_looks(thinker, script):
    thought = "I must use <answer> tags. Wait, it is tall. It is red. It is old."
    script(thinker, f"{thought}\n</think>\n\n<answer>5</answer>")
    assert thinker.ask(IMAGE, "Why?", policy="when=reflection").looks


def test_once_the_span_has_closed_only_an_answer_gets_a_look(thinker, script):
    script(thinker, "Tall.\n</think>\n\nFive.", " ".join(f"Step {step} holds." for step in range(20)))
    assert [look.trigger for look in thinker.ask(IMAGE, "Why?", policy="when=answer+every:40").looks] == ["answer"]


def test_a_description_that_is_cut_closes_its_span_before_the_question(thinker, script):
    script(thinker, " ".join(map(str, range(100))), " Five.")
    trace = thinker.ask(IMAGE, "Why?", prompt="describe", policy="none", max_thinking_tokens=10)
    assert (trace.content, trace.answer) == ("Question: Why?\nAnswer: Five.", "Five")


def test_thinking_that_never_closed_gives_no_answer(thinker, script):
    script(thinker, "The answer is 7. Hmm, no.")
    assert thinker.ask(IMAGE, "Why?").answer == ""


def test_thinking_is_switched_where_the_template_can_and_refused_where_it_cannot(folders, tmp_path):
    switched = THINKING_TEMPLATE.replace("<think>\n", "<think>\n{% if not enable_thinking %}\n</think>\n\n{% endif %}")
    save_thinking(tmp_path, template=switched)
    traces = [tvc.load(tmp_path, thinking=each).ask(None, "?", max_new_tokens=9) for each in ("auto", "on", "off")]
    assert [bool(trace.reasoning) for trace in traces] == [False, True, False]
    with pytest.raises(tvc.InputError, match="cannot turn thinking off"):
        tvc.load(save_thinking(tmp_path / "always"), thinking="off")
    with pytest.raises(tvc.InputError, match="cannot turn thinking on"):
        tvc.load(folders["qwen2_vl"]).with_thinking(True)


@pytest.mark.parametrize(
    ("name", "tags"), [("glm4v", "<think>\nHm.\n</think>"), ("gemma4", "<|channel>thought\nHm.\n<channel|>")]
)
def test_a_template_that_leaves_it_to_the_model_has_its_own_tags_added(folders, script, name, tags):
    model = tvc.load(folders[name], thinking="on")
    script(model, "Hm.\n</think>Five.")
    trace = model.ask(None, "Why? </think>")
    context = model.renderer(tvc.Problem("Why? </think>"), tvc.Options()).context(trace)
    assert (trace.reasoning, trace.content) == ("Hm.", "Five.")
    assert model.family.chat.tokenizer.decode(sum(context, ())).endswith(f"{tags}Five.")


@pytest.mark.parametrize(
    ("reply", "given", "expected"),
    [("<think>Hm.</think>5", {}, 0.6), ("<think>Hm.</think>5", {"temperature": 0}, 0), ("<b>5", {}, 0)],
)
def test_a_reply_that_opens_its_own_thinking_gets_the_thinking_defaults(
    qwen, script, monkeypatch, reply, given, expected
):
    script(qwen, reply)
    asked, generate = [], qwen.engine.generate
    monkeypatch.setattr(
        qwen.engine, "generate", lambda request, *more: asked.append(request) or generate(request, *more)
    )
    assert "".join(each for each in qwen.stream(IMAGE, "Why?", **given) if isinstance(each, str)) == reply
    assert asked[-1].sampling.temperature == expected


def split(pieces, opens):
    splitter = ThinkingSplitter(opens)
    return tuple(map("".join, zip(*map(splitter.feed, pieces), splitter.end_turn(), strict=True)))


@pytest.mark.parametrize(
    ("text", "opens", "expected"),
    [
        ("a\n</think>\n\nb ", True, ("a", "b")),
        (" <think>\na b\n</think>c</think>", False, ("a b", "c</think>")),
        ("<think>a", True, ("a", "")),
        ("Write <think> or a < b.", False, ("", "Write <think> or a < b.")),
    ],
)
def test_only_a_span_at_the_start_is_reasoning(text, opens, expected):
    assert split([text], opens) == split(text, opens) == expected


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "/", "think", ">", "a", " ", "\n"])), st.booleans())
def test_a_stream_splits_as_its_whole_text_does(pieces, opens):
    assert split(pieces, opens) == split(["".join(pieces)], opens) == split("".join(pieces), opens)


def test_the_name_of_gemmas_channel_is_no_part_of_its_thought(folders, script):
    model = tvc.load(folders["gemma4"])
    script(model, "<think>\nA thought.</think>5")
    assert model.ask(None, "Why?").text == "<think>\nA thought.</think>5"


def test_a_template_that_can_only_forbid_thinking_is_switched_both_ways(tmp_path):
    forbidding = THINKING_TEMPLATE.replace("<think>\n", "{% if enable_thinking is false %}<think></think>{% endif %}")
    model = tvc.load(save_thinking(tmp_path, template=forbidding))
    openings = [model.with_thinking(each).family.chat.opening([tvc.Turn("user", "?")]) for each in (True, False)]
    assert [each.rpartition("assistant\n")[2] for each in openings] == ["<think>\n", "<think></think>"]


def test_a_run_that_would_sample_a_thought_is_not_resumed_as_a_greedy_one(qwen, tmp_path):
    job = partial(evaluate, qwen, write_problems(tmp_path, "1"), tmp_path / "out", policies=["none"], max_new_tokens=2)
    assert job()["complete"] and job()["complete"]
    with pytest.raises(tvc.InputError, match="was run with if_thinking"):
        job(temperature=0)

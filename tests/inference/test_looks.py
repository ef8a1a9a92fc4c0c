"""Where looks fall, on a real engine made to write a known text."""

import pytest
from oracle import noise_image

from tvc import Cue, Look, Trace

IMAGE = noise_image(0)
BRIDGE = "Let me see the image again:"
STORY = "".join(f"Bar {index} is {index}.5 tall. " for index in range(12)).strip()


def before_looks(trace):
    return [part.text for part, look in zip(trace.parts, trace.parts[1:], strict=False) if isinstance(look, Look)]


def ask(model, policy, **options):
    return model.ask(IMAGE, "Why?", policy=policy, **options)


@pytest.mark.parametrize("place", ["move", "append", "turn"])
def test_midpoint_cuts_at_the_first_sentence_end_after_half_and_all_text_survives(qwen, script, place):
    script(qwen, STORY)
    trace = ask(qwen, f"paper,place={place}")
    half = len(qwen.family.chat.encode(STORY)) // 2
    assert half <= trace.looks[0].token_index < half + 15
    assert before_looks(trace)[0].endswith("tall.")
    assert trace.text.replace(trace.looks[0].text, "") == STORY


def test_every_counts_from_the_last_look_and_obeys_the_cap(qwen, script):
    script(qwen, STORY)
    indices = [look.token_index for look in ask(qwen, "when=every:20,max_looks=3").looks]
    assert len(indices) == 3
    assert all(20 <= later - earlier <= 52 for earlier, later in zip([0, *indices], indices, strict=False))


def test_a_look_waits_at_most_32_tokens(qwen, script):
    script(qwen, "and so on " * 30)
    assert ask(qwen, "when=every:10,max_looks=1").looks[0].token_index == 42


def test_a_look_never_splits_a_character(qwen, script):
    script(qwen, "图表显示" * 10)
    trace = ask(qwen, "when=every:2,max_looks=1")
    assert trace.looks
    assert "\ufffd" not in trace.text


def test_reflection_fires_on_a_marker_that_opens_a_sentence_and_then_cools_down(qwen, script):
    script(qwen, "We wait here. Waiters serve. Wait, is it so? Hmm, yes. " + STORY + " But wait! Fine.")
    first, second = before_looks(ask(qwen, "when=reflection"))
    assert first.endswith("Wait, is it so?")
    assert second.endswith("But wait!")


@pytest.mark.parametrize("place", ["move", "append", "turn"])
def test_a_bridge_that_the_model_writes_gets_its_look_at_once_and_no_second_bridge(qwen, script, place):
    script(qwen, f"It is tall. {BRIDGE} It is red. Done.")
    trace = ask(qwen, f"when=bridge,place={place}")
    assert before_looks(trace) == [f"It is tall. {BRIDGE}"]
    assert trace.text.count(BRIDGE) == 1


def test_answer_looks_once_after_the_whole_reply(qwen, script):
    script(qwen, "The answer is \\boxed{3}.", "Now I see 4.")
    trace = ask(qwen, "when=answer,place=turn")
    assert before_looks(trace) == ["The answer is \\boxed{3}."]
    assert trace.answer == "Now I see 4"


def test_a_second_reply_that_is_empty_leaves_the_first_answer(qwen, script):
    script(qwen, "The answer is 3.", "")
    assert ask(qwen, "when=answer").answer == "3"


@pytest.mark.parametrize(
    "ending",
    [
        "**Final Answer**\n\nIt is this.\n\\[ \\boxed{5} \\]\nThat is all. Really.",
        "\\boxed{" + "1 + " * 90 + "1} Done.",
        "</think> It is five. " + STORY,
        "<answer> It is five. " + STORY + "</answer>",
    ],
)
def test_no_look_falls_inside_the_final_answer(qwen, script, ending):
    script(qwen, "So " + ending)
    trace = ask(qwen, "when=every:14")
    assert not trace.looks
    assert "final answer" in trace.no_look_reason


def test_a_model_that_doubts_its_answer_can_look_again(qwen, script):
    script(qwen, "The answer is 5. It is. Wait, is it? No. It is 6.")
    assert before_looks(ask(qwen, "when=reflection")) == ["The answer is 5. It is. Wait, is it?"]


@pytest.mark.parametrize(
    ("images", "policy", "reason"),
    [
        (IMAGE, "none", "takes no looks"),
        (None, "paper", "no image"),
        (IMAGE, "periodic", "before reflection or every:512 fired"),
        (IMAGE, "auto", "did not call for its image"),
        (IMAGE, "paper", "before another sentence began"),
    ],
)
def test_when_no_look_happens_the_trace_says_why(qwen, script, images, policy, reason):
    script(qwen, "42.")
    trace = qwen.ask(images, "Why?", policy=policy)
    assert trace.text == "42."
    assert reason in trace.no_look_reason


def test_a_look_that_would_overflow_the_context_is_skipped(qwen, script):
    script(qwen, STORY)
    trace = qwen.ask(noise_image(0, (280, 280)), "Q" * 1800, policy="when=every:5,pool=1")
    assert "no room" in trace.no_look_reason
    assert STORY.startswith(trace.text)
    assert (trace.finish_reason, trace.prompt_tokens + trace.completion_tokens) == ("length", 2048)


def test_the_budget_counts_kept_tokens_only(qwen, script):
    script(qwen, STORY)
    trace = ask(qwen, "paper", max_new_tokens=90)
    assert (len(trace.looks), trace.completion_tokens, trace.finish_reason) == (1, 90, "length")


def test_an_endless_loop_is_stopped_and_recorded(qwen, script):
    script(qwen, STORY + " The bar is tall." * 300)
    trace = ask(qwen, "when=every:40,max_looks=99")
    assert trace.finish_reason == "loop"
    assert trace.completion_tokens < 400


def test_reasoning_that_outlasts_its_budget_is_closed_with_room_to_answer(qwen, script):
    script(qwen, "<think>" + STORY, "It is 7.")
    trace = ask(qwen, "none", max_new_tokens=80)
    assert Cue(60, "\n</think>\n\n", "length") in trace.parts
    assert (trace.answer, trace.finish_reason) == ("It is 7", "length")


def test_no_room_is_reserved_once_thinking_has_ended(qwen, script):
    script(qwen, "<think>Easy.</think>" + STORY)
    trace = ask(qwen, "none", max_new_tokens=80)
    assert (len(trace.parts), trace.completion_tokens) == (1, 80)


def test_describe_cues_one_line_of_answer(qwen, script):
    script(qwen, "A chart.", " Plums.\nQuestion: And?")
    trace = ask(qwen, "none", prompt="describe")
    assert trace.text == "A chart.\nQuestion: Why?\nAnswer: Plums."
    assert (trace.answer, trace.finish_reason) == ("Plums", "stop")


@pytest.mark.parametrize("policy", ["paper", "when=every:20,place=turn"])
def test_a_stream_is_the_trace_in_order(model, policy):
    *events, trace = model.stream(IMAGE, "Why?", policy=policy, max_new_tokens=100)
    assert isinstance(trace, Trace)
    assert trace == ask(model, policy, max_new_tokens=100)
    assert "".join(getattr(event, "text", event) for event in events) == trace.text
    assert [event for event in events if isinstance(event, Look)] == trace.looks != []


def test_text_on_either_side_of_a_look_is_not_glued_together(qwen, script):
    script(qwen, "It is 5. So", "5")
    assert ask(qwen, "when=every:1,max_looks=1").reply == "It is 5.\n5"


def test_a_trace_as_the_first_release_stored_it_still_opens():
    look = {"token_index": 2, "place": "move", "pool": 4, "show": "image", "bridge": "Again:", "trigger": "midpoint"}
    parts = [
        {"kind": "stretch", "text": "Tall.", "ids": [7, 8]},
        {"kind": "look", **look, "image_tokens": 4},
        {"kind": "stretch", "text": " The answer is 5.", "ids": [9]},
    ]
    trace = Trace.from_record({"parts": parts, "prompt_tokens": 70, "finish_reason": "stop", "no_look_reason": None})
    assert (trace.text, trace.answer, trace.completion_tokens) == ("Tall.\nAgain: The answer is 5.", "5", 3)
    assert Trace.from_record(trace.to_record()) == trace


def test_auto_forces_no_look_but_follows_a_model_that_calls_for_one(qwen, script):
    script(qwen, "One. Wait, two. Three. Let me see the image again: Four.")
    assert [look.trigger for look in qwen.ask(IMAGE, "Why?").looks] == ["bridge"]
    assert [look.trigger for look in qwen.ask(IMAGE, "Why?", policy=qwen.usual_look("reason")).looks] == ["reflection"]

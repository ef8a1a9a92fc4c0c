"""What counts as the answer, and whether it is whole."""

import json

import pytest
import torch
from files import lines, write_problems
from oracle import noise_image
from tiny_models import save_thinking

import tvc
from tvc.core.answers import extract_answer
from tvc.core.thinking import read_thinking, with_thinking
from tvc.engine.remote.endpoint import Endpoint
from tvc.evaluate import evaluate, grade

IMAGE = noise_image(0)
COUNTING = " ".join(map(str, range(100)))


@pytest.mark.parametrize(("answer", "score"), [(" The first bar is 7" + " and so on" * 9, 0), (" It is 7.", 100)])
def test_only_a_cued_answer_that_was_cut_counts_as_truncated(qwen, script, tmp_path, answer, score):
    script(qwen, COUNTING, answer)
    options = {"policies": ["none"], "prompt": "describe", "max_new_tokens": 48}
    (summary,) = evaluate(qwen, write_problems(tmp_path, "7"), tmp_path / "out", **options)["policies"]
    assert (summary["score"], summary["truncated"], grade(tmp_path / "out")["score"]) == (score, not score, score)
    parts = lines(tmp_path / "out/traces.jsonl")[0]["trace"]["parts"]
    assert [part.get("ended") for part in parts] == ["length", None, "stop" if score else "length"]


def test_a_second_thought_that_never_closes_is_not_the_answer(thinker, script):
    script(thinker, "Tall.\n</think>\n\nThe answer is 4.", "Maybe the answer is 9.")
    trace = thinker.ask(IMAGE, "Why?", policy="when=answer,place=turn")
    assert (len(trace.looks), trace.reply, trace.answer) == (1, "The answer is 4.", "4")


def test_each_thinking_span_has_its_own_budget(thinker, script):
    script(thinker, f"{COUNTING[:40]}\n</think>\n\nFour.", COUNTING, "Five.")
    trace = thinker.ask(IMAGE, "Why?", policy="when=answer,place=turn", max_thinking_tokens=60)
    assert (len(trace.parts[2].ids), trace.answer) == (60, "Five")


def test_a_span_after_a_greeting_is_read_alike_everywhere(qwen, script):
    script(qwen, text := "Sure. <think>The answer is 9.</think>Five.")
    trace = qwen.ask(IMAGE, "Why?")
    assert read_thinking(text) == (trace.reasoning, trace.content, False) == ("The answer is 9.", "Sure. Five.", False)
    assert with_thinking("", text) == "<think>\nThe answer is 9.\n</think>\n\nSure. Five."
    assert extract_answer(text) == trace.answer == "Sure. Five"


def test_think_tags_that_are_special_tokens_are_read_as_others_are(tmp_path, script):
    file = save_thinking(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    file.write_text(
        json.dumps(tokenizer | {"added_tokens": [each | {"special": True} for each in tokenizer["added_tokens"]]})
    )
    script(model := tvc.load(tmp_path), "Tall.\n</think>\n\nFive.")
    trace = model.ask(IMAGE, "Why?")
    assert (trace.reasoning, trace.content, trace.answer) == ("Tall.", "Five.", "Five")


def test_any_look_after_a_whole_reply_starts_another(qwen, script):
    class AtTheEnd:
        waits_for_sentence = False

        def fires(self, progress):
            return progress.ended

    script(qwen, "The answer is 4.", " Five.")
    assert qwen.ask(IMAGE, "Why?", policy=tvc.Policy(when=AtTheEnd())).answer == "Five"


def test_a_formula_stays_open_across_a_look(qwen, script):
    script(qwen, f"So $$ {COUNTING[:70]} $$ holds. It is tall. It is red. It is old.")
    trace = qwen.ask(IMAGE, "Why?", policy="when=every:20,max_looks=2")
    assert "$$ holds" not in trace.parts[0].text
    assert trace.parts[2].text.endswith("$$ holds.")


@pytest.mark.families("idefics3")
def test_image_markup_is_never_written_after_a_look(folder, monkeypatch):
    model = tvc.load(folder)
    markup, logits = model.family.chat.encode("<row_1_col_2>")[0], model.engine._decoder.logits
    monkeypatch.setattr(
        model.engine._decoder, "logits", lambda states: logits(states).index_fill(1, torch.tensor([markup]), 99)
    )
    monkeypatch.setattr("tvc.policy.look_scheduler.LookScheduler.before", lambda self, _: self._due)
    before, _, after = model.ask(IMAGE, "Why?", policy="when=every:3,max_looks=1", max_new_tokens=12).parts
    assert (set(before.ids), markup in after.ids, len(after.ids)) == ({markup}, False, 9)


def test_without_an_image_there_is_nothing_to_describe(qwen):
    assert qwen.ask(None, "Why?", prompt="describe", max_new_tokens=9) == qwen.ask(None, "Why?", max_new_tokens=9)


def test_content_may_come_as_chunks_of_thinking_and_text(server):
    deltas = [
        [{"type": "thinking", "thinking": [{"type": "text", "text": "Tall."}]}],
        [{"type": "text", "text": "Fi"}],
        "ve.",
    ]
    chunks = [
        {"choices": [{"delta": {"content": delta}, "finish_reason": "stop" if delta == "ve." else None}]}
        for delta in deltas
    ]
    server.answer = lambda _: {"chunks": chunks}
    assert Endpoint("teacher", server.url, "big").complete([], stream=True).text == "<think>\nTall.\n</think>\n\nFive."
    trace = tvc.load("big", base_url=server.url).ask(None, "Why?")
    assert (trace.reasoning, trace.content) == ("Tall.", "Five.")

"""Drafts save passes, and change no token."""

from array import array

import pytest
import torch
from oracle import noise_image

import tvc
from tvc.engine import proposer
from tvc.engine.proposer import NgramProposer

QUESTIONS = [(noise_image(0), "Why? " * 9), (None, "How?"), (noise_image(1), "Why?")]


def twins(folder, **settings):
    return [tvc.load(folder, device="cpu", speculate=switch, **settings) for switch in ("on", "off")]


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "paper"},
        {"policy": "when=every:23+margin:0.001+attention:0.9,place=turn"},
        {"policy": "when=margin:0.9", "repetition_penalty": 1.3},
        {"policy": "paper,place=append", "temperature": 0.8, "top_p": 0.9},
    ],
)
def test_tokens_and_logits_are_those_of_plain_decoding_to_the_bit(folder, logits_seen, options):
    drafting, plain = twins(folder)
    expected = plain.ask_many(QUESTIONS, max_new_tokens=110, **options)
    logits = dict(logits_seen)
    for _ in range(2):  # the second time, all the text has been seen
        logits_seen.clear()
        assert drafting.ask_many(QUESTIONS, max_new_tokens=110, **options) == expected
        assert all(torch.equal(row, logits[ids]) for ids, row in logits_seen.items() if ids in logits)
    assert drafting.engine.work.steps < 2 * plain.engine.work.steps or "attention" in options["policy"]


def test_a_cache_too_small_for_the_batch_changes_nothing_and_is_given_back(folder):
    drafting, plain = twins(folder, cache_tokens=352)
    for _ in range(2):
        traces = [each.ask_many(QUESTIONS, max_new_tokens=150, policy="none") for each in (drafting, plain)]
        assert traces[0] == traces[1]
    scheduler = drafting.engine.scheduler
    assert scheduler.preemptions
    assert scheduler.pool.available == scheduler.pool.size


def test_the_text_after_a_look_is_drafted_from_the_discarded_half(folders, script):
    model = tvc.load(folders["qwen2_vl"], device="cpu")
    script(model, " ".join(f"{(number * 7919) % 1000:03}." for number in range(60)))
    trace = model.ask(noise_image(0), "Why?", policy="paper")
    assert trace.completion_tokens - trace.looks[0].token_index > 100
    assert model.engine.work.steps < trace.completion_tokens + 30


def test_drafts_that_keep_failing_are_given_up(folders):
    model = tvc.load(folders["qwen2_vl"], device="cpu")
    model.ask(None, "Why?", temperature=100, max_new_tokens=900, policy="none")
    work = model.engine.work
    assert work.sampled > 200
    assert work.drafted < 25


def test_image_cells_are_never_drafted_and_old_phrases_make_room(monkeypatch):
    monkeypatch.setattr(proposer, "_MAX_PHRASES", 1000)
    guesser = NgramProposer()
    guesser.read(array("q", [*range(5000), -7, -8]))
    assert len(guesser._sequels) <= 1000
    assert guesser.propose(array("q", range(4950, 4997)), False, 0.1, 9) == [4997, 4998, 4999]
    assert guesser.propose(array("q", range(40)), False, 0.1, 9) == []

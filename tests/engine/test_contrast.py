"""Decoding against the prediction without the image."""

import pytest
import torch
from agreement import QUESTION
from oracle import noise_image

import tvc
from tvc.core.trace import Segment
from tvc.evaluate import evaluate, grade

IMAGE = noise_image(0)


@pytest.mark.families
def test_each_token_is_the_best_of_transformers_two_predictions(model, oracle):
    trace = model.ask(IMAGE, QUESTION, policy="contrast,contrast_from=0", max_new_tokens=12)
    seeing, blind = (
        oracle.forward(*oracle.rebuild(QUESTION, [IMAGE], trace.parts, without)).logits[0, -13:-1]
        for without in (False, True)
    )
    seeing[:, list(model.family.placeholder_ids)] = -torch.inf
    p, q = seeing.softmax(-1), blind.softmax(-1)
    scores = (2 * p.log() - q.log()).masked_fill(p < 0.1 * p.amax(-1, keepdim=True), -torch.inf)
    assert trace.token_ids == scores.argmax(-1).tolist() != model.ask(IMAGE, QUESTION, max_new_tokens=12).token_ids


@pytest.mark.parametrize("room", [{"max_batch": 1}, {"max_batch": 3}, {"cache_tokens": 512}])
def test_no_lack_of_room_changes_a_token_and_it_combines_with_looks(folder, model, room):
    problems = [([noise_image(seed % 3)] if seed % 4 else None, "Why so? " * (1 + seed**2)) for seed in range(5)]
    options = {"policy": "contrast,contrast_from=3,when=every:5,max_looks=1", "max_new_tokens": 50, "temperature": 1}
    crowded = tvc.load(folder, **room)
    traces = crowded.ask_many(problems, **options)
    assert traces == [model.ask(*problem, **options) for problem in problems]
    assert isinstance(traces[1].parts[2], Segment)
    assert crowded.engine.scheduler.pool.available == crowded.engine.scheduler.pool.size


def test_true_and_invented_objects_are_counted(qwen, script, tmp_path):
    script(qwen, "Two women eat hot dogs near a cat.")
    objects = (["person", "Hot dog", "bus"], ["dog", "cat"])
    rows = [{"question": f"Describe {index}.", "image": None, "objects": each} for index, each in enumerate(objects)]
    (summary,) = evaluate(qwen, rows, tmp_path, policies=["none"])["policies"]
    assert (summary["true_objects"]["mean"], summary["invented_objects"]["mean"]) == (1.5, 1.5)
    assert summary["score"] == grade(tmp_path)["score"] == pytest.approx(100 * (2 / 3 + 1 / 2) / 2)


def test_contrast_can_begin_late(qwen):
    plain, late, early = (
        qwen.ask(noise_image(0), "Why?", policy=policy, max_new_tokens=40).token_ids
        for policy in ("none", "contrast=4,contrast_from=12", "contrast=4,contrast_from=0")
    )
    assert (late[:12] == plain[:12] != early[:12], late == plain) == (True, False)

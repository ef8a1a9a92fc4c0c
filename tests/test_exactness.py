"""The invariants: what the engine computes is what stock `transformers` computes on the rebuilt sequence."""

import random

import pytest
import torch
from oracle import Oracle, noise_image
from tiny_models import save_idefics3, save_qwen2_vl

import tvc
from tvc.trace import Look

QUESTION = "What is shown?"


def assert_logits_match(oracle, logits_seen, images, trace):
    """At the first and the last token of every stretch that follows a look."""
    for index, part in enumerate(trace.parts):
        if isinstance(part, Look):
            ids, features = oracle.rebuild(QUESTION, images, trace.parts[: index + 2])
            expected = oracle.forward(ids, features).logits[0]
            for length in (len(ids) - len(trace.parts[index + 1].ids), len(ids) - 1):
                torch.testing.assert_close(logits_seen[tuple(ids[:length])], expected[length - 1], atol=2e-4, rtol=0)


@pytest.mark.parametrize("pool", [1, 2, 4])
@pytest.mark.parametrize("place", ["move", "append", "turn"])
@pytest.mark.parametrize("count", [1, 2])
def test_logits_after_a_look_equal_transformers(model, oracle, logits_seen, place, pool, count):
    images = [noise_image(0), noise_image(1, (90, 260))][:count]
    policy = f"when=every:5,place={place},pool={pool},max_looks=2"
    trace = model.ask(images, QUESTION, policy=policy, max_new_tokens=100)
    assert len(trace.looks) == 2
    assert_logits_match(oracle, logits_seen, images, trace)
    assert trace.looks[0].image_tokens == sum(oracle.image(image, pool)[1][..., 0].numel() for image in images)


@pytest.mark.parametrize("show", ["nothing", "blank"])
@pytest.mark.parametrize("place", ["append", "turn"])
def test_controls_equal_transformers(model, oracle, logits_seen, place, show):
    trace = model.ask(noise_image(0), QUESTION, policy=f"paper,place={place},show={show}", max_new_tokens=100)
    assert (trace.looks[0].image_tokens == 0) == (show == "nothing")
    assert_logits_match(oracle, logits_seen, [noise_image(0)], trace)


@pytest.mark.parametrize("images", [[], [noise_image(2)], [noise_image(3, (40, 30)), noise_image(4, (500, 170))]])
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_without_looks_the_tokens_are_transformers_own(model, oracle, images, penalty):
    trace = model.ask(images, QUESTION, policy="none", max_new_tokens=40, repetition_penalty=penalty)
    assert trace.token_ids == oracle.generate(QUESTION, images, 40, repetition_penalty=penalty)
    assert trace.text == oracle.tokenizer.decode(trace.token_ids, skip_special_tokens=True)
    assert trace.prompt_tokens == oracle.inputs(QUESTION, images)["input_ids"].shape[1]


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_qwen2_vl(folder, torch.bfloat16, tied=True),
        lambda folder: save_idefics3(folder, torch.bfloat16),
        lambda folder: save_idefics3(folder, torch.float16),
    ],
)
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_half_precision_checkpoints_lose_nothing(tmp_path, logits_seen, save, dtype):
    folder = save(tmp_path)
    trace = tvc.load(folder, device="cpu", dtype=dtype).ask(noise_image(0), QUESTION, policy="paper", max_new_tokens=90)
    assert trace.looks
    assert_logits_match(Oracle(folder), logits_seen, [noise_image(0)], trace)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("place", ["move", "append", "turn"])
@pytest.mark.parametrize("pool", [1, 2, 4])
def test_batching_reuse_and_preemption_change_no_token(folder, place, pool, temperature):
    problems = [([noise_image(seed % 3)] if seed % 4 else None, "Why so? " * (1 + seed**2)) for seed in range(7)]
    options = {"policy": f"when=every:9,place={place},pool={pool},max_looks=1", "temperature": temperature}
    alone = tvc.load(folder, device="cpu", max_batch=1)
    expected = []
    for problem in problems:
        alone.engine.scheduler.restart()
        expected.append(alone.ask(*problem, max_new_tokens=120, **options))

    crowded = tvc.load(folder, device="cpu", cache_tokens=800)
    order = random.Random(0).sample(range(7), 7)
    traces = crowded.ask_many([problems[index] for index in order], max_new_tokens=120, **options)
    assert traces == [expected[index] for index in order]
    scheduler = crowded.engine.scheduler
    assert scheduler.preemptions > 0
    assert scheduler.pool.available == scheduler.pool.size


def test_cpu_logits_do_not_depend_on_the_batch_by_one_bit(folder, logits_seen):
    problems = [(noise_image(seed), "Why so? " * 9 * seed) for seed in range(1, 9)]
    tvc.load(folder, device="cpu", max_batch=1).ask_many(problems, max_new_tokens=20)
    alone = dict(logits_seen)
    logits_seen.clear()
    tvc.load(folder, device="cpu").ask_many(problems, max_new_tokens=20)
    assert all(torch.equal(logits_seen[ids], logits) for ids, logits in alone.items())


def test_the_cache_tells_apart_images_with_equal_placeholders(model, oracle):
    traces = [model.ask(noise_image(seed), QUESTION, policy="none", max_new_tokens=20) for seed in (11, 12)]
    assert traces[0].token_ids != traces[1].token_ids
    assert traces[1].token_ids == oracle.generate(QUESTION, [noise_image(12)], 20)


def test_the_cache_tells_apart_poolings_with_equal_placeholders(model, oracle, logits_seen):
    image = noise_image(0, (168, 168))  # 6x6 cells in both families: kernels 3 and 4 both leave 2x2
    for pool in (3, 4):
        trace = model.ask(image, QUESTION, policy=f"paper,place=append,pool={pool}", max_new_tokens=100)
        assert_logits_match(oracle, logits_seen, [image], trace)

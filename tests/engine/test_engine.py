"""What the engine reuses, how it samples, and how it survives interruption."""

import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from oracle import noise_image

import tvc
from tvc.engine import local
from tvc.engine.pages import PAGE_TOKENS
from tvc.engine.protocol import Sampling
from tvc.engine.sampler import sample


@pytest.fixture
def fresh(folder):
    return tvc.load(folder, device="cpu")


def test_best_of_eight_takes_one_encoder_pass_and_one_prefill(fresh):
    traces = fresh.ask(noise_image(0), "Why? " * 100, samples=8, temperature=1, max_new_tokens=1)
    assert fresh.engine.features.encoded == 1
    assert fresh.engine.work.tokens <= traces[0].prompt_tokens + 7 * PAGE_TOKENS


@pytest.mark.parametrize("place", ["append", "turn"])
def test_a_look_that_keeps_the_image_recomputes_nothing(fresh, logits_seen, place):
    trace = fresh.ask(noise_image(0), "Why?", policy=f"when=every:60,place={place},max_looks=1", max_new_tokens=120)
    assert len(trace.looks) == 1
    assert fresh.engine.features.encoded == 1
    guessed_past_the_look = fresh.engine.work.sampled - trace.completion_tokens
    assert fresh.engine.work.tokens <= max(map(len, logits_seen)) + guessed_past_the_look


@pytest.mark.parametrize("private", [False, True])
def test_a_private_engine_reuses_only_whole_pages_of_another_prompt(fresh, private):
    if private:
        fresh.engine.keep_private()
    costs = set()
    fresh.ask(None, "The code is 1234.", policy="none", max_new_tokens=1)
    for guess in ("9999", "1999", "1299"):
        before = fresh.engine.work.tokens
        fresh.ask(None, f"The code is {guess}.", policy="none", max_new_tokens=1)
        costs.add(fresh.engine.work.tokens - before)
    assert len(costs) == (1 if private else 3)


@pytest.mark.parametrize("private", [False, True])
def test_a_private_engine_guesses_nothing_from_another_request(fresh, private):
    if private:
        fresh.engine.keep_private()
    fresh.engine._speculator._least_chance = lambda _: 0.01  # whatever the hit rates have become
    accepted = []
    for _ in range(2):
        before = fresh.engine.work.accepted
        fresh.ask(None, "Why?", policy="none", max_new_tokens=12, temperature=5, seed=0)
        accepted.append(fresh.engine.work.accepted - before)
    assert accepted[1] == accepted[0] if private else accepted[1] > accepted[0] + 5


def test_images_are_loaded_ahead_and_once_each(fresh, monkeypatch):
    threads, preprocess = [], fresh.family.preprocess

    def noted(image, grid):
        threads.append(threading.current_thread())
        return preprocess(image, grid)

    monkeypatch.setattr(fresh.family, "preprocess", noted)
    fresh.ask_many([(noise_image(seed // 2), f"Why {seed}?") for seed in range(12)], max_new_tokens=1)
    assert len(threads) == fresh.engine.features.encoded == 6
    assert threading.current_thread() not in threads


def test_midpoint_decodes_its_first_half_once(fresh):
    trace = fresh.ask(noise_image(0), "Why?", policy="paper", max_new_tokens=100)
    assert fresh.engine.work.sampled == 100 + (100 - trace.looks[0].token_index)


def test_samples_differ_although_the_checkpoint_ships_top_k_1_and_a_seed_repeats_them(model):
    def draw(seed):
        traces = model.ask(noise_image(0), "Why?", samples=8, temperature=1, seed=seed, max_new_tokens=12)
        return [tuple(trace.token_ids) for trace in traces]

    assert len(set(draw(1))) == 8
    assert draw(1) == draw(1) != draw(2)


def test_placeholders_are_never_sampled(model):
    traces = model.ask(noise_image(0), "Why?", samples=32, temperature=100, max_new_tokens=200, policy="none")
    drawn = {token for trace in traces for token in trace.token_ids}
    assert len(drawn) > 300
    assert not drawn & set(model.family.placeholder_ids)


@pytest.mark.parametrize(("top_k", "top_p", "spread"), [(0, 1, 3), (5, 1, 3), (0, 0.8, 3), (9, 0.7, 3), (0, 0.9, 0.3)])
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p, spread):
    logits = spread * torch.randn(1, 400, generator=torch.Generator().manual_seed(0))
    warpers = [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(top_k or 400), hf.TopPLogitsWarper(top_p)]
    expected = hf.LogitsProcessorList(warpers)(None, logits.clone()).softmax(-1)[0]
    count = 20_000
    generations = [
        SimpleNamespace(
            constraint=None,
            request=SimpleNamespace(sampling=Sampling(0.7, top_p, top_k, seed=seed)),
            continuation=SimpleNamespace(ids=[]),
        )
        for seed in range(count)
    ]
    drawn = Counter(sample(logits.repeat(count, 1), generations, torch.tensor([], dtype=torch.int64)).tolist())
    observed = torch.tensor([drawn[token] / count for token in range(400)])
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 5 * (expected / count).sqrt() + 1 / count).all()


def test_an_interrupted_step_leaves_no_unwritten_page_in_the_cache(fresh, oracle, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local, "build_batch", interrupt)
        fresh.ask(noise_image(5), "Why?")
    trace = fresh.ask(noise_image(5), "Why?", policy="none", max_new_tokens=20)
    assert trace.token_ids == oracle.generate("Why?", [noise_image(5)], 20)


def test_leaving_a_stream_stops_its_decoding(fresh):
    stream = fresh.stream(noise_image(0), "Why?")
    next(stream)
    stream.close()
    scheduler = fresh.engine.scheduler
    assert not scheduler.running
    assert scheduler.pool.available == scheduler.pool.size


def test_threads_can_share_a_model(model):
    def ask(seed):
        return model.ask(noise_image(seed % 4), "Why?", policy="paper", max_new_tokens=80)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8))) == [ask(seed) for seed in range(8)]


def test_logits_that_are_not_finite_are_an_error_and_not_an_answer(fresh):
    fresh.engine._decoder._embeddings = torch.full_like(fresh.engine._decoder._embeddings, torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        fresh.ask(None, "Why?")


def test_starting_the_engine_keeps_the_users_number_of_threads():
    code = (
        "import torch, tvc.engine.cpu.kernels as k; k.CpuKernels().active().__enter__(); print(torch.get_num_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"

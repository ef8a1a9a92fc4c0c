"""A GPU starts the next pass before the host has seen the last tokens. Here the CPU's kernels do the same."""

import pytest
from oracle import noise_image

import tvc
from tvc.engine.cpu.kernels import CpuKernels
from tvc.engine.cuda.ahead import PassAhead
from tvc.engine.cuda.graphs import GraphedDecode


@pytest.fixture
def load_ahead(monkeypatch):
    """The padded step is tested with the GPU's kernels; these take the batch as it is."""

    def run(graphs, batch, token_ids=None):
        batch.token_ids = batch.token_ids if token_ids is None else token_ids.clamp(min=0)
        return graphs._forward(batch)

    def load(folder, **settings):
        monkeypatch.setattr(CpuKernels, "fixed_shape_decode", True)
        monkeypatch.setattr(GraphedDecode, "run", run)
        return tvc.load(folder, device="cpu", **settings)

    return load


@pytest.fixture
def passes_ahead(monkeypatch):
    counted, finish = [], PassAhead.finish
    monkeypatch.setattr(PassAhead, "finish", lambda ahead: counted.append(finish(ahead)) or counted[-1])
    return lambda: len(list(filter(None, counted)))


@pytest.mark.parametrize(
    ("settings", "policy", "temperature"),
    [
        ({"speculate": "off", "cache_tokens": 512}, "when=every:9,place=move,max_looks=2", 0),
        ({"speculate": "off", "max_batch": 3}, "paper", 1),
        ({}, "when=margin:0.2,select=attended:0.2,max_looks=1", 3),
    ],
)
@pytest.mark.families("qwen2_vl")
def test_running_ahead_changes_no_token(model, folder, load_ahead, passes_ahead, settings, policy, temperature):
    problems = [([noise_image(seed % 3)] if seed % 4 else None, "Why so? " * (1 + seed**2)) for seed in range(7)]
    options = {"policy": policy, "temperature": temperature, "max_new_tokens": 80, "repetition_penalty": 1.2}
    expected, ahead = model.ask_many(problems, **options), load_ahead(folder, **settings)
    assert ahead.ask_many(problems, **options) == expected
    assert passes_ahead() > ahead.engine.work.steps / 3
    assert ahead.engine.scheduler.pool.available == ahead.engine.scheduler.pool.size


@pytest.mark.families("qwen2_vl")
def test_a_newcomer_waits_for_one_pass_at_most(folder, load_ahead, passes_ahead):
    model = load_ahead(folder, speculate="off")
    first = model.stream(None, "Why?", max_new_tokens=500)
    while passes_ahead() < 3:
        next(first)
    before = model.engine.work.steps
    model.ask(None, "How?", max_new_tokens=1)
    assert model.engine.work.steps - before == 2


@pytest.mark.families("qwen2_vl")
def test_an_interrupted_pass_is_forgotten(model, folder, load_ahead, monkeypatch):
    expected, ahead = model.ask(None, "Why?", max_new_tokens=20), load_ahead(folder, speculate="off")
    stream = ahead.stream(None, "Why?", max_new_tokens=20)
    next(stream)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ahead.engine, "_record", lambda *_: 1 / 0)
        ahead.engine.step()
    assert list(stream)[-1] == expected

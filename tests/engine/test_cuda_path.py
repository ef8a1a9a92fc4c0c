"""The GPU path. Without a GPU the same kernels run under Triton's interpreter, and the graph's step eagerly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from agreement import QUESTION, assert_logits_match, assert_reliance_matches
from oracle import noise_image

from tvc.engine.cuda.cache import CudaCache
from tvc.engine.starting import cuda_kernels

pytest.importorskip("triton")

from tvc import Options, Problem, Trace
from tvc.core.trace import Segment
from tvc.diagnose.reliance import measure
from tvc.engine.batch import Batch, slots_of
from tvc.engine.coroutines import run
from tvc.engine.cuda.kernels import CudaKernels
from tvc.engine.kernels import AttentionShape
from tvc.engine.local import LocalEngine
from tvc.inference.model import Model
from tvc.options import ModelOptions

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


@pytest.fixture
def start(monkeypatch):
    if not ON_GPU:  # the interpreter takes milliseconds a program
        monkeypatch.setattr("tvc.engine.cuda.cache._MAX_SPLITS", 2)
    # A random model may write broken characters, inside which no look falls.
    monkeypatch.setattr("tvc.policy.look_scheduler.LookScheduler.before", lambda self, _: self._due)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def start(folder):
        model, kernels = Model(ModelOptions(model=str(folder))), CudaKernels(DEVICE, torch.float32)
        kernels.max_step_tokens = 48
        weights = model.family.load_weights(torch.float32)
        model.engine = LocalEngine(model.family, weights, kernels, 4, 1024)
        return model

    return start


@pytest.mark.families(*(() if ON_GPU else ("idefics3", "qwen3_vl", "gemma3", "qwen3_5")))
def test_logits_equal_transformers_through_prefill_decoding_and_a_look(start, folder, oracle, eager, logits_seen):
    model = start(folder)
    images = [[noise_image(0, (40, 90))], [], [noise_image(1, (90, 40))] * 2]
    traces = model.ask_many(
        [(shown, QUESTION) for shown in images], policy="when=every:3,place=move,pool=2,max_looks=1", max_new_tokens=8
    )
    assert [len(trace.looks) for trace in traces] == [1, 0, 1]
    assert folder.name.startswith(("gemma3", "qwen3_5", "qwen3_vl_moe")) or model.engine._graphs._replays
    for shown, trace in zip(images, traces, strict=True):
        assert_logits_match(oracle, logits_seen, shown, trace)
    assert traces[1].token_ids == oracle.generate(QUESTION, [], 8)

    short = Trace((Segment("", tuple(traces[0].token_ids[:3])),))
    renderer = model.renderer(Problem("Why?", images[0]), Options())
    reliance = run(measure(model.engine, renderer, short, [50]), model.engine.step)
    assert_reliance_matches(eager, images[0], short, reliance)


@pytest.mark.families("qwen2_vl")
def test_drafts_run_as_rows_of_the_fixed_shape_step(start, folder, oracle, logits_seen, monkeypatch):
    model, expected = start(folder), oracle.generate(QUESTION, [], 6)
    guesses = iter([[*expected[1:3], expected[3] + 1], expected[4:5]])
    monkeypatch.setattr("tvc.engine.proposer.NgramProposer.propose", lambda *_: list(next(guesses)))
    monkeypatch.setattr("tvc.engine.speculator.Speculator.has_guesses", lambda *_: True)
    trace = model.ask(None, QUESTION, max_new_tokens=6)
    assert (trace.token_ids, model.engine.work.steps, set(model.engine._graphs._replays)) == (expected, 3, {2, 4})
    assert_logits_match(oracle, logits_seen, [], trace)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_ragged_decoding_and_prefill_over_shuffled_pages_equal_plain_attention(dtype, tolerance):
    torch.manual_seed(0)
    spans = [(0, 1), (16, 17), (1299, 1300), (0, 21), (150, 170)]
    cache = CudaCache(AttentionShape(layers=1, heads=7, kv_heads=1, head_dim=24), 5 * 82, dtype, DEVICE)
    keys, values = cache._keys[0][0].normal_(), cache._values[0][0].normal_()
    table = torch.randperm(5 * 82, dtype=torch.int32).view(5, 82)
    seen = [
        slots_of(pages, torch.arange(at + 1)) for pages, span in zip(table, spans, strict=True) for at in range(*span)
    ]
    newest, lengths = torch.stack([each[-1] for each in seen]), torch.tensor(spans)[:, 1].int()
    batch, qkv = Batch(newest, None, newest, table, lengths, spans), torch.randn(len(seen), 9, 24).to(DEVICE, dtype)
    unturned = (qkv.new_ones(len(seen), 12).float(), qkv.new_zeros(len(seen), 12).float())
    out = cache.attention(batch.to(DEVICE), *unturned)(0, qkv.flatten(1))
    for row, each in enumerate(seen):
        weights = (qkv[row, :7].float() @ keys[each].float().T * 24**-0.5).softmax(-1)
        expected = (weights @ values[each].float()).flatten()
        torch.testing.assert_close(out[row].float(), expected, atol=tolerance, rtol=0)


def test_the_kernels_compile_for_real_gpus_within_their_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "support/compile_triton.py"
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    needed = dict(line.split() for line in result.stdout.splitlines())
    for architecture, kibibytes in {"90": 227, "86": 99, "gfx942": 64}.items():
        assert 0 < int(needed[architecture]) <= kibibytes * 1024


def test_the_real_kernels_pass_the_self_test(start, qwen):
    assert cuda_kernels(qwen.family, DEVICE, torch.float32, 1, wanted=True).has_kernels

"""The GPU path. Without a GPU the same kernels run under Triton's interpreter, and the graph's step eagerly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import Oracle, noise_image
from test_diagnose import assert_reliance_matches
from test_exactness import QUESTION, assert_logits_match

pytest.importorskip("triton")

from tvc import Options, Problem, Trace
from tvc.diagnose.reliance import measure
from tvc.engine.batch import Batch
from tvc.engine.cuda.kernels import CudaCache, CudaKernels
from tvc.engine.kernels import AttentionShape
from tvc.engine.local import LocalEngine
from tvc.jobs import run
from tvc.model import Model
from tvc.options import ModelOptions
from tvc.trace import Stretch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "qwen3_5"])
def test_logits_equal_transformers_through_prefill_decoding_and_a_look(folders, name, logits_seen, monkeypatch):
    folder, oracle = folders[name], Oracle(folders[name])
    monkeypatch.setattr("tvc.engine.cuda.kernels._MAX_SPLITS", 2)  # the interpreter takes milliseconds a program
    monkeypatch.setattr("tvc.policy.watcher.MAX_WAIT_TOKENS", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = Model(ModelOptions(model=str(folder)))
    kernels = CudaKernels(DEVICE, torch.float32)
    kernels.max_step_tokens = 48
    model.engine = LocalEngine(model.family, model.family.load_weights(torch.float32), kernels, 4, 1024)
    images = [[noise_image(0, (60, 90))], [], [noise_image(1, (90, 60))] * 2]
    traces = model.ask_many(
        [(shown, QUESTION) for shown in images], policy="when=every:3,place=move,pool=2,max_looks=1", max_new_tokens=8
    )
    assert [len(trace.looks) for trace in traces] == [1, 0, 1]
    assert name in ("gemma3", "qwen3_5") or model.engine._graphs._replays
    for shown, trace in zip(images, traces, strict=True):
        assert_logits_match(oracle, logits_seen, shown, trace)
    assert traces[1].token_ids == oracle.generate(QUESTION, [], 8)

    short = Trace((Stretch("", tuple(traces[0].token_ids[:3])),))
    layout = model.lay_out(Problem("Why?", images[0]), Options())
    reliance = run(measure(model.engine, layout, short, [50]), model.engine.step)
    assert_reliance_matches(Oracle(folder, attn_implementation="eager"), images[0], short, reliance)


def test_drafts_run_as_rows_of_the_fixed_shape_step(folders, logits_seen, monkeypatch):
    folder, oracle = folders["qwen2_vl"], Oracle(folders["qwen2_vl"])
    monkeypatch.setattr("tvc.engine.cuda.kernels._MAX_SPLITS", 2)
    model = Model(ModelOptions(model=str(folder)))
    model.engine = LocalEngine(
        model.family, model.family.load_weights(torch.float32), CudaKernels(DEVICE, torch.float32), 4, 1024
    )
    expected = oracle.generate(QUESTION, [], 6)
    guesses = iter([[*expected[1:3], expected[3] + 1], expected[4:5]])
    monkeypatch.setattr("tvc.engine.drafter.Drafter.draft", lambda *_: list(next(guesses)))
    trace = model.ask(None, QUESTION, max_new_tokens=6)
    assert (trace.token_ids, model.engine.work.steps, set(model.engine._graphs._replays)) == (expected, 3, {2, 4})
    assert_logits_match(oracle, logits_seen, [], trace)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_ragged_decoding_over_shuffled_pages_equals_plain_attention(dtype, tolerance):
    torch.manual_seed(0)
    lengths, shape = [1, 17, 1300], AttentionShape(layers=1, heads=7, kv_heads=1, head_dim=24)
    cache = CudaCache(shape, 3 * 82, dtype, DEVICE)
    keys, values = cache._keys[0].normal_(), cache._values[0].normal_()
    table = torch.randperm(3 * 82, dtype=torch.int32, device=DEVICE).view(3, 82)
    slots = [cache._slots(pages, length) for pages, length in zip(table, lengths, strict=True)]
    newest = torch.stack([each[-1] for each in slots])
    batch = Batch(newest, None, newest, table, torch.tensor(lengths).int(), [(n - 1, n) for n in lengths]).to(DEVICE)
    qkv = torch.randn(3, 9, 24, dtype=dtype, device=DEVICE)
    out = cache.attention(batch, qkv.new_ones(3, 12).float(), qkv.new_zeros(3, 12).float())(0, qkv.flatten(1))
    for row, each in enumerate(slots):
        weights = (qkv[row, :7].float() @ keys[each, 0].float().T * 24**-0.5).softmax(-1)
        expected = (weights @ values[each, 0].float()).flatten()
        torch.testing.assert_close(out[row].float(), expected, atol=tolerance, rtol=0)


def test_the_kernels_compile_for_real_gpus_within_their_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_triton.py")
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    shared_bytes = dict(map(int, line.split()) for line in result.stdout.splitlines())
    assert 0 < shared_bytes[90] <= 227 * 1024
    assert 0 < shared_bytes[86] <= 99 * 1024

"""bfloat16, int16 and int8 on a CPU: close to float32, and the same to the bit however requests are batched."""

from copy import deepcopy

import pytest
import torch
from oracle import noise_image
from tiny_models import SAVERS, save_idefics3
from transformers import Idefics3VisionConfig, SiglipVisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3EncoderLayer
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

import tvc
from tvc.engine import devices
from tvc.engine.cpu import kernels
from tvc.engine.cpu.kernels import CpuKernels
from tvc.engine.cpu.tower import FusedLayer, InPlaceGelu
from tvc.train import train


@pytest.fixture(autouse=True)
def _narrow(monkeypatch):
    """A CPU without the instructions spells them out."""
    monkeypatch.setattr(devices, "has_narrow_instructions", lambda: True)


@pytest.mark.parametrize(
    ("precision", "int8", "tolerance"),
    [
        ("float32", False, 1e-5),
        ("int16", False, 0.002),
        ("int16", True, 0.06),
        ("bfloat16", False, 0.018),
        ("bfloat16", True, 0.06),
    ],
)
@pytest.mark.parametrize(("heads", "patches"), [(2, 64), (4, 209), (9, 7)])
@pytest.mark.parametrize(
    "kinds", [(Idefics3EncoderLayer, Idefics3VisionConfig), (SiglipEncoderLayer, SiglipVisionConfig)]
)
def test_a_fused_layer_of_the_tower_is_close_to_the_float32_one(kinds, heads, patches, precision, int8, tolerance):
    torch.manual_seed(0)
    config = kinds[1](hidden_size=288, intermediate_size=100, num_attention_heads=heads, attn_implementation="eager")
    layer, hidden = kinds[0](config).requires_grad_(False), torch.randn(2, patches, 288)
    layer.self_attn.q_proj.weight *= 8  # or attention would be nearly even
    expected = layer(hidden, None) - hidden
    CpuKernels(precision, int8).adopt(layers := torch.nn.ModuleList([layer]))
    assert type(layers[0]) is FusedLayer
    assert (layers[0](hidden.clone()) - hidden - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_bfloat16_checkpoint_computes_in_bfloat16_and_stays_close(tmp_path, logits_seen, name):
    folder, logits = SAVERS[name](tmp_path, torch.bfloat16), {}
    for dtype in ("auto", "float32"):
        model = tvc.load(folder, dtype=dtype)
        model.ask(noise_image(0), "Why?", max_new_tokens=1)
        logits[model.identity["dtype"]] = logits_seen.popitem()[1]
    assert 0 < (logits["bfloat16"] - logits["float32"]).norm() < 0.05 * logits["float32"].norm()


@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_logits_do_not_depend_on_the_batch_by_one_bit(tmp_path, logits_seen, dtype):
    folder, problems = (
        save_idefics3(tmp_path, torch.bfloat16),
        [(noise_image(seed), "Why so? " * 9 * seed) for seed in range(1, 19)],
    )
    tvc.load(folder, dtype=dtype, max_batch=1, speculate="off", feature_cache="off").ask_many(
        problems, max_new_tokens=20
    )
    alone = dict(logits_seen)
    logits_seen.clear()
    tvc.load(folder, dtype=dtype).ask_many(problems, max_new_tokens=20)
    assert all(torch.equal(logits_seen[ids], logits) for ids, logits in alone.items())


def test_a_cpu_without_the_instructions_computes_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_narrow_instructions", lambda: False)
    assert tvc.load(save_idefics3(tmp_path, torch.bfloat16)).identity["dtype"] == "float32"
    monkeypatch.setattr(devices, "has_byte_products", lambda: False)
    assert tvc.load(tmp_path, dtype="int8").identity["dtype"] == "int16"


@pytest.mark.parametrize("narrow", [False, True])
def test_an_int8_tower_stays_close_beside_either_precision(tmp_path, logits_seen, monkeypatch, narrow):
    monkeypatch.setattr(devices, "has_narrow_instructions", lambda: narrow)
    folder, logits = save_idefics3(tmp_path, torch.bfloat16, tower_width=32), {}
    for dtype in ("float32", "int8", "bfloat16" if narrow else "int16"):
        (model := tvc.load(folder, dtype=dtype)).ask(noise_image(0), "Why?", max_new_tokens=1)
        logits[model.identity["dtype"]] = logits_seen.popitem()[1]
    exact, int8, other = logits.values()
    assert (int8 - exact).norm() < 0.05 * exact.norm() and not torch.equal(int8, other)


@pytest.mark.families("idefics3", "qwen3_vl")
def test_int16_is_closer_to_float32_than_bfloat16_could_be(folder, model, logits_seen):
    logits = []
    for each in (model, tvc.load(folder, dtype="int16")):
        each.ask(noise_image(0), "Why?", max_new_tokens=1)
        logits.append(logits_seen.popitem()[1])
    assert 0 < (logits[1] - logits[0]).norm() < 2**-8 * logits[0].norm()


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("int8", 1e-2)])
@pytest.mark.parametrize("row", [torch.ones(3071), torch.eye(3071)[5] * 1e9, torch.zeros(3071)])
def test_no_sum_of_integers_overflows_even_of_a_row_with_itself(row, precision, tolerance):
    layer = torch.nn.Linear(len(row), 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.stack([row, -row]))
    expected = layer(row[None])
    found = CpuKernels(precision).projection([layer])(row[None].numpy())
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=tolerance, atol=0)


def test_gelu_is_torchs_own_to_rounding_at_any_size():
    x = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([0, -300, 300, -1e30, 1e30, torch.nan])])
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(InPlaceGelu()(x), expected, rtol=1e-6, atol=1e-7, equal_nan=True)


def test_training_a_bfloat16_checkpoint_shares_the_engines_tower_and_follows_float32s_loss(tmp_path, monkeypatch):
    folder, layers = save_idefics3(tmp_path / "base", torch.bfloat16, tower_width=32), []
    monkeypatch.setattr(kernels, "FusedLayer", lambda *given: layers.append(FusedLayer(*given)) or layers[-1])
    traces = [{"question": "Why?", "image": noise_image(seed), "response": "So."} for seed in range(2)]
    narrow, exact = (
        train(traces, tmp_path / dtype, model=str(folder), dtype=dtype, max_steps=3) for dtype in ("auto", "float32")
    )
    assert layers and tvc.load(tmp_path / "auto").identity["dtype"] == "bfloat16"
    assert 0 < abs(narrow["first_loss"] - exact["first_loss"]) < 0.05 * exact["first_loss"]
    assert narrow["last_loss"] < narrow["first_loss"]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 0.02), ("int16", 0.02), ("bfloat16", 0.02), ("int8", 0.04)]
)
@pytest.mark.parametrize("tokens", [1, 17, 400])
def test_a_product_is_the_same_to_the_bit_however_many_threads_share_it(precision, tolerance, tokens):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(1024, 160).requires_grad_(False), torch.randn(tokens, 1024)
    found = []
    for threads in (1, 2, 3):
        (own := CpuKernels(precision)).threads = threads
        found.append(torch.from_numpy(own.projection([deepcopy(layer)])(x.numpy())))
    assert all(torch.equal(each, found[0]) for each in found)
    torch.testing.assert_close(found[0], layer(x), atol=tolerance, rtol=0)

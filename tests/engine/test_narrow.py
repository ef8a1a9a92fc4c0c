"""bfloat16 and int8 on a CPU: close to float32, and the same to the bit however requests are batched."""

import pytest
import torch
from oracle import noise_image
from tiny_models import SAVERS, save_idefics3
from transformers import Idefics3VisionConfig, SiglipVisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3EncoderLayer
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

import tvc
from tvc.engine import devices
from tvc.engine.cpu.tower import FusedLayer, can_fuse

needs_instructions = pytest.mark.skipif(not devices.has_narrow_instructions(), reason="this CPU has none")


@needs_instructions
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 0.006), (True, 0.02)])
@pytest.mark.parametrize(("heads", "patches"), [(2, 64), (4, 81), (9, 7)])
@pytest.mark.parametrize(
    "kinds", [(Idefics3EncoderLayer, Idefics3VisionConfig), (SiglipEncoderLayer, SiglipVisionConfig)]
)
def test_a_fused_layer_of_the_tower_is_close_to_the_float32_one(kinds, heads, patches, int8, tolerance):
    torch.manual_seed(0)
    config = kinds[1](hidden_size=288, intermediate_size=100, num_attention_heads=heads, attn_implementation="eager")
    layer, hidden = kinds[0](config).requires_grad_(False), torch.randn(2, patches, 288)
    layer.self_attn.q_proj.weight *= 8  # or attention would be nearly even
    expected = layer(hidden, None) - hidden
    assert can_fuse(layer)
    assert (FusedLayer(layer, int8, 2)(hidden.clone()) - hidden - expected).norm() < 3 * tolerance * expected.norm()


@needs_instructions
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_bfloat16_checkpoint_computes_in_bfloat16_and_stays_close(tmp_path, logits_seen, name):
    folder, logits = SAVERS[name](tmp_path, torch.bfloat16), {}
    for dtype in ("auto", "float32"):
        model = tvc.load(folder, dtype=dtype)
        model.ask(noise_image(0), "Why?", max_new_tokens=1)
        logits[model.identity["dtype"]] = logits_seen.popitem()[1]
    assert 0 < (logits["bfloat16"] - logits["float32"]).norm() < 0.05 * logits["float32"].norm()


@needs_instructions
def test_bfloat16_logits_do_not_depend_on_the_batch_by_one_bit(tmp_path, logits_seen):
    folder, problems = (
        save_idefics3(tmp_path, torch.bfloat16),
        [(noise_image(seed), "Why so? " * 9 * seed) for seed in range(1, 19)],
    )
    tvc.load(folder, max_batch=1, speculate="off", feature_cache="off").ask_many(problems, max_new_tokens=20)
    alone = dict(logits_seen)
    logits_seen.clear()
    tvc.load(folder).ask_many(problems, max_new_tokens=20)
    assert all(torch.equal(logits_seen[ids], logits) for ids, logits in alone.items())


def test_a_cpu_without_the_instructions_computes_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_narrow_instructions", lambda: False)
    assert tvc.load(save_idefics3(tmp_path, torch.bfloat16)).identity["dtype"] == "float32"
    with pytest.raises(tvc.InputError, match="int8 needs a CPU with"):
        tvc.load(tmp_path, dtype="int8")

"""Qwen2-VL-7B's shape, vision tower included, with random weights. It needs a GPU."""

import sys
from pathlib import Path

import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

TEXT = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
VISION = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "initializer_range": 0.02}


def save_random_7b(folder):
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from tiny_models import save_qwen

    with torch.device("cuda"):
        save_qwen(Path(folder), "Qwen2VL", TEXT, VISION, torch.bfloat16)
    Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=28 * 28 * 16384).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


if __name__ == "__main__":
    save_random_7b(sys.argv[1])

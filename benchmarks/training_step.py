"""Tokens a second and model FLOP utilisation of the trainer's LoRA step, on one long sequence.

python benchmarks/training_step.py --random-7b       # Qwen2-VL-7B's shape with random weights, for a GPU
python benchmarks/training_step.py --tokens 512 --peak-tflops 0.19      # SmolVLM-256M on a CPU
"""

import argparse
import tempfile

import torch
from decode import now
from random_7b import save_random_7b
from shared import SMOLVLM

from tvc.engine.decoder import attention_shape
from tvc.engine.devices import choose_device
from tvc.models.checkpoint import find_checkpoint
from tvc.models.family import open_family
from tvc.train.trainable import Pack, TrainableModel, TrainingSequence
from tvc.train.weights import load_trainable, place


def measure(model, tokens, rank, recompute, peak_tflops, steps=3):
    device, family = choose_device("auto"), open_family(find_checkpoint(model))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    trainable = TrainableModel(family, load_trainable(family, rank)[0])
    place(trainable.train(), device, dtype, sharded=False)
    optimizer = torch.optim.AdamW([weight for weight in trainable.parameters() if weight.requires_grad], fused=True)
    ids = tuple(torch.randint(10, 200, (tokens,)).tolist())
    pack, ticks = Pack(family, [TrainingSequence((ids,), tokens, (range(1, tokens),))], None), []
    for _ in range(steps + 1):  # the first warms up
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss, _ = trainable(pack, recompute)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(now())

    # A frozen matrix costs two products and a trained one three. Attention counts half, and recomputation not.
    matrices = [
        each for part in (trainable.decoder.layers, trainable.head) for each in part.parameters() if each.ndim > 1
    ]
    shape = attention_shape(family.text_config)
    flops = sum((6 if each.requires_grad else 4) * each.numel() for each in matrices)
    flops += 6 * tokens * shape.layers * shape.heads * shape.head_dim
    speed = steps * tokens / (ticks[-1] - ticks[0])
    print(f"{speed:,.0f} tokens a second, {speed * flops / (peak_tflops * 1e12):.0%} of {peak_tflops} TFLOPS")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-7b", action="store_true")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--lora-rank", type=int, default=64)
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the default is an H100's, in bfloat16")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name = save_random_7b(folder) if given.random_7b else SMOLVLM
        measure(name, given.tokens, given.lora_rank, given.gradient_checkpointing, given.peak_tflops)

"""The CPU's limits, and the least time that SmolVLM's work can take within them."""

import time

from shared import SMOLVLM, run_contestant, serve_contestants, usual_dtype

_PROBES = []


def _fastest(work):
    times = []
    for _ in range(40):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _product(outputs, inputs):
    import torch

    from tvc.engine.cpu.kernels import CpuKernels

    layer = torch.nn.Linear(inputs, outputs, dtype=torch.bfloat16).requires_grad_(False)
    return CpuKernels(usual_dtype()).projection([layer])


def best_flops():
    """The best of torch and tvc's own kernel, in the race's precision, so that no slow library lowers the bar."""
    import torch

    square, own = torch.rand(768, 768), _product(768, 768)
    narrow = square.to(getattr(torch, usual_dtype()))
    return 2 * 768**3 / min(_fastest(lambda: narrow @ narrow), _fastest(lambda: own(square.numpy())))


def probe():
    import numpy as np
    import torch
    from transformers import AutoConfig

    large, wide, row = torch.ones(2**27), _product(2**17, 2048), np.ones((1, 2048), np.float32)
    config = AutoConfig.from_pretrained(SMOLVLM)
    text, vision = config.text_config, config.vision_config
    patches, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    kv_width = text.num_key_value_heads * text.head_dim
    tower_layer = width * (4 * width + 2 * vision.intermediate_size + 2 * patches)
    return {
        "flops": best_flops(),
        "bandwidth": 2**29 / min(_fastest(large.sum), _fastest(lambda: wide(row))),
        "tile_flop": 2 * patches * vision.num_hidden_layers * tower_layer,
        "body_weights": text.num_hidden_layers
        * text.hidden_size
        * (2 * text.hidden_size + 2 * kv_width + 3 * text.intermediate_size),
        "head_weights": text.vocab_size * text.hidden_size,
        "cached_numbers": 2 * text.num_hidden_layers * kv_width,
    }


def probe_again():
    _PROBES.append(run_contestant(__file__, "probe")["result"])
    return _PROBES[-1]


def limits():
    """The best that any probe has seen: a busy moment would put the floor above a job's time."""
    probes = _PROBES or [probe_again()]
    return {name: max(each[name] for each in probes) for name in probes[0]}


def job_floor(tiles, tokens, sampled):
    """Seconds of arithmetic alone: no start-up, no reading of memory, no attention in the language model."""
    known = limits()
    flop = tiles * known["tile_flop"] + 2 * (tokens * known["body_weights"] + sampled * known["head_weights"])
    return flop / known["flops"]


def step_floor(batch, context):
    """Seconds for one step: its arithmetic, or reading bfloat16 weights and a float32 cache."""
    known = limits()
    read = 2 * (known["body_weights"] + known["head_weights"]) + 4 * batch * context * known["cached_numbers"]
    return max(job_floor(0, batch, batch), read / known["bandwidth"])


if __name__ == "__main__":
    serve_contestants(globals())

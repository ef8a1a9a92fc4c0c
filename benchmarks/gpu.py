"""Qwen2-VL-7B's shape on a GPU, with random bfloat16 weights: decoding, its precision, and a batch of charts.

tvc decodes ragged contexts. `transformers` gets equal ones of the same mean length, which spares it padding.
"""

import argparse
import gc
import random
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import torch
from decode import load_transformers, load_tvc, now, time_transformers, time_tvc, time_vllm
from random_7b import TEXT, save_random_7b
from shared import DESCRIBE, Row, draw_chart, print_rows, print_table
from transformers import AutoProcessor

from tvc.engine import local

_CONTEXT, _SPREAD, _STEPS = 2048, 256, 64
_CHARTS, _REPLY_TOKENS = 128, 256


def prompts(batch, spread):
    chance = random.Random(batch)
    lengths = [_CONTEXT + spread * (2 * index + 1 - batch) // batch for index in range(batch)]
    return [chance.choices(range(20, 256), k=length) for length in chance.sample(lengths, batch)]


def measure_bandwidth():
    """Bytes a second, read and written by a copy."""
    source, target = torch.randn(2, 2**29, device="cuda")
    target.copy_(source)
    start = now()
    for _ in range(20):
        target.copy_(source)
    return 40 * source.nbytes / (now() - start)


def step_bytes(batch):
    """The weights that a step reads, and the cache."""
    width, kv_width = TEXT["hidden_size"], TEXT["num_key_value_heads"] * 128
    layer = width * (2 * width + 2 * kv_width + 3 * TEXT["intermediate_size"]) + 2 * kv_width * batch * _CONTEXT
    return 2 * (TEXT["num_hidden_layers"] * layer + TEXT["vocab_size"] * width)


def run_ours(folder, batches):
    """(decoding seconds, and one (ids, logits) of a step, by batch; the charts' seconds)."""
    model, seconds, seen, sample = load_tvc(folder, None), {}, {}, local.sample

    def spy(logits, generations, banned):
        seen[batch] = generations[-1].ids.tolist(), logits[-1].float().cpu()
        return sample(logits, generations, banned)

    for batch in batches:
        seconds[batch] = time_tvc(model.engine, prompts(batch, _SPREAD), _STEPS)[1]
        print(f"tvc, batch {batch}: {1000 * seconds[batch] / _STEPS:.3f} ms a step", file=sys.stderr)
        with patch.object(local, "sample", spy):
            time_tvc(model.engine, prompts(batch, _SPREAD), 4)
    model.ask_many([(draw_chart(-1)[0], f"{seed}?") for seed in range(_CHARTS)], max_new_tokens=2)  # warms up
    problems, start = [(draw_chart(seed)[0], DESCRIBE) for seed in range(_CHARTS)], now()
    with patch("tvc.inference.output.is_looping", lambda *_: False):  # random weights loop, and the peer would run on
        traces = model.ask_many(problems, policy="none", max_new_tokens=_REPLY_TOKENS)
    assert all(trace.completion_tokens == _REPLY_TOKENS for trace in traces)
    return seconds, seen, now() - start


def time_stock_charts(stock, folder):
    processor = AutoProcessor.from_pretrained(folder)
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DESCRIBE}]}]
    text = processor.apply_chat_template(asked, add_generation_prompt=True)
    for count, tokens in ((1, 2), (_CHARTS, _REPLY_TOKENS)):  # the first warms up
        images, start = [draw_chart(seed)[0] for seed in range(count)], now()
        inputs = processor(text=[text] * count, images=images, return_tensors="pt", device="cuda").to("cuda")
        stock.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, top_k=None)
    return now() - start


def _in_parts(forward, hidden):
    """Without this, prefilling the largest batch runs out of memory. Decoding is untouched."""
    return forward(hidden) if hidden.shape[1] == 1 else torch.cat([forward(part) for part in hidden.split(16)])


def print_precision(stock, seen):
    """It leaves `stock` in float32."""
    logits = {}
    for dtype in (torch.bfloat16, torch.float32):
        stock = stock if dtype == stock.dtype else stock.to(dtype)
        for batch, (ids, _) in seen.items():
            logits[batch, dtype] = stock(torch.tensor([ids], device="cuda"), logits_to_keep=1).logits[0, 0].cpu()
    rows = []
    for batch, (_, ours) in seen.items():
        exact = logits[batch, torch.float32]
        rows.append(
            (batch, *(f"{(each - exact).norm() / exact.norm():.2%}" for each in (ours, logits[batch, torch.bfloat16])))
        )
    print_table(["batch", "tvc's logits, off float32 by", "transformers' in bfloat16"], rows)


def _free():
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def rows(folder, batches, compiled):
    bandwidth = measure_bandwidth()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s.", file=sys.stderr)
    ours, seen, charts_s = run_ours(folder, batches)

    def row(batch, peer, timing):
        floor = _STEPS * step_bytes(batch) / bandwidth
        return Row(f"decode, batch {batch}", ours[batch], peer, timing[1], floor, tokens=batch * _STEPS)

    _free()
    stock = load_transformers(folder)
    for layer in stock.get_decoder().layers:
        layer.mlp.forward = partial(_in_parts, layer.mlp.forward)
    for batch in batches:
        yield row(batch, "transformers", time_transformers(stock, prompts(batch, 0), _STEPS, compiled=False))
        _free()
    yield Row(
        f"{_CHARTS} charts, {_REPLY_TOKENS} tokens each", charts_s, "transformers", time_stock_charts(stock, folder)
    )
    _free()
    print_precision(load_transformers(folder), seen)
    for batch in compiled:
        _free()
        yield row(batch, "transformers, compiled", time_transformers(stock, prompts(batch, 0), _STEPS, compiled=True))
        torch.compiler.reset()
    del stock
    for batch in batches if find_spec("vllm") else ():
        _free()
        yield row(batch, "vLLM", time_vllm(folder, prompts(batch, _SPREAD), _STEPS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument(
        "--compiled", type=int, nargs="*", help="the batches at which the peer is also compiled; all by default"
    )
    parser.add_argument("--folder", help="where `random_7b.py` has saved the model; by default it is made anew")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compiled = given.batches if given.compiled is None else given.compiled
        print_rows(rows(given.folder or save_random_7b(scratch), given.batches, compiled))

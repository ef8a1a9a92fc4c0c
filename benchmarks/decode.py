"""Decoding speed and peak memory beside `transformers`, each in a process of its own.

python benchmarks/decode.py                   # SmolVLM-256M's real weights
python benchmarks/decode.py --random-7b       # Qwen2-VL-7B's shape with random weights, for a GPU
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from shared import SMOLVLM, main, print_table, run_contestant

QWEN2_VL_7B = {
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


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_tvc(model, prompts, steps):
    import tvc
    from tvc.engine.protocol import Request

    loaded = tvc.load(model, max_batch=len(prompts))
    loaded.family.stop_ids = frozenset()  # like the peer, decode a fixed number of tokens
    engine = loaded.engine
    with engine.generate(Request(((5,) * 40,), 3)) as warm_up:
        while not warm_up.ended:
            engine.step()
    with ExitStack() as stack:
        start = now()
        room = engine.context_length - len(prompts[0])
        outputs = [stack.enter_context(engine.generate(Request((tuple(ids),), room))) for ids in prompts]
        while not all(output.ids for output in outputs):
            engine.step()
        prefill_s = now() - start
        engine.step()  # on a GPU, captures this batch size
        start = now()
        for _ in range(steps):
            engine.step()
        return prefill_s, now() - start, [output.ids[:steps] for output in outputs]


def time_transformers(model, prompts, steps, dtype):
    import torch
    from transformers import AutoModelForImageTextToText

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew at each length, which would flatter us
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, dtype))
    stock.to("cuda" if torch.cuda.is_available() else "cpu")
    ids, ticks = torch.tensor(prompts, device=stock.device), []

    def tick(_, scores):
        ticks.append(now())
        return scores

    settings = {"do_sample": False, "eos_token_id": None, "top_k": None}
    stock.generate(input_ids=ids[:1, :40], max_new_tokens=3, **settings)
    start = now()
    output = stock.generate(input_ids=ids, max_new_tokens=steps + 2, logits_processor=[tick], **settings)
    return ticks[0] - start, ticks[-1] - ticks[1], output[:, ids.shape[1] : ids.shape[1] + steps].tolist()


def contestant(name, model, batch, context, steps):
    import torch

    prompts = torch.randint(20, 256, (batch, context), generator=torch.Generator().manual_seed(0)).tolist()
    try:
        prefill_s, decode_s, tokens = (
            time_tvc(model, prompts, steps) if name == "tvc" else time_transformers(model, prompts, steps, name)
        )
    except torch.OutOfMemoryError:
        return {"prefill": 0.0, "decode": 0.0, "tokens": []}
    return {"prefill": batch * context / prefill_s, "decode": batch * steps / decode_s, "tokens": tokens}


def floor_tokens_per_s(model, batch, context):
    """On a GPU: (weights + cache) / measured bandwidth."""
    import torch
    from transformers import AutoConfig

    text = AutoConfig.from_pretrained(model).get_text_config()
    kv_width = text.num_key_value_heads * text.hidden_size // text.num_attention_heads
    layer = text.hidden_size * (2 * text.hidden_size + 2 * kv_width + 3 * text.intermediate_size)
    numbers = text.num_hidden_layers * (layer + 2 * kv_width * batch * context) + text.vocab_size * text.hidden_size
    probe = torch.zeros(2**29, device="cuda")
    probe.sum()
    start = now()
    for _ in range(20):
        probe.sum()
    return batch * 20 * probe.nbytes / (now() - start) / (2 * numbers)


def save_random_7b(folder):
    import torch

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_qwen2_vl

    with torch.device("cuda"):
        save_qwen2_vl(Path(folder), torch.bfloat16, **QWEN2_VL_7B)
    torch.cuda.empty_cache()
    return folder


def compare(
    *,
    model: str = SMOLVLM,
    random_7b: bool = False,
    batches: tuple[int, ...] = (),
    context: int | None = None,
    steps: int = 64,
    peers: tuple[str, ...] = (),
):
    """Time `steps` decode steps after prompts of `context` random tokens. `peers` are dtypes of transformers."""
    import torch

    on_gpu = torch.cuda.is_available()
    context = context or (2048 if on_gpu else 300)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_7b(scratch) if random_7b else model
        for batch in batches or ((1, 32, 128) if on_gpu else (1, 8, 32)):
            job = {"model": model, "batch": batch, "context": context, "steps": steps}
            ours = run_contestant(__file__, name="tvc", **job)
            for name in ("tvc", *(peers or (("bfloat16",) if on_gpu else ("float32", "bfloat16")))):
                result = ours if name == "tvc" else run_contestant(__file__, name=name, **job)
                label = name if name == "tvc" else f"transformers {name}"
                ratio = ours["decode"] / result["decode"] if result["decode"] else "out of memory"
                equal = sum(mine == theirs for mine, theirs in zip(ours["tokens"], result["tokens"], strict=False))
                rows.append((batch, label, result["prefill"], result["decode"], ratio, result["peak_mib"], equal))
            if on_gpu:
                floor = floor_tokens_per_s(model, batch, context + steps // 2)
                rows.append((batch, "bandwidth floor", "", floor, ours["decode"] / floor, "", ""))
    print_table(["batch", "", "prefill tok/s", "decode tok/s", "tvc / this", "host MiB", "equal to tvc"], rows)


if __name__ == "__main__":
    main(compare, contestant)

"""Raw decoding, without speculation, beside each peer that is installed.

python benchmarks/decode.py                   # SmolVLM-256M's real weights
python benchmarks/decode.py --random-7b       # Qwen2-VL-7B's shape with random weights, for a GPU
"""

import random
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import machine
from shared import SMOLVLM, Row, print_rows, run_contestant, serve_contestants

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

    loaded = tvc.load(model, max_batch=len(prompts), speculate="off")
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


def time_transformers(model, prompts, steps, compiled):
    import torch
    from transformers import AutoModelForImageTextToText, CompileConfig

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew at each length, which would flatter us
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)  # as tvc computes
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
    ids, ticks = torch.tensor(prompts, device=stock.device), []

    def tick(_, scores):
        ticks.append(now())
        return scores

    settings = {"do_sample": False, "eos_token_id": None, "top_k": None}
    if compiled:
        settings |= {"cache_implementation": "static", "compile_config": CompileConfig()}
        settings["compile_config"]._compile_all_devices = True
        stock.generate(input_ids=ids, max_new_tokens=steps + 2, **settings)
    else:
        stock.generate(input_ids=ids[:1, :40], max_new_tokens=3, **settings)
    start = now()
    output = stock.generate(input_ids=ids, max_new_tokens=steps + 2, logits_processor=[tick], **settings)
    return ticks[0] - start, ticks[-1] - ticks[1], output[:, ids.shape[1] : ids.shape[1] + steps].tolist()


def time_vllm(model, prompts, steps):
    """It has no hook between steps, so decoding is a long run less a short one. This peer has never been run."""
    from vllm import LLM, SamplingParams

    engine = LLM(model, enable_prefix_caching=False, max_model_len=len(prompts[0]) + steps + 2)
    times = []
    for tokens in (2, 1, steps + 1):  # the first warms up
        start, settings = now(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        replies = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        times.append(now() - start)
    return times[1], times[2] - times[1], [list(reply.outputs[0].token_ids[:steps]) for reply in replies]


def contestant(engine, model, batch, context, steps, **settings):
    """(prefill seconds, decoding seconds, tokens). On a GPU that runs out of memory there are none."""
    chance = random.Random(0)
    prompts = [chance.choices(range(20, 256), k=context) for _ in range(batch)]
    if engine == "llama":
        from llama import time_llama

        return time_llama(model, prompts, steps, **settings)
    import torch

    try:
        return globals()[f"time_{engine}"](model, prompts, steps, **settings)
    except torch.OutOfMemoryError:
        return None, None, []


def gpu_step_floor(model, batch, context):
    """Seconds: (weights + cache) / measured bandwidth."""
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
    return 2 * numbers * (now() - start) / (20 * probe.nbytes)


def save_random_7b(folder):
    import torch

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_qwen2_vl

    with torch.device("cuda"):
        save_qwen2_vl(Path(folder), torch.bfloat16, **QWEN2_VL_7B)
    torch.cuda.empty_cache()
    return folder


def rows(model=SMOLVLM, cases=(), compiled=False):
    import torch

    on_gpu = torch.cuda.is_available()
    cases = cases or (((1, 2048), (32, 2048), (128, 2048)) if on_gpu else ((1, 300), (8, 300), (32, 300), (1, 4000)))
    peers = {"transformers": {"engine": "transformers", "compiled": False}}
    if compiled or on_gpu:
        peers["transformers, compiled"] = {"engine": "transformers", "compiled": True}
    if find_spec("vllm"):
        peers["vLLM"] = {"engine": "vllm"}
    with tempfile.TemporaryDirectory() as scratch:
        if find_spec("llama_cpp") and not on_gpu:
            from llama import write_gguf

            write_gguf(model, path := f"{scratch}/model.gguf")
            peers["llama.cpp f16"] = {"engine": "llama", "model": path, "flash_attention": False}
            peers["llama.cpp f16, flash"] = peers["llama.cpp f16"] | {"flash_attention": True}
        for batch, context in cases:
            steps = 256 if batch == 1 and context < 1000 else 48  # less than a second or two would be noise
            job = {"model": model, "batch": batch, "context": context, "steps": steps}
            floor = gpu_step_floor(model, batch, context) if on_gpu else machine.step_floor(batch, context)
            ours = run_contestant(__file__, "contestant", engine="tvc", **job)
            for name, settings in peers.items():
                theirs = run_contestant(__file__, "contestant", **job | settings)
                prefill_s, decode_s, tokens = zip(ours["result"], theirs["result"], strict=True)
                equal = f"{sum(a == b for a, b in zip(*tokens, strict=False))} of {batch}"
                memory, case = f"{ours['peak_mib']} / {theirs['peak_mib']}", f"batch {batch}, {context} tokens"
                yield Row(
                    f"decode, {case}", decode_s[0], name, decode_s[1], steps * floor, equal, memory, batch * steps
                )
                if batch == 1:
                    yield Row(f"prefill, {case}", prefill_s[0], name, prefill_s[1], tokens=context)


def compare(
    *, model: str = SMOLVLM, random_7b: bool = False, cases: tuple[tuple[int, int], ...] = (), compiled: bool = False
):
    """Each of `cases` is a batch size and a length of context. On a GPU the compiled peer always runs."""
    with tempfile.TemporaryDirectory() as scratch:
        print_rows(rows(save_random_7b(scratch) if random_7b else model, cases, compiled=compiled))


if __name__ == "__main__":
    serve_contestants(globals())
    import cyclopts

    cyclopts.run(compare)

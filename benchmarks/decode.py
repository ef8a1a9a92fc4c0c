"""Raw decoding of SmolVLM-256M on a CPU, without speculation, beside each peer that is installed."""

import os
import random
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec

import machine
from shared import SMOLVLM, Row, print_rows, run_contestant, serve_contestants, usual_dtype

_UNTIMED_STEPS = 4


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def load_tvc(model, max_batch):
    import tvc

    loaded = tvc.load(model, max_batch=max_batch, speculate="off")
    loaded.family.stop_ids = frozenset()  # like the peer, decode a fixed number of tokens
    loaded.warm_up()
    return loaded


def time_tvc(engine, prompts, steps):
    from tvc.engine.protocol import Request

    with ExitStack() as stack:
        start, room = now(), engine.context_length - max(map(len, prompts))
        outputs = [stack.enter_context(engine.generate(Request((tuple(ids),), room))) for ids in prompts]
        while not all(output.ids for output in outputs):
            engine.step()
        prefill_s = now() - start
        engine.step()  # on a GPU, captures this batch size
        start = now()
        for _ in range(steps):
            engine.step()
        return prefill_s, now() - start, [output.ids[:steps] for output in outputs]


def load_transformers(model):
    import torch
    from transformers import AutoModelForImageTextToText

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", usual_dtype())  # as tvc computes
    return AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)


def time_transformers(stock, prompts, steps, compiled):
    """Its first steps are not timed, since they may compile."""
    import torch
    from transformers import CompileConfig

    torch.backends.cuda.enable_cudnn_sdp(compiled)  # it plans anew at each length, so it suits only a static cache
    ids, ticks = torch.tensor(prompts, device=stock.device), []

    def tick(_, scores):
        ticks.append(now() if len(ticks) in (0, _UNTIMED_STEPS, _UNTIMED_STEPS + steps) else None)
        return scores

    settings = {"do_sample": False, "eos_token_id": None, "top_k": None}
    stock.generate(input_ids=ids[:1, :40], max_new_tokens=3, **settings)
    if compiled:
        settings |= {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}
        settings["compile_config"]._compile_all_devices = True
    start = now()
    output = stock.generate(
        input_ids=ids, max_new_tokens=_UNTIMED_STEPS + steps + 1, logits_processor=[tick], **settings
    )
    return ticks[0] - start, ticks[-1] - ticks[_UNTIMED_STEPS], output[:, ids.shape[1] : ids.shape[1] + steps].tolist()


def time_vllm(model, prompts, steps):
    """It has no hook between steps, so decoding is a long run less a short one. This peer has never been run."""
    from vllm import LLM, SamplingParams

    engine = LLM(model, enable_prefix_caching=False, max_model_len=max(map(len, prompts)) + steps + 2)
    times = []
    for tokens in (2, 1, steps + 1):  # the first warms up
        start, settings = now(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        replies = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        times.append(now() - start)
    return times[1], times[2] - times[1], [list(reply.outputs[0].token_ids[:steps]) for reply in replies]


def contestant(engine, model, batch, context, steps, **settings):
    """(prefill seconds, decoding seconds, tokens)."""
    chance = random.Random(0)
    prompts = [chance.choices(range(20, 256), k=context) for _ in range(batch)]
    if engine == "tvc":
        return time_tvc(load_tvc(model, batch).engine, prompts, steps)
    if engine == "transformers":
        return time_transformers(load_transformers(model), prompts, steps, **settings)
    from llama import time_llama

    return (time_llama if engine == "llama" else time_vllm)(model, prompts, steps, **settings)


def rows(cases=(), compiled=False):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peers = {"transformers": {"engine": "transformers", "compiled": False}}
    if compiled:
        peers["transformers, compiled"] = {"engine": "transformers", "compiled": True}
    if find_spec("vllm"):
        peers["vLLM"] = {"engine": "vllm"}
    with tempfile.TemporaryDirectory() as scratch:
        if find_spec("llama_cpp"):
            from llama import write_gguf

            write_gguf(SMOLVLM, path := f"{scratch}/model.gguf")
            peers["llama.cpp f16"] = {"engine": "llama", "model": path, "flash_attention": False}
            peers["llama.cpp f16, flash"] = peers["llama.cpp f16"] | {"flash_attention": True}
        for batch, context in cases or ((1, 300), (8, 300), (32, 300), (1, 4000)):
            steps = 256 if batch == 1 and context < 1000 else 48  # less than a second or two would be noise
            job = {"model": SMOLVLM, "batch": batch, "context": context, "steps": steps}
            floor = steps * machine.step_floor(batch, context)
            ours = run_contestant(__file__, "contestant", engine="tvc", **job)
            for name, settings in peers.items():
                theirs = run_contestant(__file__, "contestant", **job | settings)
                prefill_s, decode_s, tokens = zip(ours["result"], theirs["result"], strict=True)
                equal = f"{sum(a == b for a, b in zip(*tokens, strict=True))} of {batch}"
                memory, case = f"{ours['peak_mib']} / {theirs['peak_mib']}", f"batch {batch}, {context} tokens"
                yield Row(f"decode, {case}", decode_s[0], name, decode_s[1], floor, equal, memory, batch * steps)
                if batch == 1:
                    yield Row(f"prefill, {case}", prefill_s[0], name, prefill_s[1], tokens=context)


def compare(*, cases: tuple[tuple[int, int], ...] = (), compiled: bool = False):
    """Each of `cases` is a batch size and a length of context. Compiling the peer takes minutes a case."""
    print_rows(rows(cases, compiled))


if __name__ == "__main__":
    serve_contestants(globals())
    import cyclopts

    cyclopts.run(compare)

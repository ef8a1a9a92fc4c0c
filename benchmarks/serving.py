"""`tvc serve` beside `vllm serve`."""

import asyncio
import base64
import io
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice, product
from pathlib import Path

import openai
import psutil
from shared import DESCRIBE, PEER_PYTHON, Row, draw_chart, one_tile_model, usual_dtype

TVC = Path(sys.executable).with_name("tvc")
RACES = ((1, 64), (1, 256), (16, 128), (16, 8))  # clients, and the most tokens for each
_ROUNDS = 3


@contextmanager
def running(*command):
    """(base URL, process) of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def asking(image, question=DESCRIBE):
    image.save(buffer := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}],
        }
    ]


async def streamed(client, **request):
    """(text, seconds to its first piece, tokens)."""
    start, first, text, tokens = time.perf_counter(), None, "", 0
    async for chunk in await client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **request
    ):
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        if chunk.choices and chunk.choices[0].delta.content:
            text, first = text + chunk.choices[0].delta.content, first or time.perf_counter() - start
    return text, first, tokens


async def _burst(url, model, seeds, limits, **fields):
    """(each client's reply, seconds). Each has a chart of its own."""
    requests = [(asking(draw_chart(seed)[0]), limit) for seed, limit in zip(seeds, limits, strict=True)]
    settings = {"model": model, "temperature": 0, "extra_body": fields}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600) as client:
        start = time.perf_counter()
        replies = await asyncio.gather(
            *(streamed(client, messages=each, max_tokens=most, **settings) for each, most in requests)
        )
        return replies, time.perf_counter() - start


@contextmanager
def _contestant(model, *command):
    """`_burst` on a warm server. In between it is suspended, so that it takes no time from the others."""
    with running(*command) as (url, process):
        family = [process, *process.children(recursive=True)]

        def tell(action):
            for each in family:
                action(each)

        def burst(seeds, limits, **fields):
            tell(psutil.Process.resume)
            result = asyncio.run(_burst(url, model, seeds, limits, **fields))
            tell(psutil.Process.suspend)
            return result

        try:
            for warming in ([-1], [-2, -3]):
                burst(warming, [16] * len(warming))
            yield burst
        finally:
            tell(psutil.Process.resume)


def rows(first_seed=100):
    """The servers take turns, since a shared machine's speed drifts. Each race gives the round of its median lead."""
    dtype, new_seeds = usual_dtype(), count(first_seed)
    vllm = [*PEER_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve"]
    flags = f"--dtype {dtype} --max-model-len 1024 --max-num-seqs 32 --skip-mm-profiling --disable-log-stats".split()

    def race(precision, clients, tokens):
        seeds = list(islice(new_seeds, clients))
        own, own_s = ours[precision](seeds, [tokens] * clients)
        lengths = [written for *_, written in own]  # vLLM must write as many for each
        job = f"serve in {precision}, {clients} at once, {sum(lengths):,} tokens"
        if not theirs:
            return Row(job, own_s)
        other, other_s = theirs(seeds, lengths, ignore_eos=True)
        same = sum(a[0].strip() == b[0].strip() for a, b in zip(own, other, strict=True))
        return Row(job, own_s, f"vLLM, {dtype}", other_s, None, f"{same} of {clients}")

    with one_tile_model() as model, ExitStack() as servers:
        serve = [TVC, "serve", "--model", model, "--policy", "none", "--no-page", "--dtype"]
        ours = {each: servers.enter_context(_contestant(model, *serve, each)) for each in (dtype, "int8")}
        theirs = PEER_PYTHON and servers.enter_context(_contestant(model, *vllm, model, *flags))
        for precision, (clients, tokens) in product(ours, RACES):
            rounds = [race(precision, clients, tokens) for _ in range(_ROUNDS)]
            yield sorted(rounds, key=lambda row: (row.theirs or 1) / row.ours)[_ROUNDS // 2]

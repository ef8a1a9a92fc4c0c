"""`tvc serve` under load: beside `vllm serve`, and for minutes among clients that misbehave."""

import asyncio
import base64
import io
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import cyclopts
import openai
import psutil
from shared import DESCRIBE, PEER_PYTHON, Row, draw_chart, one_tile_model, usual_dtype

TVC = Path(sys.executable).with_name("tvc")
RACES = ((1, 64), (1, 256), (16, 128), (16, 8))  # clients, and the most tokens for each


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


def rows(first_seed=100):
    """Each client has a chart of its own. tvc goes first, and vLLM must then write as many tokens for each."""

    async def race(url, model, lengths=None):
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600)
        settings = {"model": model, "temperature": 0, "extra_body": {"ignore_eos": True} if lengths else {}}
        charts = (asking(draw_chart(seed)[0]) for seed in count(first_seed))

        async def burst(limits):
            requests, start = list(zip(limits, charts, strict=False)), time.perf_counter()
            asked = (streamed(client, messages=each, max_tokens=limit, **settings) for limit, each in requests)
            return await asyncio.gather(*asked), time.perf_counter() - start

        for warming in ([16], [16] * 2):
            await burst(warming)
        return [await burst(limits) for limits in lengths or ([tokens] * clients for clients, tokens in RACES)]

    dtype = usual_dtype()
    vllm = [*PEER_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve"]
    flags = f"--dtype {dtype} --max-model-len 1024 --max-num-seqs 32 --skip-mm-profiling --disable-log-stats".split()
    with one_tile_model() as model:
        with running(TVC, "serve", "--model", model, "--policy", "none", "--no-page") as (url, _):
            ours = asyncio.run(race(url, model))
        lengths, theirs = [[tokens for *_, tokens in replies] for replies, _ in ours], [(None, None)] * len(ours)
        if PEER_PYTHON:
            with running(*vllm, model, *flags) as (url, _):
                theirs = asyncio.run(race(url, model, lengths))
    for (own, own_s), (other, other_s), tokens in zip(ours, theirs, lengths, strict=True):
        same = other and sum(a[0].strip() == b[0].strip() for a, b in zip(own, other, strict=True))
        job = f"serve, {len(own)} at once, {sum(tokens):,} tokens"
        yield Row(job, own_s, *([f"vLLM, {dtype}", other_s, None, f"{same} of {len(own)}"] if other else []))


def soak(clients: int = 64, minutes: float = 5, charts: int = 8):
    """A fifth of the clients leave early or send bad input. Every other reply must equal `Model.ask`'s."""
    import tvc

    outcomes, memory = Counter(), []

    async def behave(client, chance):
        case = chance.choice(list(expected))
        settings = {"model": model, "messages": asking(draw_chart(case[0])[0], case[1]), "max_tokens": 96}
        settings["extra_body"] = {"policy": case[2]}
        if chance.random() < 0.5:
            text, *_ = await streamed(client, **settings)
        else:
            text = (await client.chat.completions.create(**settings)).choices[0].message.content
        outcomes["right" if text.split() == expected[case] else "WRONG"] += 1

    async def misbehave(client, chance):
        messages, fields = asking(draw_chart(chance.randrange(charts))[0], f"{DESCRIBE} {chance.random()}"), {}
        image = messages[0]["content"][0]["image_url"]
        match chance.randrange(6):
            case 0:
                image["url"] = image["url"][:2002]
            case 1:
                messages[0]["content"][1]["text"] *= 2000
            case 2:
                fields = chance.choice([{"policy": "papre"}, {"logit_bias": {"1": 5}}, {"temperature": -1}])
        asked = client.chat.completions.create(
            model=model, messages=messages, stream=chance.random() < 0.5, extra_body=fields
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(chance.uniform(0.01, 20)):
                if isinstance(reply := await asked, openai.AsyncStream):
                    async with reply:
                        async for _ in reply:
                            pass
        outcomes["left early"] += 1

    async def visit(url, index, until):
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=600)
        chance = random.Random(index)
        while time.monotonic() < until:
            try:
                await (behave if index % 5 else misbehave)(client, chance)
            except openai.APIError as error:
                outcomes[f"{getattr(error, 'status_code', 'ERROR')} to a {'good' if index % 5 else 'bad'} client"] += 1

    async def load(url, process):
        visits = asyncio.gather(*(visit(url, index, time.monotonic() + 60 * minutes) for index in range(clients)))
        while not (await asyncio.wait([visits], timeout=30))[0]:
            memory.append(process.memory_info().rss >> 20)
        visits.result()

    with one_tile_model() as model:
        local, expected = tvc.load(model), {}
        problems = [(seed, question) for seed in range(charts) for question in (DESCRIBE, "What does the chart show?")]
        for policy in ("none", "paper", "when=every:24"):
            traces = local.ask_many(
                [(draw_chart(seed)[0], text) for seed, text in problems], policy=policy, max_new_tokens=96
            )
            expected |= {
                (*problem, policy): trace.reply.split() for problem, trace in zip(problems, traces, strict=True)
            }
        del local
        with running(TVC, "serve", "--model", model, "--no-page") as (url, process):
            asyncio.run(load(url, process))
            time.sleep(2)
            metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
    print(dict(outcomes), f"\nMiB, every 30 s: {memory}")
    print(
        *re.findall(r"^tvc_(?:requests_total|cache_pages_in_use|sequences|looks_total).*", metrics, re.MULTILINE),
        sep="\n",
    )


if __name__ == "__main__":
    cyclopts.run(soak)

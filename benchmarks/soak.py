"""`tvc serve` for minutes, among clients that misbehave."""

import asyncio
import random
import re
import time
import urllib.request
from collections import Counter
from contextlib import suppress

import cyclopts
import openai
from serving import TVC, asking, running, streamed
from shared import DESCRIBE, draw_chart, one_tile_model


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

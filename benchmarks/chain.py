"""One long chain: what speculation gains or costs in it, and what a look costs."""

import statistics
import time
from contextlib import ExitStack

from shared import DESCRIBE, SMOLVLM, Row, draw_chart


def _load(speculate):
    import tvc

    model = tvc.load(SMOLVLM, device="cpu", speculate=speculate)
    model.family.stop_ids = frozenset()
    model.ask(draw_chart(0)[0], "?", max_image_tokens=64, max_new_tokens=2)  # so that no round encodes the image
    return model


def _race(engines, requests):
    """Each engine's seconds and tokens. The one that is behind takes the next step, so noise hits both alike."""
    seconds = [0.0] * len(engines)
    with ExitStack() as held:
        replies = [[held.enter_context(engine.generate(each)) for each in requests] for engine in engines]
        while busy := [index for index, own in enumerate(replies) if not all(reply.ended for reply in own)]:
            behind = min(busy, key=lambda index: sum(len(reply.ids) for reply in replies[index]))
            start = time.perf_counter()
            engines[behind].step()
            seconds[behind] += time.perf_counter() - start
    return seconds, [[reply.ids for reply in own] for own in replies]


def speculation():
    """Each round starts with nothing learnt. A temperature of 3 leaves nothing to guess."""
    from tvc import Problem, Trace
    from tvc.core.images import load_picture
    from tvc.engine.protocol import Request, Sampling

    models, picture = [_load("on"), _load("off")], load_picture(draw_chart(0)[0])
    options = models[0].settle({"max_image_tokens": 64})
    for batch, temperature, tokens in ((1, 0, 320), (1, 3, 128), (8, 1, 128)):
        times, equal = [], 0
        for opening in ("Describe", "Explain", "Interpret"):
            models[0].engine._speculator._proposer.__init__()
            context = (
                models[0].renderer(Problem(f"{opening} the image in detail.", [picture]), options).context(Trace())
            )
            requests = [Request(context, tokens, Sampling(temperature=temperature, seed=seed)) for seed in range(batch)]
            seconds, (with_drafts, without) = _race([model.engine for model in models], requests)
            times.append(seconds)
            equal += with_drafts == without
        on, off = map(sum, zip(*times, strict=True))
        job = f"speculation, batch {batch}, temperature {temperature}"
        yield Row(job, on, "tvc without", off, agreement=f"{equal} of {len(times)}")


def look(tokens=2000):
    """The wait between the look and the next token, less a usual token's. Sampling keeps the chain from looping."""
    from tvc import Look

    options = {"max_new_tokens": tokens, "max_image_tokens": 64, "temperature": 1.5}
    policy, ticks, looked = f"when=every:{tokens // 2},place=append,pool=4,max_looks=1", [], 0
    for event in _load("on").stream(draw_chart(0)[0], DESCRIBE, policy=policy, **options):
        if isinstance(event, Look):
            looked = len(ticks)
        elif isinstance(event, str):
            ticks.append(time.perf_counter())
    assert event.completion_tokens == tokens and looked
    usual = statistics.median(ticks[at] - ticks[at - 1] for at in range(looked - 50, looked))
    cost, whole = ticks[looked] - ticks[looked - 1] - usual, ticks[-1] - ticks[0]
    yield Row(f"a {tokens:,}-token chain, of which its look took {cost / whole:.2%}", whole)

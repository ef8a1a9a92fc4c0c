"""One long chain: what speculation gains or costs in it, and what a look costs."""

import random
import statistics
import time

from shared import DESCRIBE, SMOLVLM, Row, draw_chart


def _load(speculate):
    import tvc

    model = tvc.load(SMOLVLM, device="cpu", speculate=speculate)
    model.family.stop_ids = frozenset()
    model.ask(draw_chart(0)[0], "?", max_image_tokens=64, max_new_tokens=2)  # so that no round encodes the image
    return model


def speculation(tokens=128, rounds=4):
    """Both engines take turns. Each round asks something new, and a temperature of 3 leaves nothing to guess."""
    models, image = [_load("on"), _load("off")], draw_chart(0)[0]
    openings = ["Describe", "Explain", "Summarise", "Interpret", "Discuss", "Analyse"]
    for title, batch, options in (
        ("greedy", 1, {}),
        ("noise", 1, {"temperature": 3}),
        ("temperature 1", 8, {"temperature": 1}),
    ):
        times, equal = [], 0
        for opening in random.Random(0).sample(openings, rounds):
            turns = []
            for model in models:
                model.engine._speculator._drafter.__init__()  # nothing is known from an earlier round
                start, settings = time.perf_counter(), {"max_new_tokens": tokens, "max_image_tokens": 64} | options
                traces = model.ask(image, f"{opening} the image in detail.", policy="none", samples=batch, **settings)
                turns.append((time.perf_counter() - start, traces))
            times.append([seconds for seconds, _ in turns])
            equal += turns[0][1] == turns[1][1]
        on, off = map(sum, zip(*times, strict=True))
        yield Row(f"speculation, batch {batch}, {title}", on, "tvc without", off, agreement=f"{equal} of {rounds}")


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

"""The vision tower on one tile, beside `transformers`' own and the floor.

They take turns in one process, and each one's best turn counts: a shared machine is quiet only for moments.
"""

import time
from functools import partial

from machine import best_flops, limits
from shared import SMOLVLM, Row, draw_chart, run_contestant, serve_contestants, usual_dtype

_TURNS = 16


def best_seconds(dtypes):
    import torch
    from transformers import AutoModelForImageTextToText

    import tvc
    from tvc.core.context import View
    from tvc.core.images import load_picture

    stock = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=usual_dtype()).model.requires_grad_(False)
    load = partial(tvc.load, SMOLVLM, device="cpu", feature_cache="off")
    encoders = {dtype: load(dtype=dtype).engine.cells for dtype in dtypes}
    encoders["transformers"] = lambda _: stock.get_image_features(torch.rand(1, 1, 3, 512, 512))
    times, rates = {name: [] for name in encoders}, []
    for turn in range(_TURNS):
        for name, encode in encoders.items():
            view, start = View(load_picture(draw_chart(turn)[0]), 64), time.perf_counter()
            encode(view)
            times[name].append(time.perf_counter() - start)
        rates.append(best_flops())
    return {name: min(each) for name, each in times.items()}, max(rates)


def rows():
    dtypes = (usual_dtype(), "int16", "int8")
    seconds, flops = run_contestant(__file__, "best_seconds", dtypes=dtypes)["result"]
    for dtype in dtypes:
        floor = limits()["tile_flop"] / flops if dtype == usual_dtype() else None
        yield Row(f"one tile in {dtype}", seconds[dtype], "transformers", seconds["transformers"], floor)


if __name__ == "__main__":
    serve_contestants(globals())

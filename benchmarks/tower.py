"""The vision tower on one tile, beside `transformers`' own and the floor."""

import time

from machine import job_floor
from shared import SMOLVLM, Row, draw_chart, run_contestant, serve_contestants, usual_dtype

_TILES = 8


def _seconds(encode):
    encode(_TILES)  # warms up
    start = time.perf_counter()
    for tile in range(_TILES):
        encode(tile)
    return time.perf_counter() - start


def ours():
    import tvc
    from tvc.core.context import View
    from tvc.core.images import load_picture

    engine = tvc.load(SMOLVLM, device="cpu", feature_cache="off").engine
    views = [View(load_picture(draw_chart(seed)[0]), 64) for seed in range(_TILES + 1)]
    return _seconds(lambda tile: engine.cells(views[tile]))


def theirs(dtype):
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype).model.requires_grad_(False)
    return _seconds(lambda _: model.get_image_features(torch.rand(1, 1, 3, 512, 512)))


def rows():
    own, peer = run_contestant(__file__, "ours"), run_contestant(__file__, "theirs", dtype=usual_dtype())
    yield Row(f"the tower, {_TILES} tiles", own["result"], "transformers", peer["result"], job_floor(_TILES, 0, 0))


if __name__ == "__main__":
    serve_contestants(globals())

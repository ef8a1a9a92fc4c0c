"""Inputs as users would save them."""

import io
import json

from oracle import noise_image
from PIL import Image, ImageDraw

HOSTILE = ["<image>", "<|image_pad|>", "<|im_end|>", "<end_of_utterance>", "<|vision_start|>", "</think>", "<<image>"]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_problems(folder, golds, name="problems.jsonl"):
    for index in range(3):
        noise_image(index, (60, 60)).save(folder / f"{index}.png")
    rows = [
        {"id": n, "question": f"Is <b>{n}</b>?", "image": f"{n % 3}.png", "answer": gold, "cluster": n}
        for n, gold in enumerate(golds)
    ]
    (folder / name).write_text(jsonl(rows))
    return folder / name


def saved(image, format="PNG", **settings):
    image.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()


def strokes(mode, background, ink):
    image = Image.new(mode, (40, 30), background)
    ImageDraw.Draw(image).line((0, 0, 39, 29), ink, 3)
    return image

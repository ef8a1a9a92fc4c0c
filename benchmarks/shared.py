"""What the benchmarks have in common: one process a contestant, timing, and made-up charts."""

import json
import os
import random
import subprocess
import sys
import time

from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.table import Table

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def run_process(*command):
    """(standard output, seconds, peak resident MiB) of a fresh process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    return output, time.perf_counter() - start, usage.ru_maxrss // 1024


def run_contestant(script, **settings):
    """The JSON that `script --contestant SETTINGS` prints, with the process's time and memory."""
    output, seconds, mebibytes = run_process(script, "--contestant", json.dumps(settings))
    return json.loads(output.splitlines()[-1]) | {"process_s": seconds, "peak_mib": mebibytes}


def main(compare, contestant):
    if sys.argv[1:2] == ["--contestant"]:
        print(json.dumps(contestant(**json.loads(sys.argv[2]))))
    else:
        import cyclopts

        cyclopts.run(compare)


def print_table(header, rows):
    table = Table(*header)
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=160).print(table)


def draw_chart(seed):
    """(image, question, answer) of a bar chart with made-up numbers."""
    chance = random.Random(seed)
    names = chance.sample(["Oak", "Elm", "Ash", "Fir", "Yew", "Pine", "Lime", "Beech"], chance.randint(3, 6))
    counts = chance.sample(range(10, 95), len(names))
    image = Image.new("RGB", (800, 560), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    draw.text((400, 30), f"Trees planted in {1950 + seed % 70}", "black", font, anchor="mm")
    for index, (name, count) in enumerate(zip(names, counts, strict=True)):
        centre = (index + 0.5) * 800 / len(names)
        draw.rectangle((centre - 40, 500 - 4 * count, centre + 40, 500), "#4c78a8")
        draw.text((centre, 482 - 4 * count), str(count), "black", font, anchor="mm")
        draw.text((centre, 524), name, "black", font, anchor="mm")
    return image, f"How many {names[-1]} trees were planted?", str(counts[-1])


def write_charts(folder, count, size=(800, 560)):
    """A problems file with one question for each of `count` charts."""
    with (folder / "problems.jsonl").open("w") as file:
        for seed in range(count):
            image, question, answer = draw_chart(seed)
            image.resize(size).save(folder / f"{seed}.png", compress_level=1)
            print(json.dumps({"question": question, "image": f"{seed}.png", "answer": answer}), file=file)
    return folder / "problems.jsonl"

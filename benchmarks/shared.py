"""What the benchmarks have in common: one process a contestant, the table, and made-up charts."""

import json
import os
import random
import re
import shlex
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.table import Table
from turns import take_turns

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DESCRIBE = "Describe the image in detail."
DESCRIPTION_TOKENS, ANSWER_TOKENS = 96, 32
BRIDGE = "\nLet me see the image again:"
# The command that starts the Python in which vLLM is installed, with any settings that it needs.
PEER_PYTHON = shlex.split(os.environ.get("PEER_PYTHON", ""))
# Every process starts with no image's features on disk. A child's folder lies in its parent's, and goes with it.
Path(_PARENT := os.environ.get("TVC_CACHE") or tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
_COLD_CACHE = tempfile.TemporaryDirectory(dir=_PARENT)
os.environ["TVC_CACHE"] = _COLD_CACHE.name


class Row(NamedTuple):
    """Times are seconds or, where `tokens` are given, shown as tokens a second."""

    job: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    floor: float | None = None
    agreement: str = ""
    memory: str = ""
    tokens: int | None = None

    def cells(self):
        def shown(seconds):
            return "" if not seconds else f"{self.tokens / seconds:,.1f} tok/s" if self.tokens else f"{seconds:.3g} s"

        lead = f"{self.theirs / self.ours:.2f}×" if self.theirs else ""
        over = f"{self.ours / self.floor:.2f}×" if self.floor else ""
        return self.job, shown(self.ours), self.peer, shown(self.theirs), lead, shown(self.floor), over, *self[5:7]


def print_rows(rows):
    """Each is also told as it comes, since a whole run is long."""
    done = []
    for row in rows:
        done.append(row.cells())
        print(" | ".join(done[-1]), file=sys.stderr)
    print_table(["job", "tvc", "peer", "", "tvc's lead", "floor", "over it", "equal", "peak MiB, tvc / peer"], done)


def usual_dtype():
    """What tvc computes SmolVLM in on this CPU, and so what every peer is given."""
    from tvc.engine.cpu.host import has_narrow_instructions

    return "bfloat16" if has_narrow_instructions() else "float32"


@contextmanager
def one_tile_model():
    """Both sides then take one tile an image, which the peer has no request field for."""
    from tvc.models.checkpoint import find_checkpoint

    with tempfile.TemporaryDirectory() as name:
        for file in Path(find_checkpoint(SMOLVLM).folder).glob("*.*"):
            (Path(name) / file.name).symlink_to(file)
        path = Path(name) / "preprocessor_config.json"
        settings = json.loads(path.read_text()) | {"do_image_splitting": False}
        path.unlink()
        path.write_text(json.dumps(settings))
        yield name


def entry(script, name, python=(sys.executable,), **settings):
    """The command that calls the script's function `name`, and reports its `result` and its memory."""
    return [*python, script, "--contestant", name, json.dumps(settings)]


def tvc_entry(*words):
    return entry(__file__, "command_line", words=list(map(str, words)))


def run_contestant(script, name, **settings):
    return take_turns(entry(script, name, **settings))[0]


def run_tvc(*words):
    return take_turns(tvc_entry(*words))[0]


def work_of(engine):
    return {"images": engine.features.encoded, "tokens": engine.work.tokens, "sampled": engine.work.sampled}


def command_line(words):
    """The `tvc` command, and what its engine had to compute, if `words` name a device."""
    from tvc.cli.main import run, tune_process

    tune_process()
    engines = []
    if "--device" in words:
        from tvc.inference import model

        start_engine = model.start_engine
        model.start_engine = lambda *arguments: engines.append(start_engine(*arguments)) or engines[0]
    if run(words):
        raise SystemExit(1)
    return work_of(engines[0]) if engines else None


def serve_contestants(functions):
    """If this process is a contestant, be that and exit."""
    if sys.argv[1:2] == ["--contestant"]:
        result = functions[sys.argv[2]](**json.loads(sys.argv[3]))
        # `ru_maxrss` would never be below the parent's.
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        print(json.dumps({"result": result, "peak_mib": peak_kib // 1024}), flush=True)
        os._exit(0)  # as the tvc command does, so that nobody is timed freeing objects


def print_table(header, rows):
    table = Table(*header)
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=200).print(table)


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


def write_charts(folder, count, size=(800, 560), first_seed=0):
    """A problems file with one question for each of `count` charts."""
    folder.mkdir(exist_ok=True)
    with (folder / "problems.jsonl").open("w") as file:
        for seed in range(first_seed, first_seed + count):
            image, question, answer = draw_chart(seed)
            image.resize(size).save(folder / f"{seed}.png", compress_level=1)
            print(json.dumps({"question": question, "image": f"{seed}.png", "answer": answer}), file=file)
    return folder / "problems.jsonl"


if __name__ == "__main__":
    serve_contestants(globals())

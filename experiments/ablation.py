"""Runs the ablation, or what is left of it, and prints its tables."""

import csv
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import cyclopts
import design
import tables

from tvc.core.context import LookView
from tvc.core.storage import json_line, replacing
from tvc.data.problems import ProblemSet
from tvc.data.source import DataOptions

_SIDE_BY_SIDE = 2  # a training takes 6 GB


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tvc(folder, command, threads=None):
    """A command that was cut short resumes by itself."""
    print("tvc", shlex.join(command := list(map(str, command))), flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads or os.cpu_count())}
    subprocess.run([sys.executable, "-m", "tvc", *command], cwd=folder, env=environment, check=True)


def prepare(folder, name, sources, examples):
    """One student's examples: the first of each source, so that a smaller share is nested in a larger one."""
    student, traces = design.STUDENTS[name], []
    for number, source in enumerate(sources):
        problems, out = folder / f"data/{student.data}-{number}.jsonl", folder / f"data/{student.data}-{number}"
        rows = list(islice(records(source / "problems.jsonl"), examples))
        if not (summary := out / "summary.json").exists() or not json.loads(summary.read_text())["complete"]:
            hidden = ("boxes", "box_pages") if student.data == "found" else ()
            shown = ({key: value for key, value in row.items() if key not in hidden} for row in rows)
            problems.write_text("".join(json_line(row | {"image": str(source / row["image"])}) for row in shown))
            tvc(folder, design.curating(problems, out))
        kept = {str(row["id"]) for row in rows[: round(student.share * len(rows))]}
        traces += [
            trace | {"id": f"{number}-{trace['id']}", "images": [str(out / image) for image in trace["images"]]}
            for trace in records(out / "traces.jsonl")
            if trace["id"] in kept
        ]
    (folder / f"data/{name}.jsonl").write_text("".join(map(json_line, traces)))


def verdicts_of(run, source, name):
    """One for each row of the study and problem. `holds` says whether a crop held the answer."""
    items = {item.id: item for item in ProblemSet(source, DataOptions())}
    rows = {row.policy: key for key, row in design.ROWS.items() if row.model == name}
    for result in sorted(records(run / "results.jsonl"), key=lambda result: (result["policy"], result["id"])):
        views = [LookView(view["image"], view["box"]) for look in result["looks"] for view in look["views"]]
        crops = [view for view in views if view.is_crop]
        yield {
            "row": rows[result["policy"]],
            "set": source.name,
            "id": result["id"],
            "cluster": result["cluster"],
            "correct": int(bool(result["correct"])),
            "image_tokens": result["usage"]["image_tokens"],
            "looked": int(bool(result["looks"])),
            "cropped": int(bool(crops)),
            "holds": int(any(crop.holds(box) for crop in crops for box in items[result["id"]].boxes)),
        }


def run_model(folder, name, seed, tests):
    if (path := folder / f"verdicts/{name}-{seed}.csv").exists():
        return
    threads, verdicts = max(1, os.cpu_count() // _SIDE_BY_SIDE), []
    if name != "base":
        tvc(folder, design.training(name, seed), threads)
    for number, source in enumerate(tests):
        tvc(folder, design.testing(name, seed, source, run := folder / f"runs/{name}-{seed}-{number}"), threads)
        verdicts += verdicts_of(run, source, name)
    with replacing(path) as file:
        writer = csv.DictWriter(file, verdicts[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(verdicts)


def main(
    *,
    train: tuple[Path, ...] = (),
    test: tuple[Path, ...] = (),
    examples: int = 240,
    models: tuple[str, ...] = tuple(design.STUDENTS),
    seeds: tuple[int, ...] = (0, 1, 2),
    out: Path = Path("runs/ablation"),
):
    """Run the study.

    Args:
        train: Folders with a `problems.jsonl` whose rows have an `id`, an `image` and `boxes`. The default is drawn.
        test: The same, of other pictures.
        examples: Problems to take from each training folder.
        models: Train and test only these.
        seeds: Of training.
        out: The study's folder. Its `verdicts/` is what `experiments/verdicts/` holds for the published run.
    """
    if bool(train) != bool(test) or not set(models) <= set(design.STUDENTS):
        sys.exit(f"Give both --train and --test or neither, and --models from {', '.join(design.STUDENTS)}.")
    if len({each.resolve().name for each in test}) < len(test):
        sys.exit("The tables go by the names of the --test folders; give each a name of its own.")
    folder = out.absolute()
    for part in ("data", "verdicts"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    asked = json.dumps([[str(each.resolve()) for each in side] for side in (train, test)] + [examples])
    if (stored := folder / "study.json").exists() and stored.read_text() != asked:
        sys.exit(f"{out} holds a study of other problems; name a new --out folder.")
    stored.write_text(asked)
    if not train:
        train, test = ((folder / f"data/drawn-{split}",) for split in ("train", "test"))
        for split in ("train", "test"):
            tvc(folder, design.drawing(split, examples))
    train, test = ([each.resolve() for each in side] for side in (train, test))
    for name in models:
        prepare(folder, name, train, examples)
    work = [("base", 0), *((name, seed) for seed in seeds for name in models)]
    with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        list(pool.map(lambda each: run_model(folder, *each, test), work))
    tables.main(verdicts=folder / "verdicts")


if __name__ == "__main__":
    # So that `--models crop plain` works, and not only a repeated flag.
    cyclopts.App(default_command=main, default_parameter=cyclopts.Parameter(consume_multiple=True))()

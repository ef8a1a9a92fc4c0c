"""Runs the ablation, or what is left of it, and writes its verdicts, tables and plots."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cyclopts
import tables
from design import ARMS, PREPARATION, TRAINED, commands

from tvc.core.storage import Journal

_READING = re.compile(r"The cell for (\w+ on \w+ is \d+)")
_SIDE_BY_SIDE = 2  # a training takes 8 GB


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def tvc(ledger, command, threads):
    """A command that was cut short resumes by itself; the ledger only saves starting those that finished."""
    folder = ledger.path.parent
    if any(entry["command"] == command for _, entry in ledger):
        return
    print(f"tvc {command}", flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tvc", *shlex.split(command)], cwd=folder, env=environment, check=True)
    if command.startswith("eval data/test"):
        save_verdicts(folder, Path(command.split()[-1]).name)
    ledger.append({"command": command, "threads": threads, "seconds": time.perf_counter() - start})


def write_csv(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def save_verdicts(folder, model):
    """`readings` has a 1 for each step at which the response named the right cell and read its digit right."""
    problems = records(folder / "data/test/problems.jsonl")
    worked = {trace["id"]: _READING.findall(trace["response"]) for trace in records(folder / "data/test/traces.jsonl")}
    rows = [{"id": each["id"], "image": each["cluster"][:8], "steps": each["steps"]} for each in problems]
    write_csv(folder / "verdicts/problems.csv", rows)

    def verdict(result):
        read = dict(enumerate(_READING.findall(result["response"])))
        return {
            "id": result["id"],
            "correct": int(result["correct"]),
            "tokens": result["usage"]["completion_tokens"],
            "looks": len(result["looks"]),
            "look_tokens": sum(look["image_tokens"] for look in result["looks"]),
            "readings": "".join(str(int(read.get(at) == true)) for at, true in enumerate(worked[result["id"]])),
        }

    results = records(folder / "runs" / model / "results.jsonl")
    for arm, (name, policy, count) in ARMS.items():
        own = [result for result in results if result["policy"] == policy]
        if name == model and len(own) == count:
            write_csv(folder / f"verdicts/{arm}.csv", [verdict(result) for result in own])


def save_curves(folder):
    rows = [
        {"model": run.name.removeprefix("forgetting-"), "policy": each["policy"], "tenth": tenth + 1}
        | {name: round(each[name][tenth], 4) for name in ("dependence", "attention")}
        for run in sorted(folder.glob("runs/forgetting-*"), reverse=True)
        for each in json.loads((run / "summary.json").read_text())["policies"]
        for tenth in range(10)
    ]
    write_csv(folder / "verdicts/forgetting.csv", rows)


def main(*, out: Path = Path("runs/ablation"), models: tuple[str, ...] = ()):
    """Run the study.

    Args:
        out: The study's folder. Its `verdicts/` is what `experiments/verdicts/` holds for the published run.
        models: Run only these (base, plain, again, move, append, defaults), and make no tables.
    """
    out.mkdir(parents=True, exist_ok=True)
    ledger = Journal(out / "finished.jsonl")
    shutil.copy(Path(__file__).with_name("steps.py"), out)  # a policy's class is found in the working folder
    cores = os.cpu_count()
    for command in PREPARATION:
        tvc(ledger, command, cores)

    def run(model):
        for command in commands(model):
            tvc(ledger, command, max(1, cores // _SIDE_BY_SIDE))

    with ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        list(pool.map(run, models or [*TRAINED, "base"]))
    if not models:
        save_curves(out)
        tables.main(verdicts=out / "verdicts", plots=out)


if __name__ == "__main__":
    cyclopts.run(main)

"""What `tvc eval` costs: four policies against one, and memory against the number of problems.

python benchmarks/evaluation.py policies [--data FILE] [--out DIR]   # SmolVLM-256M; drawn charts by default
python benchmarks/evaluation.py memory                                # a tiny model, so that only the job's own grows
"""

import json
import sys
import tempfile
from pathlib import Path

import cyclopts
from shared import SMOLVLM, print_table, run_process, write_charts

POLICIES = ["none", "paper", "paper,place=append", "paper,place=append,show=nothing"]
app = cyclopts.App()


def evaluate(data, out, policies, *options):
    flags = [word for policy in policies for word in ("--policy", policy)]
    output, seconds, mebibytes = run_process("-m", "tvc", "eval", data, "--out", out, *flags, *options, "--json")
    return json.loads(output)["policies"][0]["n"], seconds, mebibytes


@app.command
def policies(*, data: Path | None = None, out: Path | None = None, charts: int = 48):
    options = ["--model", SMOLVLM, "--prompt", "describe", "--max-image-tokens", 64, "--max-new-tokens", 128]
    with tempfile.TemporaryDirectory() as scratch:
        data = data or write_charts(Path(scratch), charts)
        rows = [
            (count, *evaluate(data, Path(out or scratch, str(count)), POLICIES[:count], *options)) for count in (1, 4)
        ]
    print_table(["policies", "problems", "seconds", "peak MiB"], rows)


@app.command
def memory():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_idefics3

    with tempfile.TemporaryDirectory() as scratch:
        model = save_idefics3(Path(scratch, "model"))
        data = write_charts(Path(scratch), 10_000, size=(100, 70))
        options = ["--model", model, "--max-image-tokens", 36, "--max-new-tokens", 16]
        rows = [evaluate(data, Path(scratch, str(n)), POLICIES[:2], *options, "--limit", n) for n in (1000, 10_000)]
    print_table(["problems", "seconds", "peak MiB"], rows)


if __name__ == "__main__":
    app()

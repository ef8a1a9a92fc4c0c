"""The data pipeline at scale.

python benchmarks/data.py distill                    # against an instant teacher in this process
python benchmarks/data.py curate [--texts FILE...]   # 200,000 traces: drawn ones, or variations on your responses
"""

import json
import sys
import tempfile
from collections import deque
from itertools import cycle
from pathlib import Path

import cyclopts
from shared import SMOLVLM, print_table, run_tvc

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
app = cyclopts.App()


@app.command
def distill(*, count: int = 1000, samples: int = 8):
    """The teacher is nearly always wrong, so each problem takes 1 + `samples` calls."""
    from servers import chat_server

    reply = {"reasoning": " ".join(f"Step {step} reads one value." for step in range(60)), "content": "\\boxed{0}"}
    with tempfile.TemporaryDirectory() as scratch, chat_server(lambda _: reply) as server:
        server.requests = deque(maxlen=0)
        run_tvc("synth", "--count", count, "--out", Path(scratch, "drawn"))
        teacher = ["--teacher", server.url, "--teacher-model", "instant", "--samples", samples]
        run = run_tvc("distill", Path(scratch, "drawn"), *teacher, "--out", Path(scratch, "run"), "--json")
    calls, seconds = json.loads(run["output"])["calls"], run["seconds"]
    print_table(
        ["calls", "seconds", "calls a second", "peak MiB"], [(calls, seconds, calls / seconds, run["peak_mib"])]
    )


@app.command
def curate(*, count: int = 200_000, images: int = 2000, texts: tuple[Path, ...] = ()):
    with tempfile.TemporaryDirectory() as scratch:
        drawn = Path(scratch, "drawn")
        run_tvc("synth", "--count", images, "--questions-per-image", 1, "--out", drawn)
        rows = [json.loads(line) for line in (drawn / "traces.jsonl").open()]
        responses = [json.loads(line)["response"] for path in texts for line in path.open()]
        responses = responses or [row["response"] for row in rows]
        with (drawn / "many.jsonl").open("w") as file:
            for number, row, response in zip(range(count), cycle(rows), cycle(responses)):
                print(
                    json.dumps(row | {"id": number, "question": f"Problem {number}", "response": response}), file=file
                )
        options = ["--model", SMOLVLM, "--out", Path(scratch, "out"), "--json"]
        run = run_tvc("curate", drawn / "many.jsonl", *options)
    characters, kept = sum(map(len, responses)) // len(responses), json.loads(run["output"])["kept"]
    row = (count, characters, kept, run["seconds"], run["peak_mib"])
    print_table(["traces", "mean characters", "kept", "seconds", "peak MiB"], [row])


if __name__ == "__main__":
    app()

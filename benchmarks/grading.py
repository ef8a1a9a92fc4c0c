"""The grader's speed, and its agreement with published verdicts, beside bare math-verify.

python benchmarks/grading.py responses.jsonl [--disagreements FILE]

Rows need `id`, `gold`, `response` and `official_correct`.
"""

import json
import time
from collections import Counter
from pathlib import Path

import cyclopts
from math_verify import parse, verify
from shared import print_table

from tvc.data.responses import read_responses
from tvc.data.source import DataOptions
from tvc.grading import symbolic
from tvc.runs.verdicts import with_verdicts


def compare(responses: Path, *, disagreements: Path | None = None, peer: bool = True):
    rows = [json.loads(line) for line in responses.read_text(encoding="utf-8").split("\n") if line]
    symbolic.compare("1", "x")  # start-up
    start = time.perf_counter()
    verdicts = [verdict for _, verdict in with_verdicts(read_responses(responses, DataOptions()), None)]
    contestants = {"tvc": ([verdict.correct for verdict in verdicts], time.perf_counter() - start)}
    if peer:
        start = time.perf_counter()
        bare = [verify(parse(f"${row['gold']}$"), parse(row["response"] or "")) for row in rows]
        contestants["math-verify"] = (bare, time.perf_counter() - start)
    table = []
    for name, (correct, seconds) in contestants.items():
        pairs = Counter((ours, row["official_correct"]) for ours, row in zip(correct, rows, strict=True))
        agreement = 100 * (pairs[True, True] + pairs[False, False]) / len(rows)
        table.append((name, agreement, pairs[True, False], pairs[False, True], len(rows) / seconds))
    print_table(["", "agreement, %", "right only here", "right only officially", "responses a second"], table)
    if disagreements:
        differing = (
            row | {"extracted": verdict.extracted, "graded_by": verdict.status}
            for row, verdict in zip(rows, verdicts, strict=True)
            if verdict.correct != row["official_correct"]
        )
        disagreements.write_text("".join(json.dumps(row) + "\n" for row in differing))


if __name__ == "__main__":
    cyclopts.run(compare)

"""Whole jobs from a cold process, beside the script in `script.py`, which must write the same tokens.

The script is told where tvc's looks fell, which costs it nothing.
"""

import json
import tempfile
from pathlib import Path

from machine import job_floor
from shared import (
    ANSWER_TOKENS,
    DESCRIBE,
    DESCRIPTION_TOKENS,
    SMOLVLM,
    Row,
    run_contestant,
    run_tvc,
    serve_contestants,
    work_of,
    write_charts,
)

_SCRIPT = Path(__file__).with_name("script.py")
_ONE_TILE = ["--model", SMOLVLM, "--device", "cpu", "--max-image-tokens", 64]
_DESCRIBING = [*_ONE_TILE, "--prompt", "describe", "--max-new-tokens", DESCRIPTION_TOKENS + ANSWER_TOKENS]
# policy: (place, whether a look shows the image)
_POLICIES = {
    "none": (None, False),
    "paper": ("move", True),
    "paper,place=append": ("append", True),
    "paper,place=append,show=nothing": ("append", False),
}


def python_api(paths, **options):
    import tvc

    model = tvc.load(SMOLVLM, device="cpu")
    traces = model.ask_many([(path, DESCRIBE) for path in paths], **options)
    return work_of(model.engine) | {"ids": [trace.token_ids for trace in traces], "cuts": list(map(_cut, traces))}


def _cut(trace):
    return trace.looks[0].token_index if trace.looks else None


def _records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: int(record["id"]))


def _equal(ours, theirs):
    """tvc stops a loop where the script runs on, and the two end an answer at different line breaks."""
    return f"{sum(a[: len(b)] == b[: len(a)] for a, b in zip(ours, theirs, strict=True))} of {len(ours)}"


def _row(job, ours, theirs, agreement, tiles=1):
    work = ours["result"]
    floor = job_floor(tiles * work["images"], work["tokens"], work["sampled"])
    memory = f"{ours['peak_mib']} / {theirs['peak_mib']}"
    return Row(job, ours["process_s"], "transformers", theirs["process_s"], floor, agreement, memory)


def ask(charts, first_seed):
    for title, count, tiles, policy, tokens in (
        ("one tile, 16 tokens", 1, 1, "none", 16),
        ("one tile, a long reply with the paper's look", 1, 1, "paper", 512),
        ("13 tiles, a long reply with the paper's look", 1, 13, "paper", 512),
        (f"{charts} charts, 128 tokens each", charts, 1, "none", 128),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            problems = write_charts(Path(scratch), count, first_seed=first_seed)
            paths = [f"{scratch}/{first_seed + index}.png" for index in range(count)]
            options = {"policy": policy, "max_new_tokens": tokens, "max_image_tokens": 64 * tiles}
            ours = run_contestant(__file__, "python_api", paths=paths, **options)
            job = {"problems": str(problems), "all_tiles": tiles > 1, "tokens": tokens, "cuts": ours["result"]["cuts"]}
            theirs = run_contestant(_SCRIPT, "ask", **job)
            yield _row(f"ask (Python), {title}", ours, theirs, _equal(ours["result"]["ids"], theirs["result"]), tiles)
            if count == tiles == 1:
                typed = run_tvc("ask", paths[0], DESCRIBE, *_ONE_TILE, "--policy", policy, "--max-new-tokens", tokens)
                yield _row(f"ask (CLI), {title}", typed, theirs, "")


def evaluate(charts, first_seed):
    from tvc import Trace

    with tempfile.TemporaryDirectory() as scratch:
        problems, out = write_charts(Path(scratch), charts, first_seed=first_seed), Path(scratch, "run")
        ours = run_tvc("eval", problems, "--out", out, *_DESCRIBING, *(f"--policy={name}" for name in _POLICIES))
        resolved = json.loads((out / "settings.json").read_text())["policies"]
        records = _records(out / "traces.jsonl")
        traces = [
            [Trace.from_record(each["trace"]) for each in records if each["task"] == f"{resolved[name]} #0"]
            for name in _POLICIES
        ]
        policies = [(*renderer, list(map(_cut, own))) for renderer, own in zip(_POLICIES.values(), traces, strict=True)]
        theirs = run_contestant(_SCRIPT, "evaluate", problems=str(problems), policies=policies)
    equal = _equal([trace.token_ids for own in traces for trace in own], theirs["result"])
    yield _row(f"eval, {charts} charts, four policies", ours, theirs, equal)


def diagnose(charts, first_seed, cuts=8):
    from tvc import Trace

    with tempfile.TemporaryDirectory() as scratch:
        problems, out = write_charts(Path(scratch), charts, first_seed=first_seed), Path(scratch, "run")
        ours = run_tvc("diagnose", problems, "--out", out, *_DESCRIBING, "--cuts", cuts)
        by_cut = zip(*([each["trace"], *each["cuts"]] for each in _records(out / "traces.jsonl")), strict=True)
        ids = [Trace.from_record(trace).token_ids for traces in by_cut for trace in traces]
        theirs = run_contestant(_SCRIPT, "diagnose", problems=str(problems), cuts=cuts)
    yield _row(f"diagnose, {charts} charts (the peer only removes)", ours, theirs, _equal(ids, theirs["result"]))


def distill(charts, first_seed, samples=8, tokens=96):
    """No reply ends within `tokens`, so each is rejected and sampled again."""
    charts //= 2
    with tempfile.TemporaryDirectory() as scratch:
        problems, out = write_charts(Path(scratch), charts, first_seed=first_seed), Path(scratch, "run")
        rows = [json.loads(line) | {"question": DESCRIBE} for line in problems.read_text().splitlines()]
        problems.write_text("".join(json.dumps(row) + "\n" for row in rows))
        ours = run_tvc("distill", problems, "--out", out, *_ONE_TILE, "--samples", samples, "--max-new-tokens", tokens)
        replies = _records(out / "replies.jsonl")
        theirs = run_contestant(_SCRIPT, "distill", problems=str(problems), samples=samples, tokens=tokens)
    greedy = [each["text"].strip() for each in replies if each["task"] == "0"]
    equal = _equal(greedy, [text.strip() for text in theirs["result"]["greedy"]])
    written = f"{sum(each['completion_tokens'] for each in replies)} / {theirs['result']['tokens']} tokens"
    yield _row(f"distill, {charts} charts, best of {samples}", ours, theirs, f"greedy {equal}; {written}")


if __name__ == "__main__":
    serve_contestants(globals())

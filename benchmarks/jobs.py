"""Jobs of many problems, beside `vllm_jobs.py`. Both sides have loaded the model and warmed up on another chart."""

import json
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from machine import job_floor
from shared import (
    ANSWER_TOKENS,
    BRIDGE,
    DESCRIBE,
    DESCRIPTION_TOKENS,
    PEER_PYTHON,
    SMOLVLM,
    Row,
    draw_chart,
    one_tile_model,
    run_contestant,
    serve_contestants,
    usual_dtype,
    work_of,
    write_charts,
)

_PEER = Path(__file__).with_name("vllm_jobs.py")
_DESCRIBING = {"prompt": "describe", "max_image_tokens": 64, "max_new_tokens": DESCRIPTION_TOKENS + ANSWER_TOKENS}
# Stock vLLM cannot pool, so on both sides a look shows the whole image.
_POLICIES = ("none", "paper,pool=1", "paper,pool=1,place=append", "paper,place=append,show=nothing")


def contestant(job, problems, out, cache, **options):
    os.environ["TVC_CACHE"] = cache
    import tvc
    from tvc.diagnose import diagnose
    from tvc.distill import distill
    from tvc.evaluate import evaluate

    model = tvc.load(SMOLVLM, device="cpu")
    model.ask(draw_chart(-1)[0], DESCRIBE, max_image_tokens=64, max_new_tokens=16)
    before, start = work_of(model.engine), time.perf_counter()
    if job == "distill":
        distill(problems, out, model=model, **options)
    else:
        {"eval": evaluate, "diagnose": diagnose}[job](model, problems, out, **options)
    seconds = time.perf_counter() - start
    return {"seconds": seconds} | {name: count - before[name] for name, count in work_of(model.engine).items()}


@contextmanager
def _ours(job, charts, first_seed, **options):
    """(a function that runs the job into a folder, the folder `run`, the problems). Its runs share their features."""
    with tempfile.TemporaryDirectory() as scratch:
        problems = write_charts(Path(scratch), charts, first_seed=first_seed)
        if job == "distill":  # no description ends in time, so each is rejected and sampled again
            rows = [json.loads(line) | {"question": DESCRIBE} for line in problems.read_text().splitlines()]
            problems.write_text("".join(json.dumps(row) + "\n" for row in rows))

        def run(out):
            settings = {"job": job, "problems": str(problems), "out": f"{scratch}/{out}", **options}
            return run_contestant(__file__, "contestant", cache=f"{scratch}/cache", **settings)["result"]

        yield run, Path(scratch, "run"), str(problems)


def _theirs(name, **settings):
    if not PEER_PYTHON:
        return None
    with one_tile_model() as model:
        return run_contestant(_PEER, name, PEER_PYTHON, model=model, dtype=usual_dtype(), **settings)["result"]


def _row(job, ours, theirs, agreement):
    floor = job_floor(ours["images"], ours["tokens"], ours["sampled"])
    peer = (f"vLLM, {usual_dtype()}", theirs["seconds"], floor, agreement(theirs)) if theirs else ("", None, floor)
    return Row(job, ours["seconds"], *peer)


def _records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: int(record["id"]))


def _branch(problem, trace, kept, sees=True, look=""):
    further, answer = trace.chain_tokens - kept, trace.completion_tokens - trace.chain_tokens
    return {"problem": problem, "kept": kept, "sees": sees, "look": look, "further": further, "answer": answer}


def _branching_row(job, ours, problems, plain, branches):
    """`branches` are (a trace, how the peer repeats it)."""

    def agreement(theirs):
        equal = sum(trace.token_ids == ids for (trace, _), ids in zip(branches, theirs["ids"], strict=True))
        return f"{equal} of {len(branches)}"

    plan = {"chain_tokens": [trace.chain_tokens for trace in plain], "branches": [branch for _, branch in branches]}
    return _row(job, ours, _theirs("branch_and_answer", problems=problems, **plan), agreement)


def evaluate(charts, first_seed):
    from tvc import Trace

    def branch(problem, trace):
        if not trace.looks:
            return _branch(problem, trace, trace.chain_tokens)
        (look,) = trace.looks
        return _branch(problem, trace, look.token_index, look.place != "move", BRIDGE + "<image>" * len(look.views))

    with _ours("eval", charts, first_seed, policies=_POLICIES, **_DESCRIBING) as (run, out, problems):
        first, second = run("run"), run("again")
        traces = [(each, Trace.from_record(each["trace"])) for each in _records(out / "traces.jsonl")]
        plain = [trace for record, trace in traces if record["task"] == "none #0"]
        branches = [(trace, branch(int(record["id"]) - 1, trace)) for record, trace in traces]
        yield _branching_row(f"eval, {charts} charts, four policies", first, problems, plain, branches)
    yield Row("the same eval again, into a new folder", second["seconds"], "the first", first["seconds"])
    with _ours("eval", charts, first_seed, policies=["none"], max_image_tokens=64, max_new_tokens=8) as (run, *_):
        first, second = run("run"), run("again")
    yield Row("an eval of short answers again", second["seconds"], "the first", first["seconds"])


def diagnose(charts, first_seed):
    """The peer does only the removal study, and measures neither attention nor dependence."""
    from tvc import Trace

    with _ours("diagnose", charts, first_seed, **_DESCRIBING) as (run, out, problems):
        ours, plain, branches = run("run"), [], []
        for problem, record in enumerate(_records(out / "traces.jsonl")):
            whole, *cuts = map(Trace.from_record, (record["trace"], *record["cuts"]))
            plain.append(whole)
            branches.append((whole, _branch(problem, whole, whole.chain_tokens)))
            branches += [
                (cut, _branch(problem, cut, k * whole.chain_tokens // len(cuts), sees=False))
                for k, cut in enumerate(cuts)
            ]
        yield _branching_row(f"diagnose, {charts} charts", ours, problems, plain, branches)


def distill(charts, first_seed, tokens=96):
    with _ours("distill", charts // 2, first_seed, max_image_tokens=64, max_new_tokens=tokens) as (run, out, problems):
        ours, theirs = run("run"), _theirs("distill", problems=problems, samples=8, tokens=tokens)
        written = sum(each["completion_tokens"] for each in _records(out / "replies.jsonl"))
    yield _row(
        f"distill, {charts // 2} charts, best of 8", ours, theirs, lambda _: f"{written} / {theirs['tokens']} tokens"
    )


if __name__ == "__main__":
    serve_contestants(globals())

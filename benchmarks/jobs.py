"""Jobs of many problems, beside `vllm_jobs.py`. Both sides have loaded the model and warmed up on another chart."""

import json
import os
import tempfile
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
    entry,
    one_tile_model,
    serve_contestants,
    usual_dtype,
    work_of,
    write_charts,
)
from turns import on_the_clock, take_turns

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
    before = work_of(model.engine)
    with on_the_clock() as result:
        if job == "distill":
            distill(problems, out, model=model, **options)
        else:
            {"eval": evaluate, "diagnose": diagnose}[job](model, problems, out, **options)
    return result | {name: count - before[name] for name, count in work_of(model.engine).items()}


class _Job:
    def __init__(self, scratch, model, name, charts, first_seed, options):
        self.folder, self._model, self._settings = Path(scratch), model, {"job": name, **options}
        self._problems = write_charts(self.folder, charts, first_seed=first_seed)
        if name == "distill":  # no description ends in time, so each is rejected and sampled again
            rows = [json.loads(line) | {"question": DESCRIBE} for line in self._problems.read_text().splitlines()]
            self._problems.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def ours(self, out, cache):
        places = {"problems": self._problems, "out": self.folder / out, "cache": self.folder / cache}
        return entry(__file__, "contestant", **self._settings, **{name: str(path) for name, path in places.items()})

    def rehearse(self):
        """Its records tell the peer what to do, and it leaves its features in the cache `warm`."""
        take_turns(self.ours("rehearsal", "warm"), warm_up=True)
        return _records(self.folder / "rehearsal" / "traces.jsonl")

    def race(self, *others):
        return take_turns(self.ours("run", "cold"), *filter(None, others), warm_up=True)

    def theirs(self, name, **settings):
        settings |= {"model": self._model, "dtype": usual_dtype(), "problems": str(self._problems)}
        return PEER_PYTHON and entry(_PEER, name, PEER_PYTHON, **settings)


@contextmanager
def _job(name, charts, first_seed, **options):
    with tempfile.TemporaryDirectory() as scratch, one_tile_model() as model:
        yield _Job(scratch, model, name, charts, first_seed, options)


def _row(title, agreement, ours, theirs=None):
    floor = job_floor(*(ours["result"][name] for name in ("images", "tokens", "sampled")))
    if not theirs:
        return Row(title, ours["seconds"], floor=floor)
    return Row(title, ours["seconds"], f"vLLM, {usual_dtype()}", theirs["seconds"], floor, agreement(theirs["result"]))


def _records(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda record: int(record["id"]))


def _branch(problem, trace, kept, sees=True, look=""):
    further, answer = trace.chain_tokens - kept, trace.completion_tokens - trace.chain_tokens
    return {"problem": problem, "kept": kept, "sees": sees, "look": look, "further": further, "answer": answer}


def _branching_peer(job, plain, branches):
    """(its command, its agreement with tvc). `branches` are (a trace, how the peer repeats it)."""

    def agreement(theirs):
        equal = sum(trace.token_ids == ids for (trace, _), ids in zip(branches, theirs["ids"], strict=True))
        return f"{equal} of {len(branches)}"

    plan = {"chain_tokens": [trace.chain_tokens for trace in plain], "branches": [branch for _, branch in branches]}
    return job.theirs("branch_and_answer", **plan), agreement


def evaluate(charts, first_seed):
    from tvc import Trace

    def branch(problem, trace):
        if not trace.looks:
            return _branch(problem, trace, trace.chain_tokens)
        (look,) = trace.looks
        return _branch(problem, trace, look.token_index, look.place != "move", BRIDGE + "<image>" * len(look.views))

    with _job("eval", charts, first_seed, policies=_POLICIES, **_DESCRIBING) as job:
        traces = [(each, Trace.from_record(each["trace"])) for each in job.rehearse()]
        plain = [trace for record, trace in traces if record["task"] == "none #0"]
        branches = [(trace, branch(int(record["id"]) - 1, trace)) for record, trace in traces]
        peer, agreement = _branching_peer(job, plain, branches)
        first, second, *theirs = job.race(job.ours("again", "warm"), peer)
    yield _row(f"eval, {charts} charts, four policies", agreement, first, *theirs)
    yield Row("the same eval again, into a new folder", second["seconds"], "the first", first["seconds"])
    with _job("eval", charts, first_seed, policies=["none"], max_image_tokens=64, max_new_tokens=8) as job:
        job.rehearse()
        first, second = job.race(job.ours("again", "warm"))
    yield Row("an eval of short answers again", second["seconds"], "the first", first["seconds"])


def diagnose(charts, first_seed):
    """The peer does only the removal study, and measures neither attention nor dependence."""
    from tvc import Trace

    with _job("diagnose", charts, first_seed, **_DESCRIBING) as job:
        plain, branches = [], []
        for problem, record in enumerate(job.rehearse()):
            whole, *cuts = map(Trace.from_record, (record["trace"], *record["cuts"]))
            plain.append(whole)
            branches.append((whole, _branch(problem, whole, whole.chain_tokens)))
            branches += [
                (cut, _branch(problem, cut, k * whole.chain_tokens // len(cuts), sees=False))
                for k, cut in enumerate(cuts)
            ]
        peer, agreement = _branching_peer(job, plain, branches)
        yield _row(f"diagnose, {charts} charts", agreement, *job.race(peer))


def distill(charts, first_seed, tokens=96):
    with _job("distill", charts // 2, first_seed, max_image_tokens=64, max_new_tokens=tokens) as job:
        outcomes = job.race(job.theirs("distill", samples=8, tokens=tokens))
        written = sum(each["completion_tokens"] for each in _records(job.folder / "run" / "replies.jsonl"))
    title = f"distill, {charts // 2} charts, best of 8"
    yield _row(title, lambda theirs: f"{written} / {theirs['tokens']} tokens", *outcomes)


if __name__ == "__main__":
    serve_contestants(globals())

"""`grade` and `compare`: scoring responses that already exist."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvc.core.errors import InputError
from tvc.core.storage import json_line, replacing
from tvc.data.responses import Response, read_responses
from tvc.data.source import DataOptions, DataPath
from tvc.evaluate.findings import findings
from tvc.evaluate.scoreboard import Arm, Comparison, summarise
from tvc.grading.judge import Judge, JudgeOptions
from tvc.grading.values import tidy
from tvc.runs.folder import SETTINGS_FILE, read_settings
from tvc.runs.verdicts import VerdictRecord, verdict_record, with_verdicts


def grade(
    responses: DataPath,
    out: DataPath | None = None,
    *,
    data: DataOptions | None = None,
    judge: JudgeOptions | None = None,
) -> dict[str, Any]:
    """Grade a file of responses, or a run folder again. The top-level figures are the first policy's."""
    data, target = data or DataOptions(), _output_file(responses, out) if out else None
    referee = None
    if judge and judge.judge:
        for _ in read_responses(responses, data):  # a bad row is named before any call is paid for
            pass
        beside = target.with_name(f"{target.name}.judge") if target else None
        run = Path(responses).expanduser()
        referee = Judge(judge, run / "judge.jsonl" if (run / SETTINGS_FILE).exists() else beside)
    arms: dict[str, Arm] = {}
    problems: dict[str, int] = {}
    unused: list[str] = []
    with replacing(target) if target else nullcontext() as file:
        for response, verdict in with_verdicts(read_responses(responses, data, unused=unused), referee):
            if response.policy not in arms:
                arms[response.policy] = Arm(response.policy or Path(responses).name)
            problem = hash((response.key.golds, response.key.question))
            if problems.setdefault(response.id, problem) != problem:  # repeats of one problem are its samples
                raise InputError(f"{responses} has different problems under the id {response.id!r}; make ids unique.")
            arms[response.policy].add(response, verdict)
            if file:
                file.write(json_line(verdict_record(response, verdict)))
    result = _result(list(arms.values()), [responses])
    return (
        result["policies"][0]
        | result
        | {"judge_failure": referee.failure if referee else None, "unused_columns": unused}
    )


def compare(runs: Sequence[DataPath], *, data: DataOptions | None = None) -> Comparison:
    """Pair every policy of every run folder, and every file of responses, with the first, on their shared ids."""
    arms: dict[tuple[int, str], Arm] = {}
    golds: dict[str, tuple[DataPath, int]] = {}
    for index, run in enumerate(runs):
        if Path(run).is_dir():
            read_settings(Path(run))
        for response, verdict in with_verdicts(_with_problem_ids(run, data or DataOptions()), None):
            if response.key.golds:
                signature = hash((response.key.metric, *map(tidy, response.key.golds)))
                other, expected = golds.setdefault(response.id, (run, signature))
                if signature != expected:
                    raise InputError(
                        f"Id {response.id!r} has another gold answer or metric in {run} than in {other}; "
                        "compare runs of the same problems."
                    )
            name = ":".join(filter(None, (os.fspath(run), response.policy)))
            arms.setdefault((index, response.policy), Arm(name)).add(response, verdict)
    if len(arms) < 2:
        raise InputError("There is nothing to compare; give two runs, or one with several policies.")
    first, *others = arms.values()
    for arm in others:
        if first.outcomes.keys().isdisjoint(arm.outcomes):
            raise InputError(f"{arm.name} shares no id with {first.name}; compare runs of the same problems.")
    return _result([first, *others], runs)


def _with_problem_ids(run: DataPath, data: DataOptions) -> Iterator[Response]:
    """`benchmark/model/7` is problem 7, whichever model answered it."""
    for response in read_responses(run, data, keep_verdicts=True):
        if response.id.startswith(f"{response.benchmark.name}/") and response.id.count("/") >= 2:
            identifier, cluster = (name.split("/", 2)[-1] for name in (response.id, response.cluster))
            response = replace(response, id=identifier, cluster=cluster)
        yield response


def _result(arms: list[Arm], sources: Sequence[DataPath]) -> Any:
    if not arms:
        raise InputError("No response is of the kind that the benchmark uses; try --benchmark custom.")
    policies = summarise(arms, same_model=len(sources) == 1)
    unfinished = [os.fspath(source) for source in sources if _is_unfinished(Path(source).expanduser())]
    complete = not unfinished and not any(policy["ungraded"] for policy in policies)
    return {"policies": policies, "findings": findings(policies), "unfinished": unfinished, "complete": complete}


def _is_unfinished(run: Path) -> bool:
    """Short replies finish first, so the score of part of a run is biased."""
    summary = run / "summary.json"
    return (run / SETTINGS_FILE).exists() and (not summary.exists() or bool(json.loads(summary.read_bytes())["failed"]))


def _output_file(responses: DataPath, out: DataPath) -> Path:
    target = Path(out).expanduser()
    in_a_run = (target.parent / SETTINGS_FILE).exists() and target.name in (
        "results.jsonl",
        "traces.jsonl",
        "judge.jsonl",
    )
    if in_a_run or (target.exists() and (target.samefile(Path(responses).expanduser()) or not _holds_verdicts(target))):
        raise InputError(f"--out {out} would overwrite something other than verdicts; name a new file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _holds_verdicts(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return all({"graded_by"} <= json.loads(line).keys() <= set(VerdictRecord._fields) for line in file)
    except (OSError, ValueError, AttributeError):
        return False

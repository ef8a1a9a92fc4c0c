"""Responses to be graded: a run's own, or another tool's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvc.core.errors import InputError
from tvc.data.benchmarks import Benchmark
from tvc.data.keys import GOLD_COLUMNS, KEY_COLUMNS, ROLES, is_finished, read_identity, read_key, within_limit
from tvc.data.rows import Row
from tvc.data.source import DataOptions, DataPath, Source
from tvc.grading.key import AnswerKey, Verdict

RESPONSE_COLUMNS = ("response", "prediction", "model_answer", "model_output", "output", "completion")
_ROLES = ROLES | {"response": RESPONSE_COLUMNS, "gold": GOLD_COLUMNS, "correct": ("correct",)}
_TRUTH = {"true": 1.0, "yes": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "no": 0.0, "0": 0.0, "0.0": 0.0}


@dataclass(frozen=True)
class Response:
    id: str
    cluster: str
    benchmark: Benchmark
    key: AnswerKey
    reply: str
    finished: bool = True
    policy: str = ""
    given: Verdict | None = None  # a verdict to take as it is
    facts: dict[str, Any] | None = None  # of a run's own response: the fields of `Trace.to_dict`


def read_responses(
    data: DataPath, options: DataOptions, keep_verdicts: bool = False, unused: list[str] | None = None
) -> Iterator[Response]:
    """A `correct` column counts only if `--columns` maps it, or with `keep_verdicts` in a file that tvc wrote.

    The columns that are not read are added to `unused`.
    """
    source = Source(data, options, _ROLES, usual_file="results")
    source.survey("response", "gold")
    if unused is not None and "graded_by" not in source.headers:
        unused += source.unused(*KEY_COLUMNS, "benchmark", "policy", "finish_reason")

    def identified() -> Iterator[tuple[Row, str, str, Benchmark]]:
        for number, row in enumerate(source, 1):
            if not (benchmark := source.benchmark_of(row)).skips(row):
                yield row, *read_identity(row, benchmark, number), benchmark

    taken = options.limit and within_limit((each[1:3] for each in identified()), options.limit)
    for each in identified():
        if not taken or each[1] in taken:
            yield _response(*each, options, source, keep_verdicts)
    if not source.headers:
        raise InputError(f"{data} has no rows; give a file of responses.")


def _response(
    row: Row, identifier: str, cluster: str, benchmark: Benchmark, options: DataOptions, source: Source, keep: bool
) -> Response:
    is_ours = {"graded_by", "extracted", "score", "cluster"} <= row.cells.keys()
    key = read_key(row, benchmark, options.metric or (row.cells.get("metric") if is_ours else None))
    given = None
    if keep and is_ours and options.metric in (None, row.cells.get("metric")):
        given = Verdict(row.cells["extracted"], float(row.cells["score"]), row.cells["graded_by"])
    elif "correct" in source.columns:
        if (score := _TRUTH.get(row.text("correct").lower())) is None:
            raise row.error(f"the verdict is {row.text('correct')[:40]!r}; give true or false.")
        given = Verdict(None, score, "given")
    elif not key.golds and key.metric != "objects":
        raise row.error("no gold answer; fill it in, or map a header with --columns gold=HEADER.")
    elif source.headers.keys().isdisjoint(RESPONSE_COLUMNS):
        raise row.error(
            f"no response (its columns are {', '.join(row.cells)}); map one with --columns response=HEADER."
        )
    facts = row.cells if is_ours and "resolved_policy" in row.cells else None
    reply = row.text("final_reply") if facts else row.text(*RESPONSE_COLUMNS)
    # A run of format 1 does not say whether an answer was whole. It took any that was cued for whole.
    finished = facts.get("finished", is_finished(row) or bool(facts["cues"])) if facts else is_finished(row)
    return Response(identifier, cluster, benchmark, key, reply, finished, row.text("policy"), given, facts)

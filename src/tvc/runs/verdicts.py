"""Responses with their verdicts: rules first, then the judge for what is left."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from more_itertools import chunked

from tvc.data.responses import Response
from tvc.grading.judge import Judge
from tvc.grading.key import Verdict
from tvc.grading.rules import grade

_JUDGE_WINDOW = 512


class VerdictRecord(NamedTuple):
    id: str
    policy: str
    extracted: str | None
    correct: bool | None
    score: float
    graded_by: str
    benchmark: str
    cluster: str


def with_verdicts(responses: Iterable[Response], judge: Judge | None) -> Iterator[tuple[Response, Verdict]]:
    for window in chunked(responses, _JUDGE_WINDOW):
        verdicts = [each.given or grade(each.reply, each.key, each.finished) for each in window]
        open_cases = [index for index, verdict in enumerate(verdicts) if verdict.status == "undecided"]
        if judge:
            decisions = judge.decide([(window[index].key, window[index].reply) for index in open_cases])
            for index, correct in zip(open_cases, decisions, strict=True):
                status: Any = "ungraded" if correct is None else "judge"
                verdicts[index] = Verdict(verdicts[index].extracted, float(bool(correct)), status)
        yield from zip(window, verdicts, strict=True)


def verdict_record(response: Response, verdict: Verdict) -> dict[str, Any]:
    judged = (verdict.extracted, verdict.correct, verdict.score, verdict.status)
    record = VerdictRecord(response.id, response.policy, *judged, response.benchmark.name, response.cluster)
    return {name: value for name, value in record._asdict().items() if value or name != "policy"}

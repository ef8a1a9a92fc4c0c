"""The evaluation report: scores and flipped verdicts on its first page, and every problem on further ones."""

from collections.abc import Iterator
from pathlib import Path

from more_itertools import chunked

from tvc.core.storage import Record
from tvc.data.problems import ProblemSet
from tvc.evaluate.cases import read_cases
from tvc.evaluate.scoreboard import Arm
from tvc.runs.report.html import render
from tvc.runs.report.plots import against_cost, intervals, svg_uri

SHOWN_EACH_WAY = 12
PROBLEMS_A_PAGE = 50


def write_report(folder: Path, summary: Record, arms: list[Arm], problems: ProblemSet, settings: Record) -> None:
    baseline, *others = arms
    flips: list[Record] = [
        {"policy": arm.name, "direction": direction, "ids": ids[:SHOWN_EACH_WAY], "total": len(ids)}
        for arm in others
        for direction, ids in _flipped(arm, baseline)
        if ids
    ]
    wanted = {identifier for flip in flips for identifier in flip["ids"]}
    pages = [
        {"file": f"report-{number}.html", "first": ids[0], "last": ids[-1]}
        for number, ids in enumerate(chunked(baseline.outcomes, PROBLEMS_A_PAGE), 1)
    ]
    shared: Record = {"summary": summary, "pages": pages, "settings": settings}
    shown: Record = {}
    for stale in folder.glob("report-[0-9]*.html"):
        stale.unlink()
    for page, cases in zip(pages, chunked(read_cases(folder, problems), PROBLEMS_A_PAGE), strict=False):
        render("problems.html", folder, page["file"], cases=cases, **shared)
        shown |= {case["id"]: case for case in cases if case["id"] in wanted}
    render("evaluation.html", folder, flips=flips, shown=shown, plots=_plots(summary), **shared)


def _flipped(arm: Arm, baseline: Arm) -> Iterator[tuple[str, list[str]]]:
    if not (arm.counts["ungraded"] or baseline.counts["ungraded"]):
        changes = {name: outcome.score - baseline.outcomes[name].score for name, outcome in arm.outcomes.items()}
        yield "won", [name for name, change in changes.items() if change > 0]
        yield "lost", [name for name, change in changes.items() if change < 0]


def _plots(summary: Record) -> list[str]:
    scored = [each for each in summary["policies"] if each["score"] is not None]
    scores = [(each["policy"], each["score"], each["ci"]) for each in scored]
    changes = [(each["policy"], change["value"], change["ci"]) for each in scored if (change := each["difference"])]
    figures = [intervals(scores, "Score (%), with 95% interval")] if scores else []
    figures += [intervals(changes, "Paired difference from the first (points)", zero=True)] if changes else []
    costs = [
        (each["policy"], each["image_tokens"], each["score"], each["ci"]) for each in scored if each["image_tokens"]
    ]
    figures += [against_cost(costs)] if len({cost for _, cost, *_ in costs}) > 1 else []
    return [svg_uri(figure) for figure in figures]

"""The evaluation report: scores, and the problems whose verdict a policy flipped."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tvc.core.context import LookView
from tvc.core.errors import InputError
from tvc.core.images import Picture
from tvc.core.storage import Journal, Record
from tvc.core.thumbnails import image_uri, with_boxes
from tvc.data.problems import ProblemSet
from tvc.evaluate.scoreboard import Arm
from tvc.runs.report.html import cut_at_looks, render
from tvc.runs.report.plots import against_cost, intervals, svg_uri

SHOWN_EACH_WAY = 12
_PAGES_SHOWN = 4


def write_report(folder: Path, summary: Record, arms: list[Arm], problems: ProblemSet, settings: Record) -> None:
    baseline, *others = arms
    sections: list[Record] = [
        {"policy": arm.name, "direction": direction, "ids": ids[:SHOWN_EACH_WAY], "total": len(ids)}
        for arm in others
        for direction, ids in _flipped(arm, baseline).items()
        if ids
    ]
    wanted = {identifier for section in sections for identifier in section["ids"]}
    results: dict[tuple[str, str], list[Record]] = {}
    for _, record in Journal(folder / "results.jsonl") if wanted else ():
        if record["id"] in wanted:
            results.setdefault((record["id"], record["policy"]), []).append(record)
    shown: dict[str, Any] = {}
    for item in problems if wanted else ():
        if item.id in wanted:
            shown[item.id] = {
                "question": item.question,
                "gold": " or ".join(item.key.golds),
                "images": [],
                "pictures": (),
            }
            with suppress(InputError):  # a file that has gone since its problem ran
                pictures = item.problem(None).pictures()
                shown[item.id] |= {
                    "pictures": pictures,
                    "images": [image_uri(each.pixels()) for each in pictures[:_PAGES_SHOWN]],
                }
    for section in sections:
        # Of several samples, show the pair that differs most in the section's direction.
        worst, best = (min, max) if section["direction"] == "won" else (max, min)
        section["cases"] = [
            {
                "id": identifier,
                **shown[identifier],
                "sides": [
                    _side(
                        pick(results[identifier, name], key=lambda record: record["score"]),
                        shown[identifier]["pictures"],
                    )
                    for name, pick in ((baseline.name, worst), (section["policy"], best))
                ],
            }
            for identifier in section["ids"]
        ]
    render("evaluation.html", folder, summary=summary, sections=sections, plots=_plots(summary), settings=settings)


def _flipped(arm: Arm, baseline: Arm) -> dict[str, list[str]]:
    changes = {name: outcome.score - baseline.outcomes[name].score for name, outcome in arm.outcomes.items()}
    if arm.counts["ungraded"] or baseline.counts["ungraded"]:
        return {}
    return {
        "won": [name for name, change in changes.items() if change > 0],
        "lost": [name for name, change in changes.items() if change < 0],
    }


def _side(record: Record, pictures: Sequence[Picture]) -> Record:
    """A result, with its text cut at each look, and its crops drawn on their pictures."""
    views = [
        LookView(view["image"], view["box"])
        for look in record["looks"]
        for view in look["views"]
        if view["box"] != [0, 0, 1, 1]
    ]
    record = record | {"crops": list(map(image_uri, with_boxes(pictures, views)))}
    offsets = (look["text_offset"] for look in record["looks"])
    return record | {"segments": cut_at_looks(record["response"], record["looks"], offsets)}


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

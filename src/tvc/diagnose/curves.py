"""One policy's records, added up into curves."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tvc.core.storage import Record
from tvc.core.trace import Trace
from tvc.data.items import Item
from tvc.diagnose.fit import fit_decay
from tvc.grading.rules import grade
from tvc.grading.statistics import (
    LEVEL,
    Estimate,
    estimate_mean,
    estimate_score,
    paired_difference,
)

TENTHS = 10
_NEAR_A_LOOK_TOKENS = 16


def by_tenth(values: np.ndarray) -> np.ndarray:
    """[tokens, ...] -> [10, ...]. A token that straddles two tenths counts in each by its overlap."""
    edges = np.linspace(0, len(values), TENTHS + 1)
    tokens = np.arange(len(values))
    overlap = (np.minimum(edges[1:, None], tokens + 1) - np.maximum(edges[:-1, None], tokens)).clip(0)
    return overlap @ values / overlap.sum(1).reshape(-1, *[1] * (values.ndim - 1))


def summarise(records: Iterable[tuple[Item, Record]]) -> Record:
    """Chains too short to cut, and problems without an image, are counted, and left out of every figure."""
    too_short, looked, lengths, pictures, scores, clusters = [], 0, [], [], [], []
    tenths: dict[str, list[np.ndarray]] = {"attention": [], "dependence": [], "image_share": []}
    changes: dict[str, list[tuple[str, float, float]]] = {"attention": [], "dependence": []}
    in_answers: dict[str, list[float]] = {"attention": [], "dependence": []}
    layers: Any = 0
    without_image = 0
    for item, record in records:
        if not record["pictures"]:
            without_image += 1
            continue
        if "attention" not in record and "cuts" not in record:
            too_short.append(item.id)
            continue
        trace = Trace.from_record(record["trace"])
        looked += bool(trace.looks)
        lengths.append(trace.completion_tokens)
        pictures.append(record["pictures"])
        if "attention" in record:  # not from a server
            layers = layers + np.array(record["attention_by_layer"])
            for name, rows in tenths.items():
                rows.append(by_tenth(np.array(record[name][: trace.chain_tokens])))
            for name, values in in_answers.items():
                values += record[name][trace.chain_tokens :]
            for name, pairs in changes.items():
                pairs += [(record["pictures"], *pair) for pair in _around_looks(record[name], trace)]
        if item.key.golds and "cuts" in record:
            endings = [trace, *map(Trace.from_record, record["cuts"])]
            scores.append([grade(ending.reply, item.key, ending.finished).score for ending in endings])
            clusters.append(item.cluster)

    summary: Record = {"n": len(lengths), "too_short": len(too_short), "too_short_ids": too_short}
    summary["without_image"] = without_image
    ungraded: Record = {"graded": 0, "baseline": None, "baseline_ci": None, "removal": [], "fit": None}
    summary |= _accuracy(np.array(scores), clusters) if scores else ungraded
    if lengths:
        summary |= {"looked": looked / len(lengths), "mean_tokens": float(np.mean(lengths))}
    if not tenths["attention"]:
        return summary | {name: [] for name in tenths}
    summary |= {name: np.mean(rows, 0).tolist() for name, rows in tenths.items()}
    summary["attention_by_layer"] = (layers / len(lengths)).tolist()
    for name, pairs in changes.items():
        # Questions about one picture get much the same chain, so they count as one cluster.
        fall = estimate_mean([row[-1] - row[0] for row in tenths[name]], pictures)
        summary[f"{name}_change_ci"] = _shares(fall)
        summary[f"{name}_in_answer"] = float(np.mean(in_answers[name])) if in_answers[name] else None
        summary[f"{name}_at_looks"] = _at_looks(pairs) if pairs else None
    return summary


def _around_looks(values: list[float], trace: Trace) -> list[tuple[float, float]]:
    """The mean just before, and just after, each look."""
    sides = (
        (values[max(0, at - _NEAR_A_LOOK_TOKENS) : at], values[at : at + _NEAR_A_LOOK_TOKENS])
        for at in (look.token_index for look in trace.looks)
    )
    return [(float(np.mean(before)), float(np.mean(after))) for before, after in sides if before and after]


def _at_looks(pairs: list[tuple[str, float, float]]) -> Record:
    pictures, before, after = zip(*pairs, strict=True)
    change = estimate_mean(np.subtract(after, before).tolist(), pictures)
    return {"before": float(np.mean(before)), "after": float(np.mean(after)), "change_ci": _shares(change)}


def _shares(estimate: Estimate | None) -> list[float] | None:
    return [bound / 100 for bound in estimate.ci] if estimate else None


def _accuracy(scores: np.ndarray, clusters: list[str]) -> Record:
    """`scores` is [problems, 1 + K]: with the image, then after each cut."""
    baseline, removal = estimate_score(scores[:, 0].tolist(), clusters), []
    for k, column in enumerate(scores.T[1:]):
        score = estimate_score(column.tolist(), clusters)
        paired = paired_difference((column - scores[:, 0]).tolist(), clusters)
        removal.append({"k": k, "score": score.value, "ci": list(score.ci), "difference": paired})
    fit = fit_decay(scores[:, :1] - scores[:, 1:], clusters, is_clear_loss(removal[0]))
    return {
        "graded": len(scores),
        "baseline": baseline.value,
        "baseline_ci": list(baseline.ci),
        "removal": removal,
        "fit": fit,
    }


def is_clear_loss(point: Record) -> bool:
    return point["difference"]["value"] < 0 and point["difference"]["p_value"] < LEVEL

"""Adding verdicts up, and pairing each arm (a policy, a run or a file) with the first."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

from tvc.data.responses import Response
from tvc.grading.key import Verdict
from tvc.grading.objects import count_objects
from tvc.grading.statistics import (
    LEVEL,
    estimate_mean,
    estimate_score,
    paired_difference,
)
from tvc.policy.spec import only_looks


class Comparison(TypedDict):
    policies: list[dict[str, Any]]  # each one's score, interval and paired difference
    findings: list[str]
    complete: bool


class Outcome(NamedTuple):
    """One problem, summed over its samples."""

    cluster: str
    total: float = 0.0
    samples: int = 0
    looked: bool = False

    @property
    def score(self) -> float:
        return self.total / self.samples


@dataclass
class Arm:
    name: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    metrics: set[str] = field(default_factory=set)
    worst_case: bool = True  # stays so only if every response is of such a benchmark
    wants_looks: bool = False
    objects: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # true and invented, in each sample

    def add(self, response: Response, verdict: Verdict) -> None:
        facts = response.facts or {}
        before = self.outcomes.get(response.id) or Outcome(response.cluster)
        looked = before.looked or bool(facts.get("looks"))
        self.outcomes[response.id] = Outcome(before.cluster, before.total + verdict.score, before.samples + 1, looked)
        if response.key.metric == "objects":
            self.objects.setdefault(response.id, []).append(count_objects(verdict, response.key))
        self.metrics.add(response.key.metric)
        self.worst_case &= response.benchmark.worst_case
        self.counts.update(["responses", verdict.status])
        if facts:
            self.wants_looks = only_looks(facts["resolved_policy"])
            ending = facts["finish_reason"]
            self.counts.update(["traces", "stop" if response.finished and ending == "length" else ending])
            self.counts["completion_tokens"] += facts["usage"]["completion_tokens"]
            self.counts["image_tokens"] += facts["usage"].get("image_tokens") or 0
            self.counts["uncounted_images"] += facts["usage"].get("image_tokens") is None
            self.counts["shrunk"] += any(look.get("sent_sizes") and look["pool"] > 1 for look in facts["looks"])
            self.counts["look_tokens"] += sum((look["image_tokens"] or 0) for look in facts["looks"])

    @property
    def looked(self) -> float:
        return sum(outcome.looked for outcome in self.outcomes.values()) / len(self.outcomes)

    def scores(self, ids: Iterable[str], worst_case: bool, like: "Arm | None" = None) -> tuple[list[float], list[str]]:
        """(scores, clusters): a problem each, or under `worst_case` a seed each. Clusters are those of `like`."""
        outcomes = [self.outcomes[each]._replace(cluster=(like or self).outcomes[each].cluster) for each in ids]
        if not worst_case:
            return [outcome.score for outcome in outcomes], [outcome.cluster for outcome in outcomes]
        seeds: dict[str, float] = defaultdict(lambda: 1.0)
        for outcome in outcomes:
            seeds[outcome.cluster] *= outcome.score  # with samples, the chance that all variants are right
        return list(seeds.values()), list(seeds)


def summarise(arms: list[Arm], same_model: bool = True) -> list[dict[str, Any]]:
    return [_summarise(arm, arms[0], len(arms) - 1, same_model) for arm in arms]


def _summarise(arm: Arm, baseline: Arm, comparisons: int, same_model: bool) -> dict[str, Any]:
    counts = arm.counts
    never_fired = arm.wants_looks and not arm.looked
    # Two runs of one model in which no look happened are the same run. That is no evidence about looks.
    tested = not same_model or not (never_fired or (baseline.wants_looks and not (arm.looked or baseline.looked)))
    paired = baseline if arm is not baseline and tested else None
    summary: dict[str, Any] = {
        "policy": arm.name,
        "n": len(arm.outcomes),
        "metric": "worst_case" if arm.worst_case else min(arm.metrics) if len(arm.metrics) == 1 else "mixed",
        **_figures(arm, paired, arm.worst_case, comparisons),
        "tested": tested,
        **{status: counts[status] for status in ("unanswered", "undecided", "ungraded")},
        "judged": counts["judge"],
    }
    if arm.worst_case:
        summary["average"] = _figures(arm, paired, False, comparisons)
    if counts["traces"]:
        summary |= {"looked": arm.looked, "truncated": counts["length"], "looping": counts["loop"]}
        summary |= {name: counts[name] for name in ("completion_tokens", "look_tokens")}
        summary["image_tokens"] = None if counts["uncounted_images"] else counts["image_tokens"] / counts["traces"]
    if counts["shrunk"]:
        summary["shrunk_for_pooling"] = counts["shrunk"]
    if arm.objects:
        summary |= {name: _objects(arm, paired, side) for side, name in enumerate(("true_objects", "invented_objects"))}
    return summary


def _objects(arm: Arm, baseline: Arm | None, side: int) -> dict[str, Any]:
    """How many a description names, and how many more than the baseline's."""
    ours, theirs = (
        {name: fmean(counts[side] for counts in samples) for name, samples in (each.objects if each else {}).items()}
        for each in (arm, baseline)
    )
    shared = [name for name in ours if name in theirs]
    change = shared and estimate_mean(
        [(ours[name] - theirs[name]) / 100 for name in shared], [arm.outcomes[name].cluster for name in shared]
    )
    return {
        "mean": fmean(ours.values()),
        "difference": {"value": change.value, "ci": list(change.ci)} if change else None,
    }


def _figures(arm: Arm, baseline: Arm | None, worst_case: bool, comparisons: int) -> dict[str, Any]:
    if arm.counts["ungraded"]:  # leaving them out would bias the score, so there is none
        return {"score": None, "ci": None, "difference": None}
    score, ci = estimate_score(*arm.scores(arm.outcomes, worst_case))
    figures = {"score": score, "ci": list(ci), "difference": None}
    if baseline is None or baseline.counts["ungraded"] or baseline.outcomes.keys().isdisjoint(arm.outcomes):
        return figures
    shared = [identifier for identifier in arm.outcomes if identifier in baseline.outcomes]
    (ours, clusters), (theirs, _) = arm.scores(shared, worst_case), baseline.scores(shared, worst_case, like=arm)
    differences = [mine - other for mine, other in zip(ours, theirs, strict=True)]
    paired = paired_difference(differences, clusters)
    figures["difference"] = paired | {
        "significant": paired["p_value"] * comparisons < LEVEL,  # Bonferroni: more policies must not buy a result
        "n": len(shared),
        "won": sum(difference > 0 for difference in differences),
        "lost": sum(difference < 0 for difference in differences),
    }
    return figures

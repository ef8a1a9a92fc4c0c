"""What a response is graded against, and what comes of it."""

from dataclasses import dataclass, replace
from typing import Literal

Metric = Literal["math", "exact", "relaxed", "chart", "anls", "objects"]
# `undecided` is left by the rules to a judge, and counts as wrong without one. `ungraded` is a judge's failure.
Status = Literal["rules", "judge", "given", "unanswered", "undecided", "ungraded"]


@dataclass(frozen=True)
class AnswerKey:
    golds: tuple[str, ...]  # any one of them is right
    question: str = ""
    choices: tuple[str, ...] = ()
    metric: Metric = "math"
    precision: int | None = None  # numbers are compared at this many decimals
    tolerance: float | None = None  # or within this absolute difference
    objects: tuple[str, ...] = ()  # in the picture, for the metric `objects`
    other_objects: tuple[str, ...] = ()  # in the other pictures of its set, and so invented if they are named

    def strict(self) -> "AnswerKey":
        """For training data: a near miss that a benchmark forgives must not be taught."""
        if self.metric == "objects":
            return self
        return replace(self, metric="exact" if self.metric in ("exact", "anls") else "math")


@dataclass(frozen=True)
class Verdict:
    extracted: str | None
    score: float  # 0 or 1, or in between under ANLS
    status: Status = "rules"

    @property
    def correct(self) -> bool | None:
        return None if self.status == "ungraded" else self.score > 0

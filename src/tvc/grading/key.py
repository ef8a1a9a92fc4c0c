"""What a response is graded against, and what comes of it."""

from dataclasses import dataclass
from typing import Literal

Metric = Literal["math", "exact", "relaxed", "chart", "anls"]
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


@dataclass(frozen=True)
class Verdict:
    extracted: str | None
    score: float  # 0 or 1, or in between under ANLS
    status: Status = "rules"

    @property
    def correct(self) -> bool | None:
        return None if self.status == "ungraded" else self.score > 0

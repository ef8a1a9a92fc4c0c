"""What is drawn."""

from dataclasses import dataclass
from typing import Literal

from tvc.core.checks import check_choices, check_count

Split = Literal["train", "validation", "test"]
Kind = Literal["chart", "table", "grid", "ledger"]
MAX_STEPS = 16  # a chart and a table have this many digits


@dataclass(frozen=True, kw_only=True)
class SynthOptions:
    """The problems.

    Attributes:
        split: No image is in two splits, whatever the seeds.
        kind: Draw only this kind of picture. The default is `chart`, `table` and `grid` in turn. A `ledger` is
            large, with print too fine for one tile; each of its questions is one reading, and has a box.
        steps: Readings of the image in each problem, from 2 to 16. This sets the chain's length.
        min_steps: Give each problem a number of readings from this up to `steps`.
        join: The answer is the digits side by side, and not their total. It needs no arithmetic, at which a small
            model fails more often than at reading.
        questions_per_image: Problems that share one image.
        seed: The same seed gives the same problems, and a higher count only adds to them.
    """

    split: Split = "train"
    kind: Kind | None = None
    steps: int = 10
    min_steps: int | None = None
    join: bool = False
    questions_per_image: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        check_choices(self)
        check_count("steps", self.steps, 2, MAX_STEPS)
        check_count("min_steps", self.min_steps, 2, self.steps)
        check_count("questions_per_image", self.questions_per_image, 1, 8)
        check_count("seed", self.seed, 0)

"""What is drawn."""

from dataclasses import dataclass
from typing import Literal, get_args

from tvc.errors import unknown
from tvc.options import check_count

Split = Literal["train", "validation", "test"]
MAX_STEPS = 16  # a chart and a table have this many digits


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The problems.

    Attributes:
        split: No image is in two splits, whatever the seeds.
        steps: Readings of the image in each problem, from 2 to 16. This sets the chain's length.
        questions_per_image: Problems that share one image.
        seed: The same seed gives the same problems, and a higher count only adds to them.
    """

    split: Split = "train"
    steps: int = 10
    questions_per_image: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        if self.split not in get_args(Split):
            raise unknown("split", self.split, get_args(Split))
        check_count("steps", self.steps, 2, MAX_STEPS)
        check_count("questions_per_image", self.questions_per_image, 1, 8)
        check_count("seed", self.seed, 0)

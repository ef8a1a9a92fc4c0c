"""What a diagnosis measures."""

from dataclasses import dataclass

from tvc.core.checks import check_count
from tvc.core.errors import InputError

MAX_CUTS = 64
MAX_MOMENTS = 12


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions:
    """What is measured.

    Attributes:
        cuts: K: the image is removed after k/K of the chain, for k from 0 to K - 1.
        moments: Where heat maps are drawn, in percent of the response, as in `--moments 10 50 90`.
    """

    cuts: int = 8
    moments: tuple[int, ...] = (5, 35, 65, 95)

    def __post_init__(self) -> None:
        check_count("cuts", self.cuts, 2, MAX_CUTS)
        if not 1 <= len(self.moments) <= MAX_MOMENTS:
            raise InputError(f"There are {len(self.moments)} moments; give from 1 to {MAX_MOMENTS}.")
        for moment in self.moments:
            check_count("A moment", moment, 0, 100)

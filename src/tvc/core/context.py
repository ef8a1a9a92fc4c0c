"""What a model is given to continue: token ids, and images with their compression."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tvc.core.images import WHOLE, Box, Picture


@dataclass(frozen=True)
class LookView:
    """One thing that a look shows: a box of one of the problem's images, counted from 0."""

    image: int
    box: Box = WHOLE
    budget: int | None = None  # the most tokens before pooling; None is that of the problem's images
    pool: int = 1
    cells: tuple[int, ...] | None = None  # those to keep, if not all
    blank: bool = False  # white in place of the pixels, as a control
    tokens: int | None = None  # filled in once it is shown, unless a server does not say

    @property
    def is_crop(self) -> bool:
        return tuple(self.box) != WHOLE

    def holds(self, other: "LookView") -> bool:
        (left, top, right, bottom), inner = self.box, other.box
        return (
            self.image == other.image and left <= inner[0] < inner[2] <= right and top <= inner[1] < inner[3] <= bottom
        )


@dataclass(frozen=True)
class View:
    """A picture in a context: within `max_tokens`, then averaged over `pool` x `pool` cells, or only its `cells`."""

    picture: Picture
    max_tokens: int | None = None
    pool: int = 1
    cells: tuple[int, ...] | None = None
    source: LookView = field(default=LookView(0), compare=False)  # where in the problem's images it comes from


class Message(NamedTuple):
    """For a server that takes whole messages in place of a context."""

    role: str
    parts: tuple[str | View, ...]


Tokens = tuple[int, ...]
Context = tuple[Tokens | View, ...]


# What an engine can measure while it decodes.
Signal = Literal["margin", "attention"]
SHARE_TOKENS = 32  # attention on the image is measured once for so many tokens

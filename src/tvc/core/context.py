"""What a model is given to continue: token ids, and images with their compression."""

from dataclasses import dataclass
from typing import Literal

from tvc.core.images import Picture


@dataclass(frozen=True)
class View:
    """One showing of a picture: within `max_tokens`, then averaged over `pool` x `pool` cells, or only its `cells`."""

    picture: Picture
    max_tokens: int | None = None
    pool: int = 1
    cells: tuple[int, ...] | None = None


Tokens = tuple[int, ...]
Context = tuple[Tokens | View, ...]


# What an engine can measure while it decodes.
Signal = Literal["margin", "attention"]
SHARE_TOKENS = 32  # attention on the image is measured once for so many tokens

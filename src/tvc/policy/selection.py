"""Selectors: each says what a look shows."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvc.core.context import LookView
from tvc.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import torch

ATTENTION_TOKENS = 32  # the recent reasoning, whose attention a compressor may ask for
HEAT_SIDE = 32


@dataclass(frozen=True)
class Cells:
    """What a compressor sees of one image. Cells run tile by tile, and row by row within a tile."""

    features: "torch.Tensor"  # [cells, D], after the connector
    shape: tuple[int, int, int]  # tiles, height, width
    attention: "torch.Tensor | None"  # [cells], summed over the recent reasoning, if the compressor needs it
    text: str  # the response so far


@dataclass(frozen=True)
class Scene:
    """What a selector sees."""

    sizes: Sequence[tuple[int, int]]  # each image's width and height in pixels
    text: str  # the response so far
    cells: Sequence[Cells] = ()  # of each image, if the selector needs them
    heat: Sequence["np.ndarray"] = ()  # [32, 32] over each image: where the model is reading, if the selector needs it
    question: str = ""
    boxes: Sequence[LookView] = ()  # where the problem says that its answer stands
    tile_tokens: int | None = None  # the budget of one tile of this model
    looks: int = 0  # so far


class Selector:
    needs_cells = False
    needs_attention = False  # on those cells
    needs_heat = False
    starts_coarse = False  # without a budget, each image is first shown as one tile

    def views(self, scene: Scene) -> Iterable[LookView]:
        raise NotImplementedError


@dataclass(frozen=True)
class Pool(Selector):
    """The paper's: every image again, averaged over squares of cells."""

    kernel: int

    def views(self, scene: Scene) -> Iterable[LookView]:
        return [LookView(image, pool=self.kernel) for image in range(len(scene.sizes))]


class Compressor(Selector):
    """Shows every image again, but only some of its cells."""

    needs_cells = True

    def choose(self, cells: Cells) -> Iterable[int]:
        """The indices of the cells to keep, in any order."""
        raise NotImplementedError

    def views(self, scene: Scene) -> Iterable[LookView]:
        return [LookView(image, cells=self._checked(cells)) for image, cells in enumerate(scene.cells)]

    def _checked(self, cells: Cells) -> tuple[int, ...]:
        chosen, last = list(self.choose(cells)), len(cells.features) - 1
        try:
            kept = sorted(set(map(operator.index, chosen)))
        except TypeError:
            kept = []
        if not kept or kept[0] < 0 or kept[-1] > last or len(kept) < len(chosen):
            raise InputError(f"{self} chose {chosen!r:.80}; return at least one cell from 0 to {last}, each once.")
        return tuple(kept)


@dataclass(frozen=True)
class _Share(Compressor):
    share: float

    def count(self, cells: Cells) -> int:
        return max(1, math.floor(self.share * len(cells.features) + 0.5))

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()}:{self.share!r}"


class Attended(_Share):
    """The cells that the recent reasoning attended to most, as in ICoT (arXiv 2411.19488)."""

    needs_attention = True

    def choose(self, cells: Cells) -> Iterable[int]:
        assert cells.attention is not None
        return cells.attention.argsort(descending=True, stable=True)[: self.count(cells)].tolist()


class Diverse(_Share):
    """Each next cell is the least like any chosen so far, by cosine, as in DivPrune (arXiv 2503.02175)."""

    def choose(self, cells: Cells) -> Iterable[int]:
        directions = cells.features / cells.features.norm(dim=1, keepdim=True).clamp(min=1e-30)
        likeness = directions @ directions.T
        chosen = [int(likeness.fill_diagonal_(-2).amax(1).argmin())]  # the farthest from its nearest neighbour
        nearest = likeness.fill_diagonal_(2)[chosen[0]].clone()
        while len(chosen) < self.count(cells):
            chosen.append(int(nearest.argmin()))
            nearest = nearest.maximum(likeness[chosen[-1]])
        return chosen

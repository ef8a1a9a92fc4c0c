"""Closer looks: crops from an image's own pixels, where the model reads or, as controls, elsewhere."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from random import Random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvc.core.calls import called_view
from tvc.core.context import LookView
from tvc.core.errors import InputError
from tvc.policy.selection import HEAT_SIDE, Scene, Selector

MAX_CROPS = 64
_NEARLY_WHOLE = 0.8
_CROPS_A_PAGE, _CROPS_A_FURTHER_PAGE, _MOST_BY_DEFAULT = 3, 2, 8

Window = tuple[int, int, int]  # an image, and a top row and left column in its heat map


@dataclass(frozen=True)
class Crops(Selector):
    count: int | None = None  # by default three, and more for more pages
    starts_coarse = True
    # Of an image's longer side. A crop is wide, because a square one cuts lines of print in two.
    width, height = 0.45, 0.19

    def windows(self, scene: Scene) -> Iterator[Window]:
        """The best first."""
        raise NotImplementedError

    def shape(self, scene: Scene, image: int) -> tuple[int, int]:
        """A crop's rows and columns in the heat map."""
        width, height = scene.sizes[image]
        longer = HEAT_SIDE * max(width, height)
        rows, columns = round(longer * self.height / height), round(longer * self.width / width)
        return min(rows, HEAT_SIDE), HEAT_SIDE if columns > _NEARLY_WHOLE * HEAT_SIDE else columns

    def views(self, scene: Scene) -> Iterable[LookView]:
        usual = min(_MOST_BY_DEFAULT, _CROPS_A_PAGE + _CROPS_A_FURTHER_PAGE * (len(scene.sizes) - 1))
        for image, top, left in dict.fromkeys(islice(self.windows(scene), self.count or usual)):
            rows, columns = self.shape(scene, image)
            box = (left / HEAT_SIDE, top / HEAT_SIDE, (left + columns) / HEAT_SIDE, (top + rows) / HEAT_SIDE)
            yield LookView(image, box, scene.tile_tokens)

    def __str__(self) -> str:
        return type(self).__name__.lower() + (f":{self.count}" if self.count else "")


class Zoom(Crops):
    """Each next crop holds the most of what the model reads and no earlier crop holds."""

    needs_heat = True

    def windows(self, scene: Scene) -> Iterator[Window]:
        heat, shapes = np.array(scene.heat), [self.shape(scene, image) for image in range(len(scene.sizes))]
        while heat.any():
            sums = [sliding_window_view(own, shape).sum((2, 3)) for own, shape in zip(heat, shapes, strict=True)]
            image = int(np.argmax([each.max() for each in sums]))
            top, left = divmod(int(sums[image].argmax()), sums[image].shape[1])
            heat[image, top : top + shapes[image][0], left : left + shapes[image][1]] = 0
            yield image, top, left


class Anywhere(Crops):
    """At random, but the same for the same problem."""

    def shape(self, scene: Scene, image: int) -> tuple[int, int]:
        """As the control for a box that the model wrote, a crop has that box's size."""
        if not (view := called_view(scene.text)):
            return super().shape(scene, image)
        left, top, right, bottom = view.box
        return max(1, round(HEAT_SIDE * (bottom - top))), max(1, round(HEAT_SIDE * (right - left)))

    def windows(self, scene: Scene) -> Iterator[Window]:
        chance = Random(repr((scene.question, scene.sizes, scene.looks)))
        while True:
            rows, columns = self.shape(scene, image := chance.randrange(len(scene.sizes)))
            yield image, chance.randint(0, HEAT_SIDE - rows), chance.randint(0, HEAT_SIDE - columns)

    def __str__(self) -> str:
        return super().__str__().replace("anywhere", "random")


class Sweep(Crops):
    """The places that a model is taught to name, each half over the last."""

    width, height = 0.55, 0.25  # larger, since a model names a place less surely than its attention finds one

    def windows(self, scene: Scene) -> Iterator[Window]:
        for image in range(len(scene.sizes)):
            lengths = self.shape(scene, image)
            starts = ([*range(0, HEAT_SIDE - length, -(-length // 2)), HEAT_SIDE - length] for length in lengths)
            yield from product([image], *starts)


class Boxes(Crops):
    """Around the problem's own boxes: the best that any choice could do."""

    def windows(self, scene: Scene) -> Iterator[Window]:
        if not scene.boxes or any(view.image >= len(scene.sizes) for view in scene.boxes):
            raise InputError(
                "The problem has no usable `boxes`; give left, top, right and bottom in fractions of a page."
            )
        for view in scene.boxes:
            (rows, columns), (left, top, right, bottom) = self.shape(scene, view.image), view.box
            yield view.image, _centred(top, bottom, rows), _centred(left, right, columns)


def _centred(start: float, stop: float, length: int) -> int:
    return min(max(0, round(((start + stop) * HEAT_SIDE - length) / 2)), HEAT_SIDE - length)


@dataclass(frozen=True)
class Written(Selector):
    """The box that the model has just asked for. If it names no place that exists, it gets the first image whole."""

    def views(self, scene: Scene) -> Iterable[LookView]:
        view = called_view(scene.text)
        return [replace(view if view and view.image < len(scene.sizes) else LookView(0), budget=scene.tile_tokens)]

    def __str__(self) -> str:
        return "written"


@dataclass(frozen=True)
class Fixed(Selector):
    """The same boxes of the first image, whatever is asked."""

    boxes: Sequence[tuple[float, float, float, float]]
    starts_coarse = True

    def views(self, scene: Scene) -> Iterable[LookView]:
        return [LookView(0, box, scene.tile_tokens) for box in self.boxes]

    def __str__(self) -> str:
        return "fixed:" + "+".join("/".join(map(repr, box)) for box in self.boxes)

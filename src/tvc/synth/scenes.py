"""Kinds of picture, each a set of named numbers, with questions that read one more of them at every step."""

from abc import ABC, abstractmethod
from functools import cache
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

SIDE = 512  # one tile of the default model, so nothing is resized
_TREES = ["Oak", "Elm", "Ash", "Fir", "Yew", "Pine", "Lime", "Palm", "Teak", "Plum", "Pear", "Fig"]
_DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri"]
_COLOURS = {"blue": "#3f74b5", "orange": "#f08a24"}
_font = cache(ImageFont.load_default)


class Step(NamedTuple):
    instruction: str  # in the question
    reading: str  # in the trace, up to the digit that is read
    digit: int
    sign: int = 1
    box: tuple[float, ...] | None = None  # where it stands, if it needs a closer look


class Scene(ABC):
    noun: str
    side = SIDE

    @abstractmethod
    def __init__(self, chance: Random) -> None: ...

    @abstractmethod
    def draw(self, canvas: ImageDraw.ImageDraw) -> None: ...

    @abstractmethod
    def caption(self) -> str: ...

    @abstractmethod
    def steps(self, chance: Random, count: int) -> list[Step]:
        """No digit is read twice, so the text so far never holds the next one."""

    def question(self, steps: list[Step], join: bool) -> str:
        rest = ", ".join(f"append {step.instruction}" if join else _signed(step) for step in steps[1:])
        return f"Start with {steps[0].instruction}. Then {rest}. What is the {'number' if join else 'total'}?"

    def image(self) -> Image.Image:
        image = Image.new("RGB", (self.side, self.side), "white")
        self.draw(ImageDraw.Draw(image))
        return image


def _signed(step: Step) -> str:
    return f"{'add' if step.sign > 0 else 'subtract'} {step.instruction}"


def _write(canvas: ImageDraw.ImageDraw, x: float, y: float, text: object, size: int) -> None:
    canvas.text((x, y), str(text), "black", _font(size), anchor="mm")


def _with_signs(chance: Random, steps: list[Step]) -> list[Step]:
    """Some steps subtract, but the total never goes below zero."""
    signed, total = [], 0
    for step in steps:
        signed.append(step._replace(sign=-1 if step.digit <= total and chance.random() < 0.3 else 1))
        total += signed[-1].sign * step.digit
    return signed


class Chart(Scene):
    noun = "chart"

    def __init__(self, chance: Random) -> None:
        self.names = chance.sample(_TREES, 8)
        self.bars = {(name, colour): chance.randint(1, 9) for name in self.names for colour in _COLOURS}

    def draw(self, canvas: ImageDraw.ImageDraw) -> None:
        for index, ((name, colour), height) in enumerate(self.bars.items()):
            left, top = 64 * (index // 2) + 6 + 26 * (index % 2), 460 - 44 * height
            canvas.rectangle((left, top, left + 24, 460), _COLOURS[colour])
            _write(canvas, left + 12, top - 18, height, 30)
            _write(canvas, 64 * (index // 2) + 32, 484, name, 24)

    def caption(self) -> str:
        groups = (f"{name} {self.bars[name, 'blue']} and {self.bars[name, 'orange']}" for name in self.names)
        return f"The blue and orange bars are: {', '.join(groups)}."

    def steps(self, chance: Random, count: int) -> list[Step]:
        chosen = chance.sample(list(self.bars.items()), count)
        steps = [Step(f"{colour} {name}", f"The {colour} bar for {name} is", bar) for (name, colour), bar in chosen]
        return _with_signs(chance, steps)


class Table(Scene):
    noun = "table"

    def __init__(self, chance: Random) -> None:
        self.names = chance.sample(_TREES, 4)
        self.columns = sorted(chance.sample(_DAYS, 4), key=_DAYS.index)
        self.cells = {(name, day): chance.randint(1, 9) for name in self.names for day in self.columns}

    def draw(self, canvas: ImageDraw.ImageDraw) -> None:
        rows: list[list[object]] = [
            ["", *self.columns],
            *([name, *(self.cells[name, day] for day in self.columns)] for name in self.names),
        ]
        for row, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                left, top = 6 + 100 * column, 6 + 100 * row
                canvas.rectangle(
                    (left, top, left + 100, top + 100), "white" if row and column else "#dde6f0", "black", 2
                )
                _write(canvas, left + 50, top + 50, cell, 48 if row and column else 34)

    def caption(self) -> str:
        rows = (f"{name}: {', '.join(str(self.cells[name, day]) for day in self.columns)}." for name in self.names)
        return f"The columns are {', '.join(self.columns)}. {' '.join(rows)}"

    def steps(self, chance: Random, count: int) -> list[Step]:
        chosen = chance.sample(list(self.cells.items()), count)
        steps = [Step(f"{name} on {day}", f"The cell for {name} on {day} is", cell) for (name, day), cell in chosen]
        return _with_signs(chance, steps)


class Grid(Scene):
    noun = "grid"
    _MOVES = (("up", -1, 0), ("down", 1, 0), ("left", 0, -1), ("right", 0, 1))

    def __init__(self, chance: Random) -> None:
        self.cells = {(row, column): chance.randint(1, 9) for row in range(5) for column in range(5)}
        self.start = chance.choice(list(self.cells))

    def draw(self, canvas: ImageDraw.ImageDraw) -> None:
        for (row, column), digit in self.cells.items():
            left, top = 6 + 100 * column, 6 + 100 * row
            fill = "#ffd84d" if (row, column) == self.start else "white"
            canvas.rectangle((left, top, left + 100, top + 100), fill, "black", 2)
            _write(canvas, left + 50, top + 50, digit, 48)

    def caption(self) -> str:
        rows = (f"Row {row + 1}: {', '.join(str(self.cells[row, column]) for column in range(5))}." for row in range(5))
        return f"The yellow cell is in row {self.start[0] + 1}, column {self.start[1] + 1}. {' '.join(rows)}"

    def steps(self, chance: Random, count: int) -> list[Step]:
        path = [("", self.start)]
        while len(path) < count:
            (row, column), visited = path[-1][1], {cell for _, cell in path}
            moves = [(name, (row + down, column + right)) for name, down, right in self._MOVES]
            free = [move for move in moves if move[1] in self.cells and move[1] not in visited]
            path = [*path, chance.choice(free)] if free else path[:1]  # a dead end: walk again
        return [Step(move, self._reading(move, *cell), self.cells[cell]) for move, cell in path]

    def question(self, steps: list[Step], join: bool) -> str:
        moves = ", ".join(step.instruction for step in steps[1:])
        wanted = "number made by the digits" if join else "total"
        return f"Start on the yellow cell and move {moves}. What is the {wanted} of all the cells visited?"

    @staticmethod
    def _reading(move: str, row: int, column: int) -> str:
        arrival = f"Moving {move} reaches" if move else "The yellow cell is in"
        return f"{arrival} row {row + 1}, column {column + 1}, which is"


class Ledger(Scene):
    """One tile shows where each name stands, but not its code."""

    noun, side = "ledger", 4 * SIDE

    def __init__(self, chance: Random) -> None:
        self.codes = {name: chance.randint(10_000, 99_999) for name in chance.sample(_TREES, len(_TREES))}
        self.centres = {name: (512 + 1024 * (at % 2), 190 + 330 * (at // 2)) for at, name in enumerate(self.codes)}

    def draw(self, canvas: ImageDraw.ImageDraw) -> None:
        for name, (x, y) in self.centres.items():
            _write(canvas, x - 140, y, name, 96)
            _write(canvas, x + 140, y, self.codes[name], 22)

    def caption(self) -> str:
        return f"The codes are: {', '.join(f'{name} {code}' for name, code in self.codes.items())}."

    def steps(self, chance: Random, count: int) -> list[Step]:
        x, y = self.centres[name := chance.choice(list(self.codes))]
        box = tuple(round(edge / self.side, 4) for edge in (x - 260, y - 50, x + 190, y + 50))
        return [Step(name, f"The code beside {name} is", self.codes[name], box=box)]

    def question(self, steps: list[Step], join: bool) -> str:
        return f"What is the code beside {steps[0].instruction}?"


KINDS: dict[str, type[Scene]] = {kind.noun: kind for kind in (Chart, Table, Grid)}  # drawn in turn

"""Problems with their gold answers: all checked first, then read again one at a time."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from tvc.core.errors import InputError
from tvc.core.images import load_picture
from tvc.core.problem import Problem
from tvc.data.benchmarks import Benchmark, infer_benchmark
from tvc.data.image_cells import IMAGE_HEADERS, image_cells, read_image
from tvc.data.keys import ROLES, read_identity, read_key
from tvc.data.rows import Row
from tvc.data.source import Data, DataOptions, Source
from tvc.grading.choices import choices_in, right_letters
from tvc.grading.key import AnswerKey
from tvc.grading.values import plain_words

_FIGURE_LINK = re.compile(r"!\[[^\]\n]{0,200}\]\([^)\s]{0,2000}\)")


@dataclass(frozen=True)
class Item:
    id: str
    cluster: str
    question: str  # with its choices, as the model is asked
    instruction: str
    key: AnswerKey
    images: list[Any]
    row: Row

    def wording(self, prompt: str | None) -> str:
        """The benchmark's instruction gives way to a prompt that brings its own."""
        wanted = self.instruction and prompt in (None, "describe")
        return f"{self.question}\n{self.instruction}" if wanted else self.question

    def files(self) -> list[tuple[str, bytes]]:
        return [read_image(cell, self.row.source) for cell in self.images]

    def problem(self, prompt: str | None) -> Problem:
        """Reads and decodes the images, so it may raise `InputError`."""
        return Problem(self.wording(prompt), [load_picture(content, name) for name, content in self.files()])

    def fingerprint(self, prompt: str | None) -> str:
        """Changes with anything that the model would be shown."""
        files = [hashlib.sha256(content).hexdigest() for _, content in self.files()]
        return hashlib.sha256(repr((self.wording(prompt), files)).encode()).hexdigest()[:32]


class ProblemSet:
    def __init__(self, data: Data, options: DataOptions, needs_gold: bool = True, needs_images: bool = True) -> None:
        """Reads every row once, so that a bad one is named before any slow work."""
        self.limit, self._needs_gold = options.limit, needs_gold
        self.reading = {name: value for name, value in vars(options).items() if name != "limit"}
        self._source = Source(data, options, ROLES, usual_file="problems")
        self.name = self._source.name
        first = next(iter(self._source), None)
        if first is None:
            raise InputError(f"{self.name} has no rows; add problems to it.")
        self.benchmark: Benchmark = self._source.benchmark or infer_benchmark(first)
        self.metric = options.metric or self.benchmark.metric

        places: dict[str, str] = {}
        cluster_sizes: Counter[str] = Counter()
        has_image_column = False
        for item in self._items():
            if item.id in places:
                raise item.row.error(f"the id {item.id!r} is also on {places[item.id]}; make ids unique.")
            places[item.id] = item.row.place
            cluster_sizes[item.cluster] += 1
            has_image_column = has_image_column or not item.row.cells.keys().isdisjoint(IMAGE_HEADERS)
        if not places:
            raise InputError(f"{self.name} has no row that {self.benchmark.name} uses; try --benchmark custom.")
        if needs_images and not has_image_column:
            raise InputError(
                f"{self.name} has no image column (it has {', '.join(first.cells)}); "
                "name it with --columns image=HEADER, or say that there is none with --columns image=."
            )
        self._clusters: set[str] = set()
        self._count = 0
        for cluster, size in cluster_sizes.items():
            if self._count < (options.limit or len(places)):
                self._clusters.add(cluster)
                self._count += size

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        chosen = (item for item in self._items() if item.cluster in self._clusters)
        return (item for _, item in zip(range(self._count), chosen, strict=False))

    def _items(self) -> Iterator[Item]:
        for number, row in enumerate(self._source, 1):
            if not self.benchmark.skips(row):
                yield self._item(row, number)

    def _item(self, row: Row, number: int) -> Item:
        benchmark = self.benchmark
        key = read_key(row, benchmark, self.metric)
        question, instruction = _ask(row, benchmark, key)
        columns = f"its columns are {', '.join(row.cells)}"
        if not question:
            raise row.error(f"no question ({columns}); fill it in, or map a header with --columns question=HEADER.")
        if self._needs_gold and not key.golds:
            raise row.error(f"no answer ({columns}); fill it in, or map a header with --columns answer=HEADER.")
        if key.golds and key.choices and not right_letters(key):
            raise row.error(f"the answer {key.golds[0][:40]!r} is none of the choices; give its letter or its text.")
        images = image_cells(row)
        try:
            Problem(question, images)
        except InputError as error:
            raise row.error(str(error)) from None
        return Item(*read_identity(row, benchmark, number), question, instruction, key, images, row)


def _ask(row: Row, benchmark: Benchmark, key: AnswerKey) -> tuple[str, str]:
    """(question, instruction)."""
    if benchmark.ready_prompt and (ready := row.text(benchmark.ready_prompt)):
        return ready, ""
    if not key.question:
        return "", ""
    question = with_preamble(row, benchmark, key.question)
    listed = with_choices(question, key.choices)
    return listed, benchmark.choice_instruction if listed != question else benchmark.instruction


def with_preamble(row: Row, benchmark: Benchmark, question: str) -> str:
    preamble = row.text(*benchmark.preamble)
    return _FIGURE_LINK.sub("", "\n".join(filter(None, (preamble, question)))).strip()


def with_choices(question: str, choices: tuple[str, ...]) -> str:
    """The question with its options listed, unless it lists them itself."""
    listed = zip(ascii_uppercase, choices, choices_in(question), strict=False)
    # Labels alone may belong to something else, as in "Shop A: 5 kg. Shop B: 7 kg."
    same = any(choice == letter or plain_words(choice) in plain_words(text) for letter, choice, text in listed)
    if not choices or (same and len(choices_in(question)) == len(choices)):
        return question
    options = (f"({letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False) if choice)
    return "\n".join([question, "Choices:", *options])

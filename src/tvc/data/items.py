"""One problem with its gold answer, read from a row."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from more_itertools import flatten

from tvc.core.checks import is_box
from tvc.core.context import LookView
from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.problem import Problem, Turn
from tvc.core.prompts import word
from tvc.data.benchmarks import Benchmark
from tvc.data.examples import Example
from tvc.data.image_cells import find_image, image_cells, read_images
from tvc.data.keys import read_identity, read_key
from tvc.data.questions import offsets_as_asked, read_conversation, read_history, read_question
from tvc.data.rows import Row, as_count
from tvc.grading.choices import right_letters
from tvc.grading.key import AnswerKey, Metric

_SHORT_CELL = 200


@dataclass(frozen=True)
class Item:
    id: str
    cluster: str
    question: str  # with its choices, as the model is asked
    instruction: str
    key: AnswerKey
    images: list[Any]
    row: Row
    history: tuple[Turn, ...] = ()
    boxes: tuple[LookView, ...] = ()
    image_offsets: tuple[int, ...] = ()
    columns: dict[str, Any] = field(default_factory=dict)  # the row's short cells that tvc does not read
    has_unread_boxes: bool = False

    def wording(self, prompt: str | None) -> str:
        """The benchmark's instruction gives way to a prompt that brings its own."""
        wanted = self.instruction and prompt in (None, "describe")
        return f"{self.question}\n{self.instruction}" if wanted else self.question

    def files(self, prompt: str | None = None, fingerprint: str | None = None) -> list[list[tuple[str, bytes]]]:
        """For each image cell, its file or those of its folder."""
        files = [read_images(cell, self.row.source) for cell in self.images]
        if fingerprint and self._fingerprint(prompt, files) != fingerprint:
            raise InputError("Its image was changed while the job ran; run the command again.")
        return files

    def problem(self, prompt: str | None, fingerprint: str | None = None) -> Problem:
        """Reads and decodes the images, so it may raise `InputError`: also if they no longer give `fingerprint`."""
        cells = self.files(prompt, fingerprint)
        pages = [[page for name, content in files for page in load_pages(content, name)] for files in cells]
        return Problem(self.wording(prompt), self.images, self.history, self.image_offsets, self.boxes).loaded(pages)

    def example(self, prompt: str | None, response: str, system: str | None = None) -> Example:
        """With a response that was checked. Only `describe` rewords it: any other wording is `train`'s to choose."""
        question = word(self.wording(prompt), prompt if prompt == "describe" else None).message
        *history, asked = Problem(self.question, self.images, self.history, self.image_offsets).turns(question, system)
        return Example(
            id=self.id,
            question=question,
            images=tuple(find_image(cell, self.row.source) for cell in self.images),
            response=response,
            key=replace(self.key.strict(), choices=()),
            history=tuple(history),
            image_offsets=asked.image_offsets,
            caption=self.row.cells.get("caption", ""),
            verified=True,
        )

    def fingerprint(self, prompt: str | None) -> str:
        """Changes with anything that the model would be shown."""
        return self._fingerprint(prompt, self.files())

    def _fingerprint(self, prompt: str | None, files: list[list[tuple[str, bytes]]]) -> str:
        digests = [hashlib.sha256(content).hexdigest() for _, content in flatten(files)]
        places = [turn.image_offsets for turn in self.history] + [self.image_offsets]
        return hashlib.sha256(
            repr((self.wording(prompt), digests, *self.history, *filter(None, places))).encode()
        ).hexdigest()[:32]


def read_item(row: Row, number: int, benchmark: Benchmark, metric: Metric, further_columns: Sequence[str]) -> Item:
    if chat := read_conversation(row):
        row = replace(row, cells=row.cells | {"question": chat.question})
    key = read_key(row, benchmark, metric)
    question, instruction = read_question(row, benchmark, key)
    if not question:
        raise lacking(row, "question")
    if key.golds and key.choices and not right_letters(key):
        raise row.error(f"the answer {key.golds[0][:40]!r} is none of the choices; give its letter or its text.")
    images, history = (list(chat.images), chat.history) if chat else (image_cells(row), read_history(row))
    try:
        Problem(question, images, history)
    except InputError as error:
        raise row.error(str(error)) from None
    identifier, cluster = read_identity(row, benchmark, number, images if chat else ())
    caption, boxes = row.first("caption"), _boxes(row)
    return Item(
        id=identifier,
        cluster=cluster,
        question=question,
        instruction=instruction,
        key=key,
        images=images,
        row=replace(row, cells={"caption": caption} if isinstance(caption, str) else {}),
        history=history,
        boxes=boxes,
        image_offsets=offsets_as_asked(row, benchmark, chat) if chat else (),
        columns={name: row.cells[name] for name in further_columns if _is_short(row.cells.get(name))},
        has_unread_boxes=bool(row.items("boxes") and not boxes),
    )


def lacking(row: Row, role: str) -> InputError:
    return row.error(
        f"no {role} (its columns are {', '.join(row.cells)}); fill it in, or map a header with --columns {role}=HEADER."
    )


def _is_short(cell: Any) -> bool:
    return isinstance(cell, str | int | float) and len(str(cell)) <= _SHORT_CELL and cell == cell


def _boxes(row: Row) -> tuple[LookView, ...]:
    """None unless all are in fractions. Whatever needs them then says so."""
    try:
        cells = row.items("boxes")
        is_one_box = len(cells) == 4 and not isinstance(cells[0], list | tuple)
        boxes: list[Any] = [tuple(map(float, box)) for box in ([cells] if is_one_box else cells)]
        pages = [as_count(page) - 1 for page in row.items("box_pages")] or [0] * len(boxes)
        return tuple(map(LookView, pages, boxes)) if all(map(is_box, boxes)) and min(pages) >= 0 else ()
    except (TypeError, ValueError):
        return ()

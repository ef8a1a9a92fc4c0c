"""One problem with its gold answer, read from a row."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from more_itertools import flatten

from tvc.core.checks import is_box
from tvc.core.context import LookView
from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.messages import is_conversation, read_messages, source_of
from tvc.core.problem import ROLES as ROLES_IN_A_CHAT
from tvc.core.problem import Problem, Turn
from tvc.core.prompts import word
from tvc.data.benchmarks import Benchmark
from tvc.data.examples import Example
from tvc.data.image_cells import as_cell, find_image, image_cells, read_images
from tvc.data.keys import read_identity, read_key
from tvc.data.rows import Row, as_count
from tvc.grading.choices import choices_in, right_letters
from tvc.grading.key import AnswerKey, Metric
from tvc.grading.values import plain_words

_SHORT_CELL = 200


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
    if chat := _conversation(row):
        row = replace(row, cells=row.cells | {"question": chat.question})
    key = read_key(row, benchmark, metric)
    question, instruction = _ask(row, benchmark, key)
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
        image_offsets=_offsets_as_asked(row, benchmark, chat) if chat else (),
        columns={name: row.cells[name] for name in further_columns if _is_short(row.cells.get(name))},
        has_unread_boxes=bool(row.items("boxes") and not boxes),
    )


def lacking(row: Row, role: str) -> InputError:
    return row.error(
        f"no {role} (its columns are {', '.join(row.cells)}); fill it in, or map a header with --columns {role}=HEADER."
    )


def _is_short(cell: Any) -> bool:
    return isinstance(cell, str | int | float) and len(str(cell)) <= _SHORT_CELL and cell == cell


def _offsets_as_asked(row: Row, benchmark: Benchmark, chat: Problem) -> tuple[int, ...]:
    """Each image keeps its place in a question that was trimmed, and may have got a hint before it."""

    def length(text: str) -> int:
        return len(with_preamble(row, benchmark, row.as_text(text, "question")))

    return tuple(
        min(length(f"{before}.") - 1, length(chat.question)) if (before := chat.question[:offset]).strip() else 0
        for offset in chat.image_offsets
    )


def read_offsets(cells: Any, text: str) -> tuple[int, ...] | None:
    """Where images stand in the text, or None if these cannot be such places."""
    offsets: list[Any] = list(map(as_count, cells)) if isinstance(cells, list) else [None]
    is_inside = all(type(offset) is int and 0 <= offset <= len(text) for offset in offsets)
    return tuple(offsets) if is_inside and offsets == sorted(offsets) else None


def read_history(row: Row) -> tuple[Turn, ...]:
    """Earlier turns: each a `role`, its `text` or `content`, and how many of the `images` it shows."""
    turns = []
    for turn in row.items("history"):
        fields = dict(turn) if isinstance(turn, dict) else {}
        role, text, learnt = (
            fields.pop("role", None),
            fields.pop("text", fields.pop("content", None)),
            fields.pop("learnt", True),
        )
        images = as_count(fields.pop("images", None) or 0)
        offsets = read_offsets(fields.pop("image_offsets", None) or [], str(text))
        if (
            fields
            or offsets is None
            or len(offsets) not in (0, images)
            or type(images) is not int
            or images < 0
            or str(role).lower() not in ROLES_IN_A_CHAT
            or not isinstance(text, str)
        ):
            raise row.error(f"cannot read {str(turn)[:60]} in the history; give a role, a text and a count of images.")
        turns.append(Turn(str(role).lower(), text, images, offsets, learnt is not False))
    return tuple(turns)


def _conversation(row: Row) -> Problem | None:
    if not is_conversation(messages := row.items("messages")) or row.first("question"):
        return None
    try:
        return read_messages(messages, lambda part, name: [as_cell(each) for each in source_of(part, name)])
    except InputError as error:
        raise row.error(str(error)) from None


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

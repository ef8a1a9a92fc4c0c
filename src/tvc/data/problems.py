"""Problems with their gold answers: all checked first, and kept on disk as they were then."""

import hashlib
import pickle
import re
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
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
from tvc.data.benchmarks import Benchmark, infer_benchmark
from tvc.data.image_cells import IMAGE_HEADERS, as_cell, image_cells, read_images
from tvc.data.keys import GOLD_COLUMNS, KEY_COLUMNS, ROLES, read_identity, read_key
from tvc.data.rows import Row, as_count
from tvc.data.source import Data, DataOptions, Source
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

    def fingerprint(self, prompt: str | None) -> str:
        """Changes with anything that the model would be shown."""
        return self._fingerprint(prompt, self.files())

    def _fingerprint(self, prompt: str | None, files: list[list[tuple[str, bytes]]]) -> str:
        digests = [hashlib.sha256(content).hexdigest() for _, content in flatten(files)]
        places = [turn.image_offsets for turn in self.history] + [self.image_offsets]
        return hashlib.sha256(
            repr((self.wording(prompt), digests, *self.history, *filter(None, places))).encode()
        ).hexdigest()[:32]


class ProblemSet:
    def __init__(self, data: Data, options: DataOptions, needs_gold: bool = True, needs_images: bool = True) -> None:
        """Reads every row once, so that a bad one is named before any slow work."""
        self.limit, self._needs_gold = options.limit, needs_gold
        self.reading = {name: value for name, value in vars(options).items() if name != "limit"}
        self._source = Source(data, options, ROLES, usual_file="problems")
        self.name = self._source.name
        self._source.survey("answer")
        first = next(iter(self._source), None)
        if first is None:
            raise InputError(f"{self.name} has no rows; add problems to it.")
        self.benchmark: Benchmark = self._source.benchmark or infer_benchmark(first)
        headers = self._source.headers.keys()
        describes = "objects" in headers and headers.isdisjoint(GOLD_COLUMNS)
        self.metric: Metric = options.metric or ("objects" if describes else self.benchmark.metric)
        if self.metric == "objects" and "objects" not in headers:
            raise InputError(f"{self.name} has no `objects` column; list each picture's, or use another --metric.")
        self._objects: set[str] = set()

        own = (*self.benchmark.question, *self.benchmark.preamble, self.benchmark.ready_prompt)
        self.unused_columns = self._source.unused(
            *KEY_COLUMNS, *own, "history", "messages", "caption", "boxes", "box_pages", "objects"
        )
        self.used_columns = [name for name in self._source.headers if name and name not in self.unused_columns]
        places: dict[str, str] = {}
        cluster_sizes: Counter[str] = Counter()
        # Whatever happens to the file from now on, an id means the same problem.
        self._copy, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        for item in self._items():
            if item.id in places:
                raise item.row.error(f"the id {item.id!r} is also on {places[item.id]}; make ids unique.")
            places[item.id] = item.row.place
            cluster_sizes[_group(item)] += 1
            self._objects.update(item.key.objects)
            pickle.dump(item, self._copy)
        if not places:
            raise InputError(f"{self.name} has no row that {self.benchmark.name} uses; try --benchmark custom.")
        if needs_images and headers.isdisjoint((*IMAGE_HEADERS, "messages")):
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
        offset = given = 0
        while given < self._count:
            with self._lock:
                self._copy.seek(offset)
                item, offset = pickle.load(self._copy), self._copy.tell()
            if _group(item) in self._clusters:
                given += 1
                others = tuple(sorted(self._objects.union(item.key.other_objects).difference(item.key.objects)))
                yield replace(item, key=replace(item.key, other_objects=others)) if others else item

    def _items(self) -> Iterator[Item]:
        for number, row in enumerate(self._source, 1):
            if not self.benchmark.skips(row):
                yield self._item(row, number)

    def _item(self, row: Row, number: int) -> Item:
        benchmark = self.benchmark
        if chat := _conversation(row):
            row = replace(row, cells=row.cells | {"question": chat.question})
        key = read_key(row, benchmark, self.metric)
        question, instruction = _ask(row, benchmark, key)
        columns = f"its columns are {', '.join(row.cells)}"
        if not question:
            raise row.error(f"no question ({columns}); fill it in, or map a header with --columns question=HEADER.")
        if self._needs_gold and not key.golds and key.metric != "objects":
            raise row.error(f"no answer ({columns}); fill it in, or map a header with --columns answer=HEADER.")
        if key.golds and key.choices and not right_letters(key):
            raise row.error(f"the answer {key.golds[0][:40]!r} is none of the choices; give its letter or its text.")
        images, history = (list(chat.images), chat.history) if chat else (image_cells(row), read_history(row))
        try:
            Problem(question, images, history)
        except InputError as error:
            raise row.error(str(error)) from None
        own = {
            name: cell
            for name in self.unused_columns
            if isinstance(cell := row.cells.get(name), str | int | float)
            and len(str(cell)) <= _SHORT_CELL
            and cell == cell
        }
        kept = replace(row, cells={"caption": row.first("caption")} if isinstance(row.first("caption"), str) else {})
        identifier, cluster = read_identity(row, benchmark, number)
        if images and cluster == identifier and not benchmark.worst_case and not row.text("cluster"):
            # Questions about one image are not independent.
            cluster = f"image {hashlib.sha256(repr(images).encode()).hexdigest()[:12]}"
        boxes = _boxes(row)
        return Item(
            identifier,
            cluster,
            question,
            instruction,
            key,
            images,
            kept,
            history,
            boxes,
            chat.image_offsets if chat else (),
            own,
            bool(row.items("boxes") and not boxes),
        )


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
        if (
            fields
            or type(images) is not int
            or images < 0
            or str(role).lower() not in ROLES_IN_A_CHAT
            or not isinstance(text, str)
        ):
            raise row.error(f"cannot read {str(turn)[:60]} in the history; give a role, a text and a count of images.")
        turns.append(Turn(str(role).lower(), text, images, learnt=learnt is not False))
    return tuple(turns)


def _group(item: Item) -> str:
    """What `--limit` keeps together: a cluster that the data names."""
    return f"id {item.id}" if item.cluster.startswith("image ") else item.cluster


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

"""A worked example for training, and its stored form."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from more_itertools import chunked
from PIL import Image

from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.images import Box, Picture, is_pdf, load_picture
from tvc.core.problem import Turn
from tvc.core.storage import Record, replacing
from tvc.data.rows import Row
from tvc.grading.key import AnswerKey

FORMAT_VERSION = 2  # adds boxes, and turns that are not learnt; an example without either is still written as version 1
_WINDOW = 256


@dataclass(frozen=True)
class Revisit:
    """A look in a written response. The layout adds the bridge and the images, and then comes the caption."""

    text_offset: int
    caption: str = ""
    bridge: str | None = None  # None is the policy's; empty where the response holds its own
    image: int | None = None  # the page, from 0, and the place on it, if the look is a closer one
    box: Box | None = None


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    images: tuple[Path | bytes, ...]
    response: str
    key: AnswerKey
    looks: tuple[Revisit, ...] = ()
    history: tuple[Turn, ...] = ()  # before the question; it holds the images that the question does not
    caption: str = ""
    verified: bool = False
    finished: bool = True

    @property
    def names_places(self) -> bool:
        return any(look.box for look in self.looks)

    def to_record(self, folder: Path) -> Record:
        """Paths are relative to `folder`, into which images held in a table are written."""
        optional = {
            "answer": self.key.golds[0] if len(self.key.golds) == 1 else list(self.key.golds),
            "caption": self.caption,
            "history": [
                {"role": turn.role, "text": turn.text, "images": turn.images}
                | ({} if turn.learnt else {"learnt": False})
                for turn in self.history
            ],
            "verified": self.verified,
        }
        matching = {
            "metric": self.key.strict().metric,
            "precision": self.key.precision,
            "tolerance": self.key.tolerance,
        }
        return (
            {
                "format_version": 1
                if all(turn.learnt for turn in self.history) and not self.names_places
                else FORMAT_VERSION,
                "id": self.id,
                "question": self.question,
                "images": [store_image(image, folder) for image in self.images],
                "response": self.response,
                "looks": [
                    {name: value for name, value in vars(look).items() if value is not None} for look in self.looks
                ],
            }
            | {name: value for name, value in optional.items() if value}
            | {name: value for name, value in matching.items() if value not in (None, "math")}
        )


class BadExample(InputError):
    """A row that cannot be trained on. The others still can."""

    def __init__(self, reason: str, row: Row, cause: str) -> None:
        super().__init__(str(row.error(cause)))
        self.reason = reason


def store_image(image: Path | bytes, folder: Path) -> str:
    """The image's path from `folder`. One that is held in a table is written there."""
    if isinstance(image, bytes):
        kind = "pdf" if is_pdf(image) else (Image.open(io.BytesIO(image)).format or "").lower()
        path = folder / "images" / f"{hashlib.sha256(image).hexdigest()[:32]}.{kind}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path, binary=True) as file:
                file.write(image)
        image = path
    return Path(os.path.relpath(image.parent.resolve() / image.name, folder.resolve())).as_posix()


class Checked(NamedTuple):
    id: str
    example: Example | BadExample
    pictures: tuple[Picture, ...] | InputError


def with_pictures(rows: Iterable[tuple[str, Example | BadExample]], documents: bool = False) -> Iterator[list[Checked]]:
    """Window by window. Decoding is the only proof that an image can be trained on, and runs one window ahead.

    With `documents`, a question's image may have several pages.
    """

    @lru_cache(maxsize=65_536)
    def on_disk(path: Path) -> Picture:
        return replace(load_picture(path), content=path.absolute())

    def pages(image: Path | bytes, may_be_document: bool) -> list[Picture]:
        try:
            return [on_disk(image) if isinstance(image, Path) else load_picture(image)]
        except InputError:
            if not may_be_document:
                raise
            return load_pages(image)

    def check(row: tuple[str, Example | BadExample]) -> Checked:
        if isinstance(example := row[1], BadExample):
            return Checked(*row, example)
        try:
            earlier = sum(turn.images for turn in example.history)
            found = (pages(each, documents and index >= earlier) for index, each in enumerate(example.images))
            return Checked(*row, tuple(chain.from_iterable(found)))
        except InputError as error:
            return Checked(*row, error)

    with ThreadPoolExecutor() as pool:
        for ready, _ in pairwise(pool.map(check, window) for window in chain(chunked(rows, _WINDOW), [[]])):
            yield list(ready)

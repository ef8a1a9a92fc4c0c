"""A worked example for training, and its stored form."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tvc.core.errors import InputError
from tvc.core.images import Box, is_pdf
from tvc.core.problem import Turn
from tvc.core.storage import Record, replacing
from tvc.data.rows import Row
from tvc.grading.key import AnswerKey

# Version 2 adds boxes, images within a text and turns that are not learnt. Any other example is written as 1.
FORMAT_VERSION = 2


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
    image_offsets: tuple[int, ...] = ()  # as in a turn

    @property
    def names_places(self) -> bool:
        return any(look.box for look in self.looks)

    @property
    def _format_version(self) -> int:
        has_plain_history = all(turn.learnt and not any(turn.image_offsets) for turn in self.history)
        return 1 if has_plain_history and not (self.names_places or any(self.image_offsets)) else FORMAT_VERSION

    def to_record(self, folder: Path) -> Record:
        """Paths are relative to `folder`, into which images held in a table are written."""
        optional = {
            "answer": self.key.golds[0] if len(self.key.golds) == 1 else list(self.key.golds),
            "caption": self.caption,
            "history": [
                {"role": turn.role, "text": turn.text, "images": turn.images}
                | ({} if turn.learnt else {"learnt": False})
                | ({"image_offsets": turn.image_offsets} if any(turn.image_offsets) else {})
                for turn in self.history
            ],
            "verified": self.verified,
            "image_offsets": self.image_offsets * any(self.image_offsets),
        }
        matching = {
            "metric": self.key.strict().metric,
            "precision": self.key.precision,
            "tolerance": self.key.tolerance,
        }
        return (
            {
                "format_version": self._format_version,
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

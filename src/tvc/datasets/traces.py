"""Worked examples for training: our own `traces.jsonl`, rows with a `response`, and ShareGPT."""

import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from tvc.datasets.benchmarks import BENCHMARKS, CUSTOM
from tvc.datasets.image_cells import IMAGE_COLUMNS, find_image, image_cells
from tvc.datasets.keys import CHOICE_COLUMNS, GOLD_COLUMNS, ID_COLUMNS, read_key
from tvc.datasets.problems import with_choices
from tvc.datasets.responses import RESPONSE_COLUMNS
from tvc.datasets.rows import Row
from tvc.datasets.source import Data, DataOptions, Source
from tvc.errors import InputError
from tvc.grading.key import AnswerKey
from tvc.policy import Policy
from tvc.problem import Turn
from tvc.runs import FORMAT_VERSION, Record, replacing
from tvc.thinking import with_thinking

IMAGE_MARKER = "<image>"
_CONVERSATION_COLUMNS = ("conversations", "messages")
_ROLES = {
    "question": CUSTOM.question,
    "response": RESPONSE_COLUMNS,
    "answer": GOLD_COLUMNS,
    "image": IMAGE_COLUMNS,
    "images": IMAGE_COLUMNS,
    "id": ID_COLUMNS,
    "choices": CHOICE_COLUMNS,
    "caption": ("caption",),
    "conversations": _CONVERSATION_COLUMNS,
}
_SPEAKERS = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}


@dataclass(frozen=True)
class Revisit:
    """A look in a written response. The layout adds the bridge and the images, and then comes the caption."""

    text_offset: int
    caption: str = ""
    bridge: str | None = None  # None is the policy's; empty where the response holds its own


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

    def to_record(self, folder: Path) -> Record:
        """Paths are relative to `folder`, into which images held in a table are written."""
        optional = {
            "answer": self.key.golds[0] if len(self.key.golds) == 1 else list(self.key.golds),
            "caption": self.caption,
            "history": [{"role": turn.role, "text": turn.text, "images": turn.images} for turn in self.history],
            "verified": self.verified,
        }
        return {
            "format_version": FORMAT_VERSION,
            "id": self.id,
            "question": self.question,
            "images": [store_image(image, folder) for image in self.images],
            "response": self.response,
            "looks": [{name: value for name, value in vars(look).items() if value is not None} for look in self.looks],
        } | {name: value for name, value in optional.items() if value}


class BadExample(InputError):
    """A row that cannot be trained on. The others still can."""

    def __init__(self, reason: str, row: Row, cause: str) -> None:
        super().__init__(str(row.error(cause)))
        self.reason = reason


def store_image(image: Path | bytes, folder: Path) -> str:
    """The image's path from `folder`. One that is held in a table is written there."""
    if isinstance(image, bytes):
        kind = (Image.open(io.BytesIO(image)).format or "").lower()
        path = folder / "images" / f"{hashlib.sha256(image).hexdigest()[:32]}.{kind}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path, binary=True) as file:
                file.write(image)
        image = path
    return Path(os.path.relpath(image.parent.resolve() / image.name, folder.resolve())).as_posix()


def read_examples(data: Data, options: DataOptions) -> Iterator[tuple[str, Example | BadExample]]:
    """(id, the example or what is wrong with it). A folder without a `traces` file is read whole."""
    source = Source(data, options, _ROLES, usual_file="traces", whole_folder=True)
    for number, row in enumerate(source, 1):
        if options.limit and number > options.limit:
            return
        if isinstance(version := row.cells.get("format_version"), int) and version > FORMAT_VERSION:
            raise row.error("written by a newer tvc; upgrade tvc.")
        if number == 1 and row.cells.keys().isdisjoint((*RESPONSE_COLUMNS, *_CONVERSATION_COLUMNS)):
            raise row.error(f"no response (its columns are {', '.join(row.cells)}); map one with --columns response=X.")
        identifier = str(row.first(*ID_COLUMNS) if row.first(*ID_COLUMNS) is not None else number)
        try:
            benchmark = source.benchmark or BENCHMARKS.get(row.text("benchmark").lower(), CUSTOM)
            key = read_key(row, benchmark, options.metric)
            images = tuple(find_image(cell, row.source) for cell in image_cells(row))
            read = _from_sharegpt if row.first(*_CONVERSATION_COLUMNS) else _from_columns
            example: Example | BadExample = read(row, identifier, key, images)
        except BadExample as error:
            example = error
        except InputError as error:
            example = BadExample("malformed", row, str(error).removeprefix(str(row.error(""))))
        yield identifier, example


def _from_columns(row: Row, identifier: str, key: AnswerKey, images: tuple[Path | bytes, ...]) -> Example:
    ours = "format_version" in row.cells
    text = row.text(*RESPONSE_COLUMNS)
    response = (
        str(row.cells.get("response") or "")
        if ours
        else with_thinking(row.text("reasoning", "reasoning_content"), text)
    )
    if row.cells.keys().isdisjoint(CUSTOM.question):
        raise BadExample("malformed", row, "no question column; map one with --columns question=HEADER.")
    if not text or not (key.question or images):
        raise BadExample("malformed", row, "no response, or neither a question nor an image; fill it in.")
    try:
        looks = tuple(Revisit(**look) for look in row.items("looks")) if ours else ()
        history = tuple(Turn(**turn, image_offsets=()) for turn in row.items("history")) if ours else ()
    except TypeError as error:
        raise BadExample("malformed", row, f"its looks or history cannot be read ({error}); correct them.") from None
    if not _is_well_formed(looks, history, len(response), len(images)):
        raise BadExample("malformed", row, "its looks or history do not fit its text and images; correct them.")
    system = (Turn("system", row.text("system")),) if row.text("system") else ()
    return Example(
        id=identifier,
        question=with_choices(key.question, key.choices),
        images=images,
        response=response,
        key=key,
        looks=looks,
        history=system + history,
        caption=row.text("caption"),
        verified=row.cells.get("verified") is True,
        finished=row.text("finish_reason") in ("", "stop"),
    )


def _is_well_formed(looks: tuple[Revisit, ...], history: tuple[Turn, ...], characters: int, images: int) -> bool:
    offsets, shown = [look.text_offset for look in looks], [turn.images for turn in history]
    texts = [*(text for look in looks for text in (look.caption, look.bridge or "")), *(turn.text for turn in history)]
    return (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(number, int) and number >= 0 for number in offsets + shown)
        and sorted([*offsets, characters]) == [*offsets, characters]
        and sum(shown) <= images
        and all(turn.role in _SPEAKERS.values() for turn in history)
    )


def _without_markers(text: str) -> str:
    """Images go before the text. Where several stood inside it, their places keep a number."""
    first, *rest = text.split(IMAGE_MARKER)
    if len(rest) > 1 and any(between.strip() for between in rest[:-1]):
        return (first + "".join(f"[image {number}]{after}" for number, after in enumerate(rest, 1))).strip()
    return (first + "".join(rest)).strip()


def _from_sharegpt(row: Row, identifier: str, key: AnswerKey, images: tuple[Path | bytes, ...]) -> Example:
    spoken = [_spoken(row, message) for message in row.items(*_CONVERSATION_COLUMNS)]
    markers = sum(text.count(IMAGE_MARKER) for _, text in spoken)
    if markers != len(images):
        raise BadExample("image_markers", row, f"{markers} <image> markers but {len(images)} images; make them agree.")
    if [role for role, _ in spoken[-2:]] != ["user", "assistant"]:
        raise BadExample("malformed", row, "it does not end with a user's turn and an assistant's; complete it.")
    *earlier, (_, reply) = spoken
    turns = [Turn(role, _without_markers(text), text.count(IMAGE_MARKER)) for role, text in earlier]
    shown = images[: sum(turn.images for turn in turns)]
    again = images[len(shown) :]
    stretches = reply.split(IMAGE_MARKER * len(shown)) if again and shown else [reply]
    if any(turn.images and turn.role != "user" for turn in turns) or again != shown * (len(stretches) - 1):
        raise BadExample("unsupported", row, "an assistant's turn shows an image other than as a look back; remove it.")

    response, looks, usual = "", [], f"\n{Policy().bridge_text}"
    caption = row.text("caption")
    for index in range(len(stretches) - 1):
        stretch = stretches[index]
        response += stretch.removesuffix(usual)
        captioned = caption and stretches[index + 1].startswith(f"\n{caption}")  # as in our own export
        stretches[index + 1] = stretches[index + 1].removeprefix(f"\n{caption}" if captioned else "")
        looks.append(Revisit(len(response), caption if captioned else "", None if stretch.endswith(usual) else ""))
    response = response + stretches[-1] if looks else with_thinking("", reply)
    system = [Turn("system", row.text("system"))] if row.text("system") else []
    history = (*system, *turns[:-1])
    return Example(identifier, turns[-1].text, shown, response, key, tuple(looks), history, caption)


def _spoken(row: Row, message: Any) -> tuple[str, str]:
    fields = message if isinstance(message, dict) else {}
    speaker, text = (
        str(fields.get("from", fields.get("role"))).strip().lower(),
        fields.get("value", fields.get("content")),
    )
    if isinstance(text, list) and all(
        isinstance(part, dict) and part.get("type") in ("text", "image") for part in text
    ):
        text = "".join(IMAGE_MARKER if part["type"] == "image" else str(part.get("text") or "") for part in text)
    if speaker not in _SPEAKERS or not isinstance(text, str):
        raise BadExample("unsupported", row, f"the turn {str(message)[:60]!r} is not a user's or an assistant's text.")
    return _SPEAKERS[speaker], text

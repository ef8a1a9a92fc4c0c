"""Examples to and from ShareGPT, as LLaMA-Factory reads it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvc.core.errors import InputError
from tvc.core.messages import read_message, source_of
from tvc.core.problem import Turn
from tvc.core.storage import Record
from tvc.core.thinking import with_thinking
from tvc.data.examples import BadExample, Example, Revisit
from tvc.data.image_cells import as_cell, find_image
from tvc.data.rows import Row
from tvc.grading.key import AnswerKey
from tvc.policy import Policy

IMAGE_MARKER = "<image>"
CONVERSATION_COLUMNS = ("conversations", "messages")
FILE_NAME = "sharegpt.json"
DATASET_INFO = {
    "tvc": {
        "file_name": FILE_NAME,
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }
}
_SPEAKERS = {"user": "human", "assistant": "gpt", "system": "system"}
_ROLES = {speaker: role for role, speaker in _SPEAKERS.items()}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LOSS_FIELDS = ("loss", "weight", "train")  # ms-swift's, OpenAI's and Axolotl's
_BRIDGE = f"\n{Policy().bridge_text}"


class ShareGpt:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        markers = {*control_tokens, IMAGE_MARKER, "<video>", "<audio>"}
        self._marker_start = re.compile(f"(?={'|'.join(map(re.escape, markers))})(.)")

    def record(self, example: Example, image_paths: list[str]) -> Record:
        """Each look is its bridge, the images once more, and its caption."""
        reply, start = "", 0
        for look in example.looks:
            bridge = _BRIDGE if look.bridge is None else look.bridge
            reply += self._as_text(example.response[start : look.text_offset]) + bridge
            reply += IMAGE_MARKER * len(image_paths) + self._as_text(f"\n{look.caption}" if look.caption else "")
            start = look.text_offset
        with_question = len(image_paths) - sum(turn.images for turn in example.history)
        turns = [
            (_SPEAKERS[turn.role], IMAGE_MARKER.join(map(self._as_text, turn.around_images())))
            for turn in (*example.history, Turn("user", example.question, with_question, example.image_offsets))
        ]
        turns.append(("gpt", reply + self._as_text(example.response[start:])))
        conversation: list[Record] = [{"from": speaker, "value": text} for speaker, text in turns]
        for message, turn in zip(conversation, example.history, strict=False):
            message |= {} if turn.learnt else {"loss": False}
        images, caption = image_paths * (1 + len(example.looks)), example.looks[0].caption if example.looks else ""
        return {"id": example.id, "conversations": conversation, "images": images, "caption": self._as_text(caption)}

    def _as_text(self, text: str) -> str:
        """ShareGPT has no way to escape a marker, so a look-alike gets a space."""
        return self._marker_start.sub(r"\1 ", text) if "<" in text else text


def _without_markers(text: str) -> str:
    """Images go before the text. Where several stood inside it, their places keep a number."""
    first, *rest = text.split(IMAGE_MARKER)
    if len(rest) > 1 and any(between.strip() for between in rest[:-1]):
        return (first + "".join(f"[image {number}]{after}" for number, after in enumerate(rest, 1))).strip()
    return (first + "".join(rest)).strip()


def from_sharegpt(row: Row, identifier: str, key: AnswerKey, images: tuple[Path | bytes, ...]) -> Example:
    parts: list[tuple[Mapping[str, Any], str]] = []
    spoken = [_spoken(row, message, parts) for message in row.items(*CONVERSATION_COLUMNS)]
    held = (each for part, name in parts if part.get(part["type"]) is not None for each in source_of(part, name))
    images = images or tuple(find_image(as_cell(each), row.source) for each in held)
    markers = sum(turn.images for turn in spoken)
    if markers != len(images):
        raise BadExample("image_markers", row, f"{markers} <image> markers but {len(images)} images; make them agree.")
    if [turn.role for turn in spoken[-2:]] != ["user", "assistant"] or not spoken[-1].learnt:
        raise BadExample(
            "malformed", row, "it does not end with a user's turn and an assistant's to learn; complete it."
        )
    turns, reply = [replace(turn, text=_without_markers(turn.text)) for turn in spoken[:-1]], spoken[-1].text
    # Chat templates leave out the reasoning of earlier replies.
    if reasoning := next(filter(None, map(row.items(*CONVERSATION_COLUMNS)[-1].get, _REASONING_FIELDS)), None):
        reply = with_thinking(row.as_text(reasoning, "the reasoning"), reply)
    shown = images[: sum(turn.images for turn in turns)]
    again = images[len(shown) :]
    segments = reply.split(IMAGE_MARKER * len(shown)) if again and shown else [reply]
    if any(turn.images and turn.role != "user" for turn in turns) or again != shown * (len(segments) - 1):
        raise BadExample("unsupported", row, "an assistant's turn shows an image other than as a look back; remove it.")

    response, looks = "", []
    caption = row.text("caption")
    for index in range(len(segments) - 1):
        segment = segments[index]
        response += segment.removesuffix(_BRIDGE)
        captioned = caption and segments[index + 1].startswith(f"\n{caption}")  # as in our own export
        segments[index + 1] = segments[index + 1].removeprefix(f"\n{caption}" if captioned else "")
        looks.append(Revisit(len(response), caption if captioned else "", None if segment.endswith(_BRIDGE) else ""))
    response = response + segments[-1] if looks else with_thinking("", reply)
    return Example(identifier, turns[-1].text, shown, response, key, tuple(looks), tuple(turns[:-1]), caption)


def _spoken(row: Row, message: Any, parts: list[tuple[Mapping[str, Any], str]]) -> Turn:
    """With a marker for each image. The message's parts that stand for images are added to `parts`."""

    def load(part: Mapping[str, Any], name: str) -> list[None]:
        if part.get("type") != "image":
            source_of(part, name)  # refuses what is no image
        parts.append((part, name))
        return [None]

    fields = message if isinstance(message, dict) else {}
    speaker, content = str(fields.get("from", fields.get("role"))), fields.get("value", fields.get("content"))
    try:
        role = _ROLES.get(speaker.strip().lower(), speaker)
        turn, _ = read_message(fields | {"role": role, "content": content}, "a turn", load)
    except InputError as error:
        raise BadExample("unsupported", row, str(error)) from None
    if turn.role not in _SPEAKERS or content is None:
        raise BadExample("unsupported", row, f"the turn {str(message)[:60]!r} is not a user's or an assistant's text.")
    text = IMAGE_MARKER.join(turn.around_images())
    learnt = all(fields.get(name) not in (False, "false", "False") for name in _LOSS_FIELDS)
    return Turn(turn.role, text, text.count(IMAGE_MARKER), learnt=learnt)

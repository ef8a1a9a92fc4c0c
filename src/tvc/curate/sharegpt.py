"""Curated traces in ShareGPT form, as LLaMA-Factory reads it."""

import re
from collections.abc import Iterable

from tvc.datasets.traces import IMAGE_MARKER, Example
from tvc.policy import Policy
from tvc.runs import Record

FILE_NAME = "sharegpt.json"
DATASET_INFO = {
    "tvc": {
        "file_name": FILE_NAME,
        "formatting": "sharegpt",
        "columns": {"messages": "conversations", "images": "images"},
    }
}
_SPEAKERS = {"user": "human", "assistant": "gpt", "system": "system"}


class ShareGpt:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        markers = {*control_tokens, IMAGE_MARKER, "<video>", "<audio>"}
        self._marker_start = re.compile(f"(?={'|'.join(map(re.escape, markers))})(.)")

    def record(self, example: Example, image_paths: list[str]) -> Record:
        """Each look is its bridge, the images once more, and its caption."""
        reply, start = "", 0
        for look in example.looks:
            bridge = f"\n{Policy().bridge_text}" if look.bridge is None else look.bridge
            reply += self._as_text(example.response[start : look.text_offset]) + bridge
            reply += IMAGE_MARKER * len(image_paths) + self._as_text(f"\n{look.caption}" if look.caption else "")
            start = look.text_offset
        with_question = len(image_paths) - sum(turn.images for turn in example.history)
        turns = [
            (_SPEAKERS[turn.role], IMAGE_MARKER * turn.images + self._as_text(turn.text)) for turn in example.history
        ]
        turns.append(("human", IMAGE_MARKER * with_question + self._as_text(example.question)))
        turns.append(("gpt", reply + self._as_text(example.response[start:])))
        conversation = [{"from": speaker, "value": text} for speaker, text in turns]
        images, caption = image_paths * (1 + len(example.looks)), example.looks[0].caption if example.looks else ""
        return {"id": example.id, "conversations": conversation, "images": images, "caption": self._as_text(caption)}

    def _as_text(self, text: str) -> str:
        """ShareGPT has no way to escape a marker, so a look-alike gets a space."""
        return self._marker_start.sub(r"\1 ", text) if "<" in text else text

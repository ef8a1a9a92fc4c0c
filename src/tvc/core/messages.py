"""A conversation in OpenAI's form, as a problem."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvc.core.errors import InputError
from tvc.core.problem import Problem, Turn

Messages = Sequence[Mapping[str, Any]]
# Given a part of a message that is no text and a name for it, the images that it stands for.
Load = Callable[[Mapping[str, Any], str], Sequence[Any]]


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(each, Mapping) for each in given)


def source_of(part: Mapping[str, Any], name: str) -> list[Any]:
    """A `data:` URL as its bytes. Anything else, such as a path or a Pillow image, stays as it is."""
    source = part.get(str(part.get("type"))) if part.get("type") in ("image_url", "image", "file") else None
    if isinstance(source, Mapping):
        source = source.get("url") or source.get("file_data") or source.get("bytes") or source.get("path")
    if source is None:
        raise InputError(f"{name} holds no text, image or file; give a part of type text, image_url, image or file.")
    header, _, content = source.partition(",") if isinstance(source, str) else ("", "", "")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        return [source]
    try:
        return [base64.b64decode(content)]
    except ValueError:
        raise InputError(f"Image {name} is not valid base64; encode it again.") from None


def read_message(message: Mapping[str, Any], name: str, load: Load) -> tuple[Turn, list[Any]]:
    """The turn and its images, which keep their place in its text."""
    role, content = str(message.get("role")).strip().lower(), message.get("content") or ""
    text, images, offsets = "", list[Any](), list[int]()
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError(f"{name} calls a tool, which a model here never does; leave it out.")
    for place, part in enumerate(content if isinstance(content, list | tuple) else [content]):
        part = part if isinstance(part, Mapping) else {"type": "text", "text": part}
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            text += part["text"]
        else:
            images += (loaded := load(part, f"{name}.content[{place}]"))
            offsets += [len(text)] * len(loaded)
    return Turn("system" if role == "developer" else role, text, len(images), tuple(offsets) * any(offsets)), images


def read_messages(messages: Messages, load: Load = source_of) -> Problem:
    """An earlier reply's reasoning is left out, as chat templates do."""
    turns, images = list[Turn](), list[Any]()
    for index, message in enumerate(messages):
        turn, shown = read_message(message, f"messages[{index}]", load)
        if shown and turn.role != "user":
            raise InputError(f"messages[{index}] holds an image, which only a user's message may.")
        turns.append(turn)
        images += shown
    if turns[-1].role != "user":
        raise InputError("The last message must be the user's; a reply cannot be begun for the model.")
    return Problem(turns[-1].text, images, turns[:-1], turns[-1].image_offsets)

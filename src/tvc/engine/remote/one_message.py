"""Continuing a reply on a stock chat route: all that follows the system prompt goes in one user message.

A template would trim an assistant's half-written thought, or drop its image. It leaves a user's message alone.
"""

import re
from collections.abc import Iterator

from tvc.core.context import Context
from tvc.core.errors import InputError
from tvc.core.problem import Turn
from tvc.core.storage import Record
from tvc.engine.remote.tokens import check_survives_as_text, unexpanded
from tvc.models.family import Family

_SYSTEM, _USER = "\ue000", "\ue001"  # stand-ins, from the characters for private use


def as_one_message(family: Family, context: Context, images: Iterator[Record]) -> Record:
    """The fields of a chat request whose prompt is `context`. `images` are the content parts of its views."""
    ids = unexpanded(family, context)
    check_survives_as_text(family, ids, "a vLLM without --enable-scale-out")
    system, rest = _split_off_opening(family, family.chat.tokenizer.decode(ids))
    first, *texts = rest.split(family.image_markup)
    content = [{"type": "text", "text": first}] if first else []
    for text in texts:
        content += [next(images), *[{"type": "text", "text": text}] * bool(text)]
    if content[-1]["type"] != "text":  # the prompt is cut after the last text
        content.append({"type": "text", "text": ""})
    messages = [{"role": "system", "content": text} for text in system] + [{"role": "user", "content": content}]
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _split_off_opening(family: Family, markup: str) -> tuple[list[str], str]:
    """(the system prompt, if the template does not add it by itself; all from the user's first word or image on)."""
    for system in ([], [Turn("system", _SYSTEM)]):
        for images, start in ((1, family.image_markup), (0, _USER)):
            opening = family.chat.opening([*system, Turn("user", _USER, images)]).partition(start)[0]
            pattern = re.escape(opening).replace(_SYSTEM, "(.*?)") + f"(?={re.escape(start)})" * images
            if found := re.match(pattern, markup, re.DOTALL):
                return list(found.groups()), markup[found.end() :]
    raise InputError("This conversation cannot go to vLLM as one message; start it with --enable-scale-out.")

"""Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, with which a model's text could drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result), flush=True)

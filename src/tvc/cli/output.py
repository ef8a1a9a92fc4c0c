"""Results go to standard output, and everything else to standard error."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, with which a model's text could drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """The first column may wrap; figures never do."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    figures = (Column(title, justify="right", no_wrap=True) for title in header[1:])
    table = Table(Column(header[0], overflow="fold", min_width=12), *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result), flush=True)

"""A row of any table, with its columns under our names and its place for error messages."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from tvc.core.errors import InputError, unknown


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip("\ufeff \t\r\n\xa0").casefold())


def parse_columns(columns: str | Mapping[str, str] | None, roles: Collection[str]) -> dict[str, str]:
    """`question=Frage,answer=Antwort` as {our name: the file's header}."""
    if isinstance(columns, str):
        pairs = [pair.partition("=") for pair in re.split(r",(?=[^,]*=)", columns)]
        if not all(equals for _, equals, _ in pairs):
            raise InputError(f"Cannot read --columns {columns[:80]!r}; write it as question=HEADER,answer=HEADER.")
        columns = {role: header for role, _, header in pairs}
    mapping = {}
    for role, header in ((column_name(role), column_name(header)) for role, header in (columns or {}).items()):
        if role not in roles and header in roles:
            role, header = header, role
        if role not in roles:
            raise unknown("column role", role, roles)
        mapping[role] = header
    return mapping


class DateWithoutYear(str):
    """What a spreadsheet makes of 1/2, 3-4 or 2 Jan. Which of them was typed is lost."""


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    source: Path
    place: str  # "line 7"
    decimal_commas: bool = False  # whether its file's numbers may have them
    beside_pictures: bool = False  # from a workbook into which some were pasted

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}, {self.place}: {cause}")

    def first(self, *columns: str) -> Any:
        """The first of these cells that holds anything. Only an empty cell is absent: "None" and "NA" are text."""
        for column in columns:
            value = self.cells.get(column)
            if not is_empty(value):
                return value
        return None

    def text(self, *columns: str) -> str:
        return self.as_text(self.first(*columns), columns[0])

    def as_text(self, value: Any, column: str) -> str:
        if isinstance(value, dict | list | bytes):
            raise self.error(f"{column} holds a {type(value).__name__}; it must be text or a number.")
        if isinstance(value, DateWithoutYear):
            raise self.error(f"{column} was turned into the date {value}; format the cell as text, and type it again.")
        if isinstance(value, float):
            return format(Decimal(f"{value:.15g}"), "f")
        return "" if value is None else str(value).replace("\r\n", "\n").strip()

    def items(self, *columns: str) -> list[Any]:
        """A cell as a list: a real one, or one written out as JSON or Python."""
        value = self.first(*columns)
        if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
            for parse in (json.loads, ast.literal_eval):
                try:
                    return list(parse(value.strip()))
                except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    continue
        return value if isinstance(value, list) else [] if value is None else [value]

    def number(self, column: str) -> float | None:
        """A number of at least zero. Of several, separated by commas, the largest."""
        text = self.text(column)
        if column != "error" and re.fullmatch(r"\d+,\d+", text):  # a decimal comma; OlympiadBench's errors are lists
            text = text.replace(",", ".")
        try:
            numbers = [float(part) for part in text.split(",") if part.strip()]
        except ValueError:
            numbers = [-1]
        if not all(0 <= number < 1e300 for number in numbers):
            raise self.error(f"{column} is {text[:40]!r}; give a number of at least 0, or leave it empty.")
        return max(numbers, default=None)


def is_empty(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def as_count(value: Any) -> Any:
    """Tools that pass records through a table write 12 as 12.0 or as "12". Anything else is left as it is."""
    count = re.fullmatch(r"([0-9]{1,12})(?:\.0+)?", str(value))
    return int(count[1]) if count else value

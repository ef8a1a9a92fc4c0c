"""Text files, a bounded line at a time."""

import codecs
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tvc.core.errors import InputError

MAX_ROW_CHARACTERS = 64 * 2**20


def table_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def too_long(path: Path, place: str) -> InputError:
    return InputError(f"{path}, {place}: over the limit of 64 Mi characters; give images as files.")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        marked = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return opener(path, "rt", encoding=encoding or marked)


def read_lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {number}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: holds a NUL character; save the file as UTF-8 text.")
        yield line

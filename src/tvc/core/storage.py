"""Files that stay whole, whenever a job is killed."""

import errno
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tvc.core.errors import InputError

Record = dict[str, Any]


def json_line(record: Record) -> str:
    return json.dumps(record) + "\n"  # ASCII, so that no reader finds a line break inside it


@contextmanager
def replacing(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    """Write a file so that a reader sees all of the old one or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") if binary else partial.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Journal:
    """An append-only JSONL file. Records stay on disk and are found by their offset. Threads may append."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        with path.open("a+b") as file:
            file.seek(0)
            whole = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(whole)  # a kill can leave half a line, which would spoil the next

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield offset, json.loads(line)
                except ValueError:
                    raise InputError(f"{self.path}, line {number} is damaged; delete that line to redo it.") from None
                offset += len(line)

    def append(self, record: Record) -> int:
        line = json_line(record).encode()
        with self._lock, self.path.open("ab", buffering=0) as file:
            offset = file.tell()
            if file.write(line) != len(line):  # a full disk; the next record must not follow half of this one
                file.truncate(offset)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
        return offset

    def read(self, offset: int) -> Record:
        with self.path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

"""Reading JSONL, JSON, CSV, TSV, XLSX and Parquet a row at a time."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from tvc.core.errors import InputError, first_line
from tvc.data.formats.json_rows import json_rows
from tvc.data.formats.lines import MAX_ROW_CHARACTERS, open_text, table_suffix, too_long
from tvc.data.formats.sheets import delimited_rows, workbook_rows
from tvc.data.rows import Row, column_name

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")


def read_rows(path: Path, headers: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """The rows that hold anything. A header row is recognised by `headers`, so a title may stand above it."""
    suffix = table_suffix(path)
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell what kind of file {path} is; save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix == ".xlsx":
            yield from workbook_rows(path, headers)
        else:
            with open_text(path, encoding) as file:
                yield from json_rows(path, file) if "json" in suffix else delimited_rows(path, file, headers)
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text; save it as UTF-8, or name its encoding (--encoding cp1252)."
        ) from None
    except (OSError, EOFError, ValueError, LookupError, SyntaxError, BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {cause}; check the path and the file.") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > max(1, group.num_rows) * MAX_ROW_CHARACTERS:
                raise too_long(path, "its average row")
        yield from arrow_rows(path, file.iter_batches(batch_size=32))


def arrow_rows(source: Path, batches: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
        yield Row({column_name(name): value for name, value in record.items()}, source, f"row {number}")

"""Reading JSONL, JSON, CSV, TSV, XLSX and Parquet a row at a time."""

import codecs
import csv
import datetime
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from tvc.datasets.rows import Row, column_name, is_empty
from tvc.errors import InputError, first_line

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
MAX_ROW_CHARACTERS = 64 * 2**20
_WHOLE_JSON_CHARACTERS = 128 * 2**20
_HEADER_WITHIN_ROWS = 30
_DELIMITERS = ",\t;|"


def table_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, headers: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """The rows that hold anything. A header row is recognised by `headers`, so a title may stand above it."""
    suffix = table_suffix(path)
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell what kind of file {path} is; save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix == ".xlsx":
            yield from _workbook_rows(path, headers)
        else:
            with _open_text(path, encoding) as file:
                yield from _json_rows(path, file) if "json" in suffix else _delimited_rows(path, file, headers)
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text; save it as UTF-8, or name its encoding (--encoding cp1252)."
        ) from None
    except (OSError, EOFError, ValueError, LookupError, SyntaxError, BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {cause}; check the path and the file.") from error


def _open_text(path: Path, encoding: str | None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        marked = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    return opener(path, "rt", encoding=encoding or marked)


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: over the limit of 64 Mi characters; give images as files.")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: holds a NUL character; save the file as UTF-8 text.")
        yield line


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text, parse_float=str)  # as written: 0.50 has two decimals
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}); correct it.") from None
    except RecursionError:
        raise InputError(f"{path}, line {first_line_number}: JSON nested too deeply; flatten it.") from None


def _json_rows(path: Path, file: IO[str]) -> Iterator[Row]:
    records: Iterable[tuple[str, Any]]
    if _has_a_record_a_line(path, file):
        lines = ((number, line.strip("\ufeff \t\n")) for number, line in enumerate(_lines(path, file), 1))
        records = ((f"line {number}", _parse_json(line, path, number)) for number, line in lines if line)
    elif len(text := file.read(_WHOLE_JSON_CHARACTERS + 1)) > _WHOLE_JSON_CHARACTERS:
        records = _long_json_list(path, text, file)
    else:
        records = ((f"record {index}", each) for index, each in enumerate(_records(_parse_json(text, path, 1)), 1))
    for place, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place}: expected an object with named fields, not {str(record)[:40]!r}.")
        if not all(map(is_empty, record.values())):
            yield Row({column_name(name): value for name, value in record.items()}, path, place)


def _long_json_list(path: Path, opening: str, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """A ShareGPT file of gigabytes is one list, which must not be held in memory."""
    import ijson

    if not opening.lstrip().startswith("["):
        raise InputError(f"{path} is over 128 Mi characters and is not a list of records; save it as JSONL.")
    records, number = ijson.sendable_list(), 0
    parser = ijson.items_coro(records, "item")
    pieces = (opening[start : start + 2**20] for start in range(0, len(opening), 2**20))
    try:
        for piece in chain(pieces, iter(lambda: file.read(2**20), "")):
            parser.send(piece.encode())
            yield from ((f"record {index}", record) for index, record in enumerate(records, number + 1))
            number += len(records)
            records.clear()
        parser.close()
    except ijson.JSONError as error:
        raise InputError(f"{path}, after record {number}: not valid JSON ({first_line(error)}); correct it.") from None


def _has_a_record_a_line(path: Path, file: IO[str]) -> bool:
    """By the content, since each of .json and .jsonl is often given to the other."""
    lines = list(
        islice(filter(None, (line.strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))), 2)
    )
    file.seek(0)
    if not lines or lines[0].startswith("[") or lines[0] == "{":
        return not lines
    return table_suffix(path) != ".json" or (len(lines) > 1 and lines[0].endswith("}") and lines[1].startswith("{"))


def _records(document: Any) -> list[Any]:
    """A list of records, records under their ids, a list under one key, or a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if all(isinstance(value, dict) for value in document.values()):
        return [{"id": name} | record for name, record in document.items()]
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 else [document]


def _delimited_rows(path: Path, file: IO[str], headers: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(path, file)
    opening = list(islice(lines, _HEADER_WITHIN_ROWS))
    splits = [
        (delimiter, index, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(opening)
        for delimiter in _DELIMITERS
    ]
    delimiter, skipped, _ = splits[_find_header(path, [cells for *_, cells in splits], headers)]
    reader = csv.reader(chain(opening[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)

    def numbered() -> Iterator[tuple[str, list[str]]]:
        start = skipped + 1
        try:
            for cells in reader:
                yield f"line {start}", cells
                start = skipped + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path}, line {start}: {error}; close its quotes, and double those in a cell.") from None

    yield from _under_header(path, numbered(), semicolons=delimiter == ";")


def _find_header(path: Path, candidates: list[list[Any]], headers: Collection[str]) -> int:
    """The first candidate with the most known names."""
    known = [len({column_name(str(cell)) for cell in cells} & set(headers)) for cells in candidates]
    if not candidates:
        raise InputError(f"{path} is empty; give a file with a header and rows.")
    if not max(known):
        found = ", ".join(str(cell)[:20] for cell in max(candidates[:4], key=len)[:12] if cell)
        raise InputError(f"{path} has no header that is known (it starts: {found}); map yours with --columns.")
    return known.index(max(known))


def _under_header(path: Path, rows: Iterator[tuple[str, list[Any]]], semicolons: bool = False) -> Iterator[Row]:
    place, header = next(rows)
    names = [column_name(str(cell or "")) for cell in header]
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path}, {place}: the column {repeated!r} appears twice; rename one.")
    for place, cells in rows:
        if not all(map(is_empty, cells[len(names) :])):
            raise InputError(
                f"{path}, {place}: more cells than the header's {len(names)}; quote cells with separators."
            )
        repeats_header = cells[: len(names)] == header
        if not all(map(is_empty, cells)) and not repeats_header:
            yield Row(dict.fromkeys(names) | dict(zip(names, cells, strict=False)), path, place, semicolons)


def _workbook_rows(path: Path, headers: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    with path.open("rb") as file:
        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
        candidates = []
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state a size that is too small
            opening = enumerate(sheet.iter_rows(max_row=_HEADER_WITHIN_ROWS, values_only=True), 1)
            candidates += [(sheet, number, list(cells)) for number, cells in opening]
        sheet, start, header = candidates[_find_header(path, [cells for *_, cells in candidates], headers)]
        if twin := next((other for other, _, cells in candidates if other is not sheet and cells == header), None):
            raise InputError(f"{path} has problems on both {sheet.title!r} and {twin.title!r}; keep one sheet.")
        rows = enumerate(sheet.iter_rows(min_row=start), start)
        yield from _under_header(path, ((f"row {number}", list(map(_shown, cells))) for number, cells in rows))


def _shown(cell: Any) -> Any:
    """A spreadsheet cell as its author saw it."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _formatted(value, cell.number_format or "")
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return value


def _formatted(value: float, number_format: str) -> float | str:
    """A typed number keeps all its digits. One that a formula left endless is rounded as it is shown."""
    codes = re.sub(r'"[^"]*"|\\.|\[[^]]*\]', "", number_format).partition(";")[0]
    number = (Decimal(f"{value:.15g}") * (100 if "%" in codes else 1)).normalize()
    digits = re.fullmatch(r"[^0E/]*0+(?:\.(0+))?[^0#E/]*", codes)
    if digits and value % 1 and len(number.as_tuple().digits) >= 14:
        number = round(number, len(digits[1] or ""))
    elif "%" not in number_format:
        return value
    return f"{number:f}{'%' * ('%' in number_format)}"


def _parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from arrow_rows(path, file.iter_batches(batch_size=32))


def arrow_rows(source: Path, batches: Iterable[Any]) -> Iterator[Row]:
    for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
        yield Row({column_name(name): value for name, value in record.items()}, source, f"row {number}")

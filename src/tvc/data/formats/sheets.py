"""The rows under a header, in CSV, TSV and XLSX."""

import csv
import datetime
import re
from collections import Counter
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from tvc.core.errors import InputError
from tvc.data.formats.lines import MAX_ROW_CHARACTERS, read_lines, too_long
from tvc.data.rows import Row, column_name, is_empty

_HEADER_WITHIN_ROWS = 30
_DELIMITERS = ",\t;|"
_WORKBOOK_BYTES = 512 * 2**20


def delimited_rows(path: Path, file: IO[str], headers: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, file)
    opening = list(islice(lines, _HEADER_WITHIN_ROWS))
    splits = [
        (delimiter, index, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(opening)
        for delimiter in _DELIMITERS
    ]
    delimiter, skipped, _ = splits[_find_header(path, [cells for *_, cells in splits], headers)]
    start, characters = skipped + 1, 0  # of the row that is being read, which may have many lines

    def counted(line: str) -> str:
        nonlocal characters
        if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
            raise too_long(path, f"line {start} and those that its quotes take in")
        return line

    def numbered() -> Iterator[tuple[str, list[str]]]:
        nonlocal start, characters
        rest = map(counted, chain(opening[skipped:], lines))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield f"line {start}", cells
                start, characters = skipped + reader.line_num + 1, 0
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
    if repeated := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise InputError(f"{path}, {place}: the column {repeated!r} appears twice; rename one.")
    for place, cells in rows:
        if not all(map(is_empty, cells[len(names) :])):
            raise InputError(
                f"{path}, {place}: more cells than the header's {len(names)}; quote cells with separators."
            )
        repeats_header = cells[: len(names)] == header
        if not all(map(is_empty, cells)) and not repeats_header:
            yield Row(dict.fromkeys(names) | dict(zip(names, cells, strict=False)), path, place, semicolons)


def workbook_rows(path: Path, headers: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    with path.open("rb") as file:
        if sum(part.file_size for part in ZipFile(file).infolist() if part.filename.endswith(".xml")) > _WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 512 MiB of text; save it as CSV.")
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

"""The rows under a header, in CSV, TSV and XLSX."""

import csv
import datetime
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from tvc.core.errors import InputError
from tvc.data.formats.lines import MAX_ROW_CHARACTERS, read_lines, too_long
from tvc.data.rows import DateWithoutYear, Row, column_name, is_empty

_HEADER_WITHIN_ROWS = 30
_DELIMITERS = ",\t;|"
_WORKBOOK_BYTES = 512 * 2**20
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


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

    yield from _under_header(path, numbered(), decimal_commas=delimiter == ";")


def _count_known(cells: list[Any], headers: Collection[str]) -> int:
    return len({column_name(str(cell)) for cell in cells} & set(headers))


def _find_header(path: Path, candidates: list[list[Any]], headers: Collection[str]) -> int:
    """The first candidate with the most known names."""
    known = [_count_known(cells, headers) for cells in candidates]
    if not candidates:
        raise InputError(f"{path} is empty; give a file with a header and rows.")
    if not max(known):
        found = ", ".join(str(cell)[:20] for cell in max(candidates[:4], key=len)[:12] if cell)
        raise InputError(f"{path} has no header that is known (it starts: {found}); map yours with --columns.")
    return known.index(max(known))


def _under_header(path: Path, rows: Iterator[tuple[str, list[Any]]], **about: bool) -> Iterator[Row]:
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
            yield Row(dict.fromkeys(names) | dict(zip(names, cells, strict=False)), path, place, **about)


def workbook_rows(path: Path, headers: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    with path.open("rb") as file:
        archive = ZipFile(file)
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > _WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of 512 MiB of text; save it as CSV.")
        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
        candidates = []
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers state a size that is too small
            opening = enumerate(sheet.iter_rows(max_row=_HEADER_WITHIN_ROWS, values_only=True), 1)
            candidates += [(sheet, number, list(cells)) for number, cells in opening]
        sheet, start, header = candidates[_find_header(path, [cells for *_, cells in candidates], headers)]
        least = min(2, _count_known(header, headers))
        tables = (
            other for other, _, cells in candidates if other is not sheet and _count_known(cells, headers) >= least
        )
        if twin := next(tables, None):
            raise InputError(f"{path} has problems on both {sheet.title!r} and {twin.title!r}; keep one sheet.")
        rows = enumerate(sheet.iter_rows(min_row=start), start)
        merged = _MERGED.findall(archive.read(sheet._worksheet_path))
        pasted = any(name.startswith("xl/media/") for name in archive.namelist())
        yield from _under_header(path, _filled_down(rows, merged, start), beside_pictures=pasted)


def _filled_down(
    rows: Iterator[tuple[int, Any]], merged: list[bytes], header_row: int
) -> Iterator[tuple[str, list[Any]]]:
    """A cell that was merged over several rows holds for each."""
    from openpyxl.utils import range_boundaries

    starts, running = defaultdict(list), dict[int, tuple[int, Any]]()
    for column, top, _, bottom in (range_boundaries(cells.decode()) for cells in merged):
        starts[top].append((column - 1, bottom))
    for number, cells in rows:
        values = dict(enumerate(map(_shown, cells)))
        running |= {column: (bottom, values.get(column)) for column, bottom in starts[number] if number > header_row}
        if not all(map(is_empty, values.values())):
            values |= {column: value for column, (bottom, value) in running.items() if number <= bottom}
        yield f"row {number}", [values.get(column) for column in range(max(values, default=-1) + 1)]


def _shown(cell: Any) -> Any:
    """A cell's value, in the form in which its author saw it. A number keeps all its digits."""
    value, form = cell.value, cell.number_format or ""
    codes = re.sub(r'"[^"]*"|\\.|\[[^]]*\]', "", form).partition(";")[0].lower()
    if isinstance(value, int | float) and "%" in form:
        return f"{(Decimal(f'{value:.15g}') * (100 if '%' in codes else 1)).normalize():f}%"
    if isinstance(value, int) and re.fullmatch("00+", codes):  # an identifier
        return str(value).zfill(len(codes))
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return (
            DateWithoutYear(f"{value:%d %b}")
            if "y" not in codes
            else value.date()
            if "d" in codes
            else f"{value:%b-%y}"
        )
    return value

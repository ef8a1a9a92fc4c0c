"""Where rows come from: a file, a folder, the hub or the caller's own list."""

import codecs
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from more_itertools import collapse

from tvc.core.checks import check_choices, check_count
from tvc.core.errors import InputError, first_line
from tvc.data.benchmarks import BENCHMARKS, Benchmark, Hub, benchmark_named, infer_benchmark
from tvc.data.formats.lines import table_suffix
from tvc.data.formats.tables import SUFFIXES, arrow_rows, read_rows
from tvc.data.image_cells import as_cell
from tvc.data.keys import GOLD_COLUMNS
from tvc.data.rows import Row, column_name, parse_columns
from tvc.grading.key import Metric
from tvc.grading.values import DECIMAL_COMMA

DataPath = str | os.PathLike[str]
Data = DataPath | Iterable[Mapping[str, Any]]

_NUMBERED_IMAGE = re.compile(r"^(?:image|img)(?:_path)?_?0?(\d\d?)(?:_path)?$")
_OPTION = re.compile(r"^(?:option|choice)_?\(?([a-rt-z])\)?$")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How a table is read and graded.

    Attributes:
        benchmark: Whose columns, prompt and metric to use. The default is inferred from the columns where that
            is certain, and is otherwise `custom`.
        metric: How answers are matched. The default is the benchmark's, or `math`.
        columns: Your headers, as in `question=Frage,answer=Antwort`.
        encoding: Of a text file that is not UTF-8 or UTF-16, such as `cp1252`.
        limit: Take only the first problems. Variants of one seed stay together.
    """

    benchmark: str | None = None
    metric: Metric | None = None
    columns: str | None = None
    encoding: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("limit", self.limit, 1)
        if self.benchmark:
            benchmark_named(self.benchmark)
        check_choices(self)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"Unknown encoding {self.encoding!r}; give one such as cp1252 or gb18030.") from None


class Source:
    """Rows that can be read again and again. `roles` gives, for each of our columns, the headers that mean it."""

    def __init__(
        self,
        data: Data,
        options: DataOptions,
        roles: Mapping[str, Collection[str]],
        usual_file: str,
        whole_folder: bool = False,
    ) -> None:
        self._roles = roles
        self._encoding = options.encoding
        self.columns = parse_columns(options.columns, roles)
        self.benchmark = benchmark_named(options.benchmark) if options.benchmark else None
        self.files: list[Path] = []
        self._given: Sequence[Row] = ()
        self._hub: Hub | None = None
        self.headers: dict[str, None] = {}  # of all rows, after `survey`
        self._passed_over: set[str] = set()
        self._decimal_commas = False
        if not isinstance(data, str | os.PathLike):
            frame: Any = data
            rows = (
                frame.astype(object).where(frame.notna(), None).to_dict("records") if hasattr(frame, "notna") else data
            )
            self.name, self._given = "the given rows", [_given_row(cells, index) for index, cells in enumerate(rows)]
            return
        self.name = os.fspath(data)
        path, name = Path(data).expanduser(), os.fspath(data).lower()
        named = next((each for each in BENCHMARKS.values() if each.hub and _is_called(each.name, each.hub, name)), None)
        self._hub = named.hub if named and not path.exists() else None
        if self._hub:
            self.benchmark = self.benchmark or named
        elif path.is_dir():
            self.files = _tables_in(path, usual_file, whole_folder)
        elif path.exists():
            self.files = [path]
        else:
            names = ", ".join(each.name for each in BENCHMARKS.values() if each.hub)
            raise InputError(f"{os.fspath(data)!r} does not exist; give a file, a folder, or one of {names}.")

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows():
            image = (index := _lender(row)) and self._lent_images.get(index)
            if image or self._passed_over or self._decimal_commas:
                cells = {name: cell for name, cell in row.cells.items() if name not in self._passed_over}
                row = replace(
                    row,
                    cells=cells | ({"image": image} if image else {}),
                    decimal_commas=row.decimal_commas or self._decimal_commas,
                )
            yield row

    def survey(self, *roles: str) -> None:
        """Read the whole table once, to choose one column for each of `roles`: an empty cell has no stand-in."""
        for row in self._rows():
            self.headers |= dict.fromkeys(row.cells)
            is_sheet = "json" not in table_suffix(row.source) and not self._hub
            self._decimal_commas |= is_sheet and bool(DECIMAL_COMMA.fullmatch(str(row.first(*GOLD_COLUMNS)).strip()))
        for role in roles:
            self._passed_over.update([header for header in self._roles[role] if header in self.headers][1:])

    def named_benchmark(self, row: Row) -> Benchmark | None:
        """By the user, or else by the row."""
        return self.benchmark or BENCHMARKS.get(str(row.first("benchmark")).strip().lower())

    def benchmark_of(self, row: Row) -> Benchmark:
        return self.named_benchmark(row) or infer_benchmark(row)

    def unused(self, *further: str) -> list[str]:
        """The columns that nothing reads, if `further` ones and those of the roles are."""
        known = {*further, *(header for headers in self._roles.values() for header in headers)} - self._passed_over
        return [header for header in self.headers if header and header not in known]

    @cached_property
    def _lent_images(self) -> dict[str, Any]:
        wanted = set(map(_lender, self._rows()))
        lending = (row for row in self._rows() if row.text("index") in wanted and not _lender(row))
        return {row.text("index"): row.first("image") for row in lending}

    def _rows(self) -> Iterator[Row]:
        headers = {*self.columns.values(), *(header for aliases in self._roles.values() for header in aliases)}
        rows = (row for file in self.files for row in read_rows(file, headers, self._encoding))
        rows = rows if self.files else (row for row in self._given)
        unseen = set(self.columns.values()) - {""}
        for row in self._hub_rows(self._hub) if self._hub else rows:
            unseen -= row.cells.keys()
            yield _in_usual_spelling(self._renamed(row) if self.columns else _from_lmms_eval(row))
        if unseen:
            raise InputError(f"No row has the column {min(unseen)!r} that --columns names; check its spelling.")

    def _renamed(self, row: Row) -> Row:
        replaced = {*self.columns.values(), *(alias for role in self.columns for alias in self._roles[role])}
        cells = {name: value for name, value in row.cells.items() if name not in replaced}
        mapped = {role: row.cells.get(header) for role, header in self.columns.items() if header in row.cells}
        return replace(row, cells=cells | mapped | {role: None for role, header in self.columns.items() if not header})

    def _hub_rows(self, hub: Hub) -> Iterator[Row]:
        import datasets

        for split in hub.splits:
            try:
                table = datasets.load_dataset(hub.repository, hub.config, split=split)
            except Exception as error:
                raise InputError(
                    f"Cannot fetch {hub.repository} ({first_line(error)}); check the network, or give a local file."
                ) from error
            # As Arrow, images stay the bytes that were published.
            yield from arrow_rows(Path(hub.repository, split), table.with_format("arrow").iter(batch_size=32))


def _from_lmms_eval(row: Row) -> Row:
    """Its samples hold the problem in `doc`, and the reply in a list."""
    if not isinstance(problem := row.cells.get("doc"), dict) or "filtered_resps" not in row.cells:
        return row
    own = {"id": row.cells.get("doc_id"), "response": next(collapse(row.items("filtered_resps")), "")}
    cells = {column_name(name): cell for name, cell in problem.items()} | own
    return replace(row, cells=cells | ({} if row.first("target") is None else {"gold": row.cells["target"]}))


def _in_usual_spelling(row: Row) -> Row:
    spellings = _spellings(tuple(row.cells))
    return replace(row, cells=dict(zip(spellings, row.cells.values(), strict=True))) if spellings else row


@lru_cache(maxsize=64)
def _spellings(headers: tuple[str, ...]) -> tuple[str, ...] | None:
    """`img2` is `image_2`, and `Option A` is `A`. None if no header changes, or if two would become one."""
    spelt = tuple(_OPTION.sub(r"\1", _NUMBERED_IMAGE.sub(r"image_\1", header)) for header in headers)
    return spelt if spelt != headers and len(set(spelt)) == len(headers) else None


def _lender(row: Row) -> str | None:
    """VLMEvalKit stores an image once. Another row that shows it holds the `index` of the first in its place."""
    cell = row.cells.get("image")
    return (
        str(cell).strip()
        if "index" in row.cells and isinstance(cell, str | int) and str(cell).strip().isdecimal()
        else None
    )


def _given_row(cells: Mapping[str, Any], index: int) -> Row:
    """Its paths are relative to the working directory."""
    if not isinstance(cells, Mapping):
        raise InputError(f"Row {index} is a {type(cells).__name__}; give a dict with question, image and answer.")
    return Row(
        {column_name(str(name)): as_cell(value) for name, value in cells.items()}, Path("rows"), f"index {index}"
    )


def _is_called(benchmark: str, hub: Hub, name: str) -> bool:
    return name in (benchmark, hub.repository.lower())


def _tables_in(folder: Path, usual_file: str, whole: bool) -> list[Path]:
    tables = sorted(path for path in folder.iterdir() if table_suffix(path) in SUFFIXES and path.name[0] not in ".~")
    tables = [path for path in tables if path.name != "dataset_info.json"]  # LLaMA-Factory's and the hub's index
    tables = [path for path in tables if not path.name.lower().startswith(("readme", "licen"))]
    usual = [path for path in tables if path.name.lower().partition(".")[0] == usual_file]
    shards = [path for path in tables if table_suffix(path) == ".parquet"]
    if len(usual) == 1 or len(tables) == 1:
        return usual or tables
    if tables and (whole or len(shards) == len(tables)):
        return tables
    found = ", ".join(path.name for path in tables[:6]) or "none"
    raise InputError(f"Cannot tell which table in {folder} to read (found: {found}); name the file.")

"""Problems with their gold answers: all checked first, and kept on disk as they were then."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace

from tvc.core.errors import InputError
from tvc.data.benchmarks import Benchmark, infer_benchmark
from tvc.data.image_cells import IMAGE_HEADERS
from tvc.data.items import Item, lacking, read_item
from tvc.data.keys import GOLD_COLUMNS, KEY_COLUMNS, ROLES, within_limit
from tvc.data.source import Data, DataOptions, Source
from tvc.grading.key import Metric


class ProblemSet:
    def __init__(self, data: Data, options: DataOptions, needs_gold: bool = True, needs_images: bool = True) -> None:
        """Reads every row once, so that a bad one is named before any slow work."""
        self.limit, self._needs_gold = options.limit, needs_gold
        self.reading = {name: value for name, value in vars(options).items() if name != "limit"}
        self._source = Source(data, options, ROLES, usual_file="problems")
        self.name = self._source.name
        self._source.survey("answer")
        first = next(iter(self._source), None)
        if first is None:
            raise InputError(f"{self.name} has no rows; add problems to it.")
        # A set is asked and scored as one benchmark, so a column that names several is only a column.
        named = self._source.named_benchmark(first)
        by_column = (
            named
            and not self._source.benchmark
            and all(self._source.named_benchmark(row) is named for row in self._source)
        )
        self.benchmark: Benchmark = (
            self._source.benchmark_of(first) if by_column or self._source.benchmark else infer_benchmark(first)
        )
        headers = self._source.headers.keys()
        describes = "objects" in headers and headers.isdisjoint(GOLD_COLUMNS)
        self.metric: Metric = options.metric or ("objects" if describes else self.benchmark.metric)
        if self.metric == "objects" and "objects" not in headers:
            raise InputError(f"{self.name} has no `objects` column; list each picture's, or use another --metric.")
        self._objects: set[str] = set()

        own = (*self.benchmark.question, *self.benchmark.preamble, self.benchmark.ready_prompt)
        own += ("benchmark",) * bool(by_column)
        self.unused_columns = self._source.unused(
            *KEY_COLUMNS, *own, "history", "messages", "caption", "boxes", "box_pages", "objects"
        )
        self.used_columns = [name for name in self._source.headers if name and name not in self.unused_columns]
        places: dict[str, str] = {}
        identities: list[tuple[str, str]] = []
        # Whatever happens to the file from now on, an id means the same problem.
        self._copy, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        for item in self._items():
            if item.id in places:
                raise item.row.error(f"the id {item.id!r} is also on {places[item.id]}; make ids unique.")
            places[item.id] = item.row.place
            identities.append((item.id, item.cluster))
            self._objects.update(item.key.objects)
            pickle.dump(item, self._copy)
        if not places:
            raise InputError(f"{self.name} has no row that {self.benchmark.name} uses; try --benchmark custom.")
        if needs_images and headers.isdisjoint((*IMAGE_HEADERS, "messages")):
            raise InputError(
                f"{self.name} has no image column (it has {', '.join(first.cells)}); "
                "name it with --columns image=HEADER, or say that there is none with --columns image=."
            )
        self._taken = within_limit(identities, options.limit)

    def __len__(self) -> int:
        return len(self._taken)

    def __iter__(self) -> Iterator[Item]:
        offset = given = 0
        while given < len(self):
            with self._lock:
                self._copy.seek(offset)
                item, offset = pickle.load(self._copy), self._copy.tell()
            if item.id in self._taken:
                given += 1
                others = tuple(sorted(self._objects.union(item.key.other_objects).difference(item.key.objects)))
                yield replace(item, key=replace(item.key, other_objects=others)) if others else item

    def _items(self) -> Iterator[Item]:
        for number, row in enumerate(self._source, 1):
            if self.benchmark.skips(row):
                continue
            item = read_item(row, number, self.benchmark, self.metric, self.unused_columns)
            if self._needs_gold and not item.key.golds and self.metric != "objects":
                raise lacking(row, "answer")
            yield item

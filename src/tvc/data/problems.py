"""Problems with their gold answers: all checked first, and kept on disk as they were then."""

import pickle
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tvc.core.errors import InputError
from tvc.data.benchmarks import Benchmark
from tvc.data.image_cells import IMAGE_HEADERS
from tvc.data.items import Item, lacking, read_item
from tvc.data.keys import GOLD_COLUMNS, KEY_COLUMNS, ROLES, kept_together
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
        self.benchmark: Benchmark = self._source.benchmark_of(first)
        headers = self._source.headers.keys()
        describes = "objects" in headers and headers.isdisjoint(GOLD_COLUMNS)
        self.metric: Metric = options.metric or ("objects" if describes else self.benchmark.metric)
        if self.metric == "objects" and "objects" not in headers:
            raise InputError(f"{self.name} has no `objects` column; list each picture's, or use another --metric.")
        self._objects: set[str] = set()

        own = (*self.benchmark.question, *self.benchmark.preamble, self.benchmark.ready_prompt)
        own += ("benchmark",) * (self.benchmark.name == str(first.first("benchmark")).strip().lower())
        self.unused_columns = self._source.unused(
            *KEY_COLUMNS, *own, "history", "messages", "caption", "boxes", "box_pages", "objects"
        )
        self.used_columns = [name for name in self._source.headers if name and name not in self.unused_columns]
        places: dict[str, str] = {}
        cluster_sizes: Counter[str] = Counter()
        # Whatever happens to the file from now on, an id means the same problem.
        self._copy, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        for item in self._items():
            if item.id in places:
                raise item.row.error(f"the id {item.id!r} is also on {places[item.id]}; make ids unique.")
            places[item.id] = item.row.place
            cluster_sizes[kept_together(item.id, item.cluster)] += 1
            self._objects.update(item.key.objects)
            pickle.dump(item, self._copy)
        if not places:
            raise InputError(f"{self.name} has no row that {self.benchmark.name} uses; try --benchmark custom.")
        if needs_images and headers.isdisjoint((*IMAGE_HEADERS, "messages")):
            raise InputError(
                f"{self.name} has no image column (it has {', '.join(first.cells)}); "
                "name it with --columns image=HEADER, or say that there is none with --columns image=."
            )
        self._clusters: set[str] = set()
        self._count = 0
        for cluster, size in cluster_sizes.items():
            if self._count < (options.limit or len(places)):
                self._clusters.add(cluster)
                self._count += size

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        offset = given = 0
        while given < self._count:
            with self._lock:
                self._copy.seek(offset)
                item, offset = pickle.load(self._copy), self._copy.tell()
            if kept_together(item.id, item.cluster) in self._clusters:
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

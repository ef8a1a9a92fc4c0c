"""Running a job over a set of problems into a run folder, doing only what is not there yet."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

from tvc.core.errors import InputError
from tvc.core.problem import Problem
from tvc.core.progress import progress_bar
from tvc.core.storage import Record
from tvc.data.items import Item
from tvc.data.problems import ProblemSet
from tvc.data.source import DataPath
from tvc.engine.coroutines import Coroutine, interleave, run
from tvc.options import DEFAULT_MAX_NEW_TOKENS, ClusterOptions, Options
from tvc.runs.cluster import Assignment, Cluster, open_cluster
from tvc.runs.folder import RunFolder
from tvc.runs.solving import Task, solve

if TYPE_CHECKING:  # a job that only calls a server has no use for torch
    from tvc.inference.model import Model

_UNSTEADY_PROBLEMS = 32


@contextmanager
def open_run(
    job: str,
    out: DataPath,
    problems: ProblemSet,
    options: Options,
    model: "Model | None",
    cluster: ClusterOptions | None,
    fixed: Record,
) -> Iterator["Runner"]:
    """`fixed` are further settings on which the job's records depend. Without a model, they are all."""
    with open_cluster(model, cluster) as workers:
        fixed = (_fixed_settings(model, options, workers) if model else {}) | fixed
        with RunFolder(out, job, fixed) as folder:
            yield Runner(folder, problems, options, model, workers)


def _fixed_settings(model: "Model", options: Options, cluster: Cluster | None) -> Record:
    """All that a trace depends on besides its problem and its policy."""
    limit = options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
    budgeted = {"enlarge": None} if options.max_image_tokens else {}
    return (cluster or model).identity | asdict(options) | {"max_new_tokens": limit} | budgeted


class Runner:
    """Records are found by what the model was shown, so rows may be added, reordered or renamed."""

    def __init__(
        self, folder: RunFolder, problems: ProblemSet, options: Options, model: "Model | None", cluster: Cluster | None
    ) -> None:
        self.folder, self._journal, self._problems, self._options = folder, folder.work, problems, options
        self._model, self._cluster = model, cluster
        named = {"model": model.name} if model else {}
        self.subject: Record = named | {
            "data": problems.name,
            "benchmark": problems.benchmark.name,
            "unused_columns": problems.unused_columns,
        }
        self.failures: dict[str, str] = {}
        self.seconds = 0.0
        self._lock = threading.Lock()
        self._offsets: dict[str, dict[str, int]] = {}
        for offset, record in self._journal:
            self._offsets.setdefault(record["task"], {})[record["problem"]] = offset
            self.seconds += record["seconds"]
        self._fingerprints: dict[str, str] = {}
        for item in problems:
            try:
                self._fingerprints[item.id] = item.fingerprint(options.prompt)
            except InputError as error:
                self.fail(item, error)
        shown = set(self._fingerprints.values())
        if shown and self._offsets and all(shown.isdisjoint(done) for done in self._offsets.values()):
            raise InputError(f"{folder.path} holds a run of other problems than {problems.name}; name a new folder.")

    def describe(self, **details: Any) -> None:
        """Store the settings of this command."""
        problems = self._problems
        self.folder.describe(
            **self.subject, **details, metric=problems.metric, limit=problems.limit, reading=problems.reading
        )

    def problem(self, item: Item) -> Problem:
        """As it was when the run began, or `InputError`."""
        return item.problem(self._options.prompt, self._fingerprints[item.id])

    def is_unchanged(self, item: Item) -> bool:
        """If not, the problem has failed."""
        try:
            item.files(self._options.prompt, self._fingerprints[item.id])
        except InputError as error:
            self.fail(item, error)
        return item.id not in self.failures

    def forget(self, is_stale: Callable[[Item, Record], bool]) -> None:
        """Such records are made again."""
        for item in self._problems if self._offsets else ():
            for task, offsets in self._offsets.items():
                if (record := self.record(item, task)) and is_stale(item, record):
                    del offsets[record["problem"]]

    def record(self, item: Item, task: str) -> Record | None:
        offset = self._offsets.get(task, {}).get(self._fingerprints.get(item.id, ""))
        return None if offset is None else self._journal.read(offset)

    def records(self, *tasks: str) -> Iterator[tuple[Item, Record]]:
        """Of the problems that ran, in the data's order and then the tasks'."""
        for item in self._problems:
            if item.id not in self.failures:
                yield from ((item, record) for task in tasks if (record := self.record(item, task)))

    @property
    def failed(self) -> list[Record]:
        return [{"id": identifier, "error": error} for identifier, error in self.failures.items()]

    @property
    def has_records(self) -> bool:
        return bool(self._offsets)

    def count_missing(self, tasks: Collection[str], ids: Collection[str] | None = None) -> int:
        distinct = {self._fingerprints[name]: name for name in (self._fingerprints if ids is None else ids)}
        return sum(len(self._missing(identifier, tasks)) for identifier in distinct.values())

    @contextmanager
    def pending(
        self, tasks: Collection[str], ids: Collection[str] | None = None
    ) -> Iterator[Iterator[tuple[Item, list[str]]]]:
        """Each problem (of `ids`, if given) with the tasks that it still lacks. Progress follows `store`."""
        wanted = self._fingerprints if ids is None else ids
        total, missing = len(wanted) * len(tasks), self.count_missing(tasks, ids)
        first_ids: dict[str, str] = {}
        twins: dict[str, str] = {}  # rows that show the model the same thing run once

        def lacking() -> Iterator[tuple[Item, list[str]]]:
            for item in self._problems if missing else ():
                if item.id in wanted and (names := self._missing(item.id, tasks)):
                    if (first := first_ids.setdefault(self._fingerprints[item.id], item.id)) == item.id:
                        yield item, names
                    else:
                        twins[item.id] = first

        self._clock = time.perf_counter()
        with progress_bar("Replies", total, total - missing, _UNSTEADY_PROBLEMS * len(tasks)) as self._bar:
            yield lacking()
        self.failures |= {twin: self.failures[first] for twin, first in twins.items() if first in self.failures}

    def store(self, item: Item, task: str, content: Record) -> Record:
        with self._lock:
            # Work is shared, so an item has no time of its own. These add up to the run's.
            seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
            fingerprint = self._fingerprints[item.id]
            record = {"id": item.id, "problem": fingerprint, "task": task, "seconds": round(seconds, 5)} | content
            self._offsets.setdefault(task, {})[fingerprint] = self._journal.append(record)
            self.seconds += round(seconds, 5)
            self._bar.update()
        return record

    def fail(self, item: Item, error: InputError) -> None:
        self.failures[item.id] = str(item.row.error(str(error)))

    def collect(
        self,
        tasks: Mapping[str, Callable[..., Coroutine[Record]]],
        on_record: Callable[[Item, Record], object] = lambda *_: None,
        ids: Collection[str] | None = None,
        options: Options | None = None,
        most: float = math.inf,
        given: Callable[[Item], Record] = lambda _: {},
    ) -> int:
        """Run the tasks that are missing, up to `most` of them, with each problem's `given` keywords.

        Returns how many were begun.
        """
        model, cluster, settings, begun = self._model, self._cluster, options or self._options, 0
        assert model

        def keep(item: Item, name: str, content: Record) -> None:
            on_record(item, self.store(item, name, content))

        def report(item: Item, outcome: dict[str, Record] | InputError) -> None:
            if isinstance(outcome, InputError):
                self.fail(item, outcome)
            else:
                for name, content in outcome.items():
                    keep(item, name, content)

        def work(pending: Iterator[tuple[Item, list[str]]]) -> Iterator[tuple[Item, Problem, dict[str, Task]]]:
            nonlocal begun
            for item, names in pending:
                if begun >= most:
                    return
                try:
                    problem = self.problem(item)
                except InputError as error:
                    self.fail(item, error)
                    continue
                names = names[: int(min(len(names), most - begun))]
                begun += len(names)
                yield item, problem, {name: partial(tasks[name], **given(item)) for name in names}

        def here(item: Item, problem: Problem, own: dict[str, Task]) -> Coroutine[None]:
            try:
                yield from solve(model, problem, settings, own, partial(keep, item))
            except InputError as error:
                self.fail(item, error)

        if self.count_missing(tasks, ids):  # otherwise the weights need not even be loaded
            engine = None if cluster else model.engine
            if engine:
                self.folder.note(context=model.context_length)  # what the free memory allowed
            with self.pending(tasks, ids) as pending:
                if cluster:
                    cluster.run(
                        (Assignment(problem, own, partial(report, item)) for item, problem, own in work(pending)),
                        settings,
                    )
                elif engine:
                    run(interleave(starmap(here, work(pending)), engine.max_batch, lambda *_: None), engine.step)
        return begun

    def _missing(self, identifier: str, tasks: Iterable[str]) -> list[str]:
        return [name for name in tasks if self._fingerprints[identifier] not in self._offsets.get(name, {})]

"""Running a job over a set of problems into a run folder, doing only what is not there yet."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from tvc.datasets.problems import Item, ProblemSet
from tvc.errors import InputError
from tvc.jobs import Job, gather, interleave, run
from tvc.model import Model
from tvc.models.layout import Layout
from tvc.options import DEFAULT_MAX_NEW_TOKENS, Options
from tvc.progress import progress_bar
from tvc.runs import Record, RunFolder

# A task turns one problem's layout into a record.
Task = Callable[[Layout], Job[Record]]


def fixed_settings(model: Model, options: Options) -> Record:
    """All that a trace depends on besides its problem and its policy."""
    return {
        "model": model.family.checkpoint.identity(),
        "device": model.device.type,
        "dtype": model.options.dtype_name,
        "context_length": min(model.family.context_length, model.options.cache_tokens or model.family.context_length),
        **asdict(options),
        "max_new_tokens": options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS,
    }


class Collector:
    """Records are found by what the model was shown, so rows may be added, reordered or renamed."""

    def __init__(self, folder: RunFolder, problems: ProblemSet, options: Options) -> None:
        self._journal, self._problems, self._options = folder.work, problems, options
        self.failures: dict[str, str] = {}
        self.seconds = 0.0
        self._offsets: dict[str, dict[str, int]] = {}
        for offset, record in self._journal:
            self._offsets.setdefault(record["task"], {})[record["problem"]] = offset
            self.seconds += record["seconds"]
        self._fingerprints: dict[str, str] = {}
        for item in problems:
            try:
                self._fingerprints[item.id] = item.fingerprint(options.prompt)
            except InputError as error:
                self._fail(item, error)
        shown = set(self._fingerprints.values())
        if shown and self._offsets and all(shown.isdisjoint(done) for done in self._offsets.values()):
            raise InputError(f"{folder.path} holds a run of other problems than {problems.name}; name a new folder.")

    def record(self, item: Item, task: str) -> Record | None:
        offset = self._offsets.get(task, {}).get(self._fingerprints.get(item.id, ""))
        return None if offset is None else self._journal.read(offset)

    def records(self, task: str) -> Iterator[tuple[Item, Record]]:
        """Of the problems that ran, in the data's order."""
        for item in self._problems:
            if item.id not in self.failures and (record := self.record(item, task)):
                yield item, record

    def collect(
        self, model: Model, tasks: dict[str, Task], on_record: Callable[[Item, Record], object] = lambda *_: None
    ) -> None:
        """A problem's tasks run side by side, and so share its images, its prompt and the text that they agree on."""
        missing = sum(len(self._missing(identifier, tasks)) for identifier in self._fingerprints)
        if not missing:
            return
        engine, total = model.engine, len(self._fingerprints) * len(tasks)
        clock = time.perf_counter()

        def finish(item: Item, name: str, layout: Layout) -> Job[None]:
            nonlocal clock
            content = yield from tasks[name](layout)
            # Work is shared, so an item has no time of its own. These add up to the run's.
            seconds, clock = time.perf_counter() - clock, time.perf_counter()
            record: Record = {
                "id": item.id,
                "problem": self._fingerprints[item.id],
                "task": name,
                "seconds": seconds,
            } | content
            self._offsets.setdefault(name, {})[record["problem"]] = self._journal.append(record)
            self.seconds += seconds
            on_record(item, record)
            bar.update()

        def jobs() -> Iterator[Job[Any]]:
            for item in self._problems:
                if item.id in self._fingerprints and (names := self._missing(item.id, tasks)):
                    try:
                        layout = model.lay_out(item.problem(self._options.prompt), self._options)
                    except InputError as error:
                        self._fail(item, error)
                        bar.update(len(names))
                    else:
                        yield gather([finish(item, name, layout) for name in names])

        with progress_bar("Reasoning", total, total - missing) as bar:
            run(interleave(jobs(), engine.max_batch, lambda *_: None), engine.step)

    def _missing(self, identifier: str, tasks: Iterable[str]) -> list[str]:
        return [name for name in tasks if self._fingerprints[identifier] not in self._offsets.get(name, {})]

    def _fail(self, item: Item, error: InputError) -> None:
        self.failures[item.id] = str(item.row.error(str(error)))

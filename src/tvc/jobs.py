"""Running many jobs over one engine, without threads.

A job is a generator that yields whenever it waits for the engine, and returns its result. Between two steps of
the engine every job gets a turn, so a job sees a step's tokens before the next are computed.
"""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
Job = Generator[None, None, T]


def interleave(jobs: Iterable[Job[T]], width: float, on_result: Callable[[int, T], None]) -> Job[None]:
    """Run up to `width` jobs side by side, starting each only when there is room for it."""
    queued = enumerate(jobs)
    active: dict[int, Job[T]] = {}

    def advance(index: int) -> None:
        try:
            next(active[index])
        except StopIteration as finished:
            del active[index]
            on_result(index, finished.value)

    try:
        while True:
            for index in list(active):
                advance(index)
            while len(active) < width and (entry := next(queued, None)):
                active[entry[0]] = entry[1]
                advance(entry[0])
            if not active:
                return
            yield
    finally:
        for job in active.values():
            job.close()


def gather(jobs: Iterable[Job[T]], width: float = math.inf) -> Job[list[T]]:
    """The jobs' results, in the jobs' order."""
    results: dict[int, T] = {}
    yield from interleave(jobs, width, results.__setitem__)
    return [results[index] for index in range(len(results))]


def run(job: Job[T], step: Callable[[], None]) -> T:
    with closing(job):
        while True:
            try:
                next(job)
            except StopIteration as finished:
                return finished.value
            step()

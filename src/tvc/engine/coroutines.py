"""Running many coroutines over one engine, without threads.

A coroutine is a generator that yields whenever it waits for the engine, and returns its result. Between two steps of
the engine every coroutine gets a turn, so a coroutine sees a step's tokens before the next are computed.
"""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing

type Coroutine[T] = Generator[None, None, T]


def interleave[T](
    coroutines: Iterable[Coroutine[T]], width: float, on_result: Callable[[int, T], None]
) -> Coroutine[None]:
    """Run up to `width` coroutines side by side, starting each only when there is room for it."""
    queued = enumerate(coroutines)
    active: dict[int, Coroutine[T]] = {}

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
        for coroutine in active.values():
            coroutine.close()


def gather[T](coroutines: Iterable[Coroutine[T]], width: float = math.inf) -> Coroutine[list[T]]:
    """The coroutines' results, in the coroutines' order."""
    results: dict[int, T] = {}
    yield from interleave(coroutines, width, results.__setitem__)
    return [results[index] for index in range(len(results))]


def run[T](coroutine: Coroutine[T], step: Callable[[], None]) -> T:
    with closing(coroutine):
        while True:
            try:
                next(coroutine)
            except StopIteration as finished:
                return finished.value
            step()

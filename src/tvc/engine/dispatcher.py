"""Running coroutines that arrive at any time, from any thread, on one engine."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Engine


class _Entry(NamedTuple):
    coroutine: Coroutine[Any]
    sequences: int
    result: Future[Any]


class Dispatcher:
    """First come, first served, as many at once as the engine batches. An error ends only its own coroutine."""

    def __init__(self, start_engine: Callable[[], Engine]) -> None:
        """The engine starts on the thread that will drive it: two threads' worker pools would slow each other."""
        self.running = self.waiting = 0  # sequences
        self._queue: deque[_Entry] = deque()
        self._active: list[_Entry] = []
        self._changed = threading.Condition()
        self._closed = False
        self.has_lost_device = False
        started: Future[Engine] = Future()
        self._thread = threading.Thread(target=self._run, args=(start_engine, started), daemon=True)
        self._thread.start()
        self.engine = started.result()

    def submit[T](self, coroutine: Coroutine[T], sequences: int = 1) -> Future[T]:
        """Cancelling the result ends the coroutine before the engine's next step."""
        entry = _Entry(coroutine, sequences, Future())
        with self._changed:
            self._queue.append(entry)
            self.waiting += sequences
            self._changed.notify()
        return entry.result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self, start_engine: Callable[[], Engine], started: Future[Engine]) -> None:
        try:
            started.set_result(engine := start_engine())
        except BaseException as error:
            started.set_exception(error)
            return
        while self._admit(engine.max_batch):
            self._active = [entry for entry in self._active if self._advance(entry)]
            try:
                if self._active:
                    engine.step()
            except Exception as error:  # such as a device out of memory, which is no one coroutine's doing
                self.has_lost_device |= isinstance(error, torch.AcceleratorError)
                for entry in self._active:
                    self._finish(entry, entry.result.set_exception, error)
                self._active = []
        for entry in (*self._active, *self._queue):
            entry.result.cancel()
            entry.coroutine.close()

    def _admit(self, room: int) -> bool:
        """Waits for work. False once closed."""
        with self._changed:
            self.running = sum(entry.sequences for entry in self._active)
            self._changed.wait_for(lambda: self._queue or self._active or self._closed)
            self._queue = deque(entry for entry in self._queue if not entry.result.cancelled())
            while self._queue and len(self._active) < room:
                self._active.append(self._queue.popleft())
                self.running += self._active[-1].sequences
            self.waiting = sum(entry.sequences for entry in self._queue)
            return not self._closed

    def _advance(self, entry: _Entry) -> bool:
        """Whether the coroutine goes on."""
        try:
            if not entry.result.cancelled():
                next(entry.coroutine)
                return True
            entry.coroutine.close()
        except StopIteration as finished:
            self._finish(entry, entry.result.set_result, finished.value)
        except Exception as error:
            self._finish(entry, entry.result.set_exception, error)
        return False

    def _finish(self, entry: _Entry, report: Callable[[Any], None], outcome: Any) -> None:
        entry.coroutine.close()
        self.running -= entry.sequences  # first: whoever hears the outcome may at once ask for its place again
        with suppress(InvalidStateError):  # cancelled just now
            report(outcome)

"""The remote engine: each continuation is one streamed request, read on a thread of its own."""

import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import NoReturn

from tvc.core.context import Signal
from tvc.core.errors import ServerFailure
from tvc.engine.protocol import Capabilities, Continuation, Request

# Fills in a continuation, yielding after each addition.
Route = Callable[[Request, Continuation], Generator[None, None, None]]
DEFAULT_MAX_BATCH = 32
_WAKE_S = 0.05  # so that a caller can notice other things, such as a client that has left


class RemoteEngine:
    def __init__(
        self,
        route: Route,
        explain: Callable[[Exception], Exception],
        context_length: int,
        max_batch: int,
        only_messages: str | None,
    ) -> None:
        self.context_length, self.max_batch = context_length, max_batch
        self.capabilities = Capabilities(observes=False, only_messages=only_messages)
        self.is_known_to_think = False
        self._route, self._explain = route, explain
        self._open: dict[Request, Continuation] = {}
        self._readers: Counter[Continuation] = Counter()
        self._asking: set[Continuation] = set()
        self._changed = threading.Condition()
        self._news = threading.Event()

    @contextmanager
    def generate(self, request: Request, signals: frozenset[Signal] = frozenset()) -> Iterator[Continuation]:
        assert not signals and not request.probe, "the model refuses policies and jobs that need these"
        with self._changed:
            continuation = self._open.setdefault(request, Continuation())
            self._readers[continuation] += 1
            if self._readers[continuation] == 1:
                threading.Thread(target=self._read, args=(request, continuation), daemon=True).start()
        try:
            yield continuation
        finally:
            with self._changed:
                self._readers[continuation] -= 1
                if not self._readers[continuation]:
                    del self._readers[continuation], self._open[request]
                    self._make_room(continuation)  # now: its thread may be waiting on a silent server

    def step(self) -> None:
        self._news.wait(_WAKE_S)
        self._news.clear()

    def cells(self, *_: object) -> NoReturn:
        raise AssertionError("the model refuses all that needs an engine which observes")

    logits = cells

    def keep_private(self) -> None:
        """It keeps nothing."""

    def gauges(self) -> dict[str, tuple[str, Callable[[], float]]]:
        return {}

    def _read(self, request: Request, continuation: Continuation) -> None:
        """Leaving the stream closes its connection, which tells the server to stop."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._asking) < self.max_batch or continuation not in self._readers)
            if continuation not in self._readers:
                return
            self._asking.add(continuation)
        try:
            with closing(self._route(request, continuation)) as additions:
                for _ in additions:
                    self._news.set()
                    if continuation not in self._readers:
                        return
            if not continuation.ended:
                raise ServerFailure("its reply broke off")
        except Exception as error:
            continuation.failure = self._explain(error)
        finally:
            self._make_room(continuation)
            self._news.set()

    def _make_room(self, continuation: Continuation) -> None:
        with self._changed:
            self._asking.discard(continuation)
            self._changed.notify_all()

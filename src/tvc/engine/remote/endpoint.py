"""An OpenAI-compatible chat server: a teacher, a judge or a captioner."""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from tvc.core.errors import InputError, first_line
from tvc.core.storage import Record
from tvc.core.thinking import with_thinking
from tvc.engine.remote.client import REFUSALS, STREAMED, ChatStream, Client, is_out_of_quota
from tvc.engine.remote.dialect import UNRESTRICTED

MAX_CONCURRENCY = 512
# This many calls in a row that fail after all their attempts mean that the fault is not in the rows.
_FAILURES_IN_A_ROW = 16
_WAKE_S = 0.2  # Python misses a Ctrl-C that comes just as a wait begins, until that wait ends


@dataclass(frozen=True)
class Reply:
    text: str  # any reasoning stands first, in think tags, however the server sent it
    finish_reason: str
    prompt_tokens: int | None
    completion_tokens: int | None


def check_endpoint(role: str, url: str | None, model: str | None) -> None:
    if bool(url) != bool(model):
        raise InputError(f"A {role} needs both --{role} URL and --{role}-model NAME; give both or neither.")
    if url and not url.startswith(("http://", "https://")):
        raise InputError(f"--{role} is not a URL; give one such as http://localhost:8000/v1.")


def _wait_for_all_but(count: int, running: set[Future[None]]) -> None:
    while len(running) > count:
        for future in wait(running, _WAKE_S, FIRST_COMPLETED).done:
            running.remove(future)
            future.result()


class _Stopped(Exception):
    pass


class Endpoint:
    """Threads may share one. After a failure that no retry can mend, it makes no more calls."""

    def __init__(self, role: str, url: str, model: str, max_calls: int | None = None) -> None:
        self._model, self._max_calls = model, max_calls
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._failures_in_a_row = 0
        self._client = Client(role, url, wait=self._stop.wait, on_request=self._count_call)
        self.has_answered = False  # then a refusal is about one request, and not about all
        self.calls = 0
        self.failure: str | None = None

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def stop(self, reason: str) -> None:
        if not self.stopped:
            self.failure = reason
        self._stop.set()

    def complete(self, messages: list[dict[str, Any]], stream: bool, **settings: Any) -> Reply | None:
        """None if the call failed; `failure` then says why."""
        streaming = STREAMED if stream else {"stream": False}
        offered = UNRESTRICTED if settings.get("temperature") else {}
        try:
            reply = self._client.retry(
                self._call, {"model": self._model, "messages": messages, **streaming, **offered, **settings}
            )
        except _Stopped:
            return None
        except Exception as error:  # also a server that answers 200 with something else
            self._record_failure(error)
            return None
        self._failures_in_a_row, self.has_answered = 0, True
        return reply

    def each[T](self, work: Callable[[T], object], items: Iterable[T], concurrency: int) -> None:
        """Run `work` on threads, reading only a few items ahead."""

        def guarded(item: T) -> None:
            try:
                work(item)
            except BaseException as error:  # such as a full disk: a reply that cannot be stored must not be bought
                self.stop(first_line(error))
                raise

        running: set[Future[None]] = set()
        pool = ThreadPoolExecutor(concurrency)  # not in `with`, which would wait after a second Ctrl-C too
        try:
            for item in items:
                _wait_for_all_but(2 * concurrency - 1, running)
                if self.stopped:
                    break
                running.add(pool.submit(guarded, item))
            _wait_for_all_but(0, running)
        except BaseException as error:
            self.stop(first_line(error))
            # Calls under way are already paid for, so they finish and are stored.
            if isinstance(error, KeyboardInterrupt) and (count := sum(future.running() for future in running)):
                logging.getLogger("tvc").warning(
                    "Waiting for %d calls that are paid for. Press Ctrl-C again to leave them.", count
                )
            while wait(running, _WAKE_S).not_done:
                pass
            pool.shutdown()
            raise
        pool.shutdown()

    def _count_call(self) -> None:
        with self._lock:
            if self.calls == self._max_calls:
                self.stop(f"--max-calls {self._max_calls} was reached")
            if self.stopped:
                raise _Stopped
            self.calls += 1

    def _call(self, body: Record) -> Reply:
        stream = ChatStream(self._client.post("/chat/completions", body))
        text = with_thinking(*map("".join, zip(("", ""), *stream, strict=True)))
        return Reply(
            text, stream.finish_reason, stream.usage.get("prompt_tokens"), stream.usage.get("completion_tokens")
        )

    def _record_failure(self, error: Exception) -> None:
        import openai

        cause = self._client.describe(error)
        status = getattr(error, "status_code", None)
        self._failures_in_a_row += not (self.has_answered and status in REFUSALS)
        hopeless = status in (401, 402, 403, 404) or is_out_of_quota(error)
        unreachable = isinstance(error, openai.APIConnectionError) and not self.has_answered
        if hopeless or unreachable or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            self.stop(cause[:300])
        elif not self.stopped:
            self.failure = cause[:300]

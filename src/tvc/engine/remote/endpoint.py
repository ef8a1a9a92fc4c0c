"""An OpenAI-compatible chat server: a teacher, a judge or a captioner."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from time import time
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from tvc.core.errors import InputError, first_line
from tvc.core.thinking import with_thinking
from tvc.engine.remote.dialect import UNRESTRICTED, Dialect

if TYPE_CHECKING:
    import openai

T = TypeVar("T")
MAX_CONCURRENCY = 512
NATURAL_ENDS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_ATTEMPTS = 6
_FIRST_WAIT_S, _MAX_WAIT_S = 0.5, 600
# This many calls in a row that fail after all their attempts mean that the fault is not in the rows.
_FAILURES_IN_A_ROW = 16


@dataclass(frozen=True)
class Reply:
    text: str  # any reasoning stands first, in think tags, however the server sent it
    finish_reason: str
    prompt_tokens: int | None
    completion_tokens: int | None


class _Unfinished(Exception):
    pass


def check_endpoint(role: str, url: str | None, model: str | None) -> None:
    if bool(url) != bool(model):
        raise InputError(f"A {role} needs both --{role} URL and --{role}-model NAME; give both or neither.")
    if url and not url.startswith(("http://", "https://")):
        raise InputError(f"--{role} is not a URL; give one such as http://localhost:8000/v1.")


def user_message(text: str, files: Iterable[tuple[str, bytes]]) -> dict[str, Any]:
    """`files` are each image's name and bytes."""
    from tvc.core.images import upload_url  # like `openai`, too slow an import for `tvc --help`

    images = [{"type": "image_url", "image_url": {"url": upload_url(content, name)}} for name, content in files]
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def api_key(role: str) -> str:
    """A variable for each role, and never OPENAI_API_KEY: that would send one provider's key to another."""
    return os.environ.get(f"TVC_{role.upper()}_API_KEY", "").strip()


def connect(role: str, url: str, retries: int) -> "openai.OpenAI":
    import openai

    key, headers = api_key(role) or "none", dict[str, Any]()
    if urlsplit(url).hostname != "api.openai.com":  # the client would send these, from the environment, to anyone
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        names = ("OpenAI-Organization", "OpenAI-Project", *custom)
        headers = {name: openai.Omit() for name in names if name.lower() not in ("", "authorization")}
        headers["Authorization"] = f"Bearer {key}"
    timeout = openai.Timeout(300, connect=10)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=retries, timeout=timeout, default_headers=headers)


class Endpoint:
    """Threads may share one. After a failure that no retry can mend, it makes no more calls."""

    def __init__(self, role: str, url: str, model: str, max_calls: int | None = None) -> None:
        self._model, self._max_calls = model, max_calls
        self._key, self._client = api_key(role), connect(role, url, retries=0)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._failures_in_a_row = 0
        self._dialect = Dialect(needs_greedy=False)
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
        from tenacity import Retrying, retry_if_exception, stop_after_attempt

        attempts: Any = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=lambda state: _wait_s(state.outcome.exception() if state.outcome else None, state.attempt_number),
            sleep=self._stop.wait,  # type: ignore[arg-type]  # a stop ends the wait
            reraise=True,
        )
        try:
            reply = attempts(self._call, messages, stream, settings)
        except Exception as error:  # also a server that answers 200 with something else
            self._record_failure(error)
            return None
        self._failures_in_a_row, self.has_answered = 0, True
        return reply

    def each(self, work: Callable[[T], object], items: Iterable[T], concurrency: int) -> None:
        """Run `work` on threads, reading only a few items ahead."""

        def guarded(item: T) -> None:
            try:
                work(item)
            except BaseException as error:  # such as a full disk: a reply that cannot be stored must not be bought
                self.stop(first_line(error))
                raise

        running: set[Future[None]] = set()
        # On the way out, calls under way are already paid for, so they finish and are stored.
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                for item in items:
                    if len(running) >= 2 * concurrency:
                        done, running = wait(running, return_when=FIRST_COMPLETED)
                        for future in done:
                            future.result()
                    if self.stopped:
                        break
                    running.add(pool.submit(guarded, item))
                for future in running:
                    future.result()
            except BaseException as error:
                self.stop(first_line(error))
                raise

    def _call(self, messages: list[dict[str, Any]], stream: bool, settings: dict[str, Any]) -> Reply | None:
        import openai

        with self._lock:
            if self.calls == self._max_calls:
                self.stop(f"--max-calls {self._max_calls} was reached")
            if self.stopped:
                return None
            self.calls += 1
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        # As `extra_body`, the client sends the fields as they are, without walking through every image's base64.
        offered = UNRESTRICTED if settings.get("temperature") else {}
        body = self._dialect.spell({"messages": messages, **streaming, **offered, **settings})
        create: Any = self._client.chat.completions.with_streaming_response.create
        try:
            with create(model=self._model, messages=[], stream=stream, extra_body=body) as response:
                if "event-stream" in response.headers.get("content-type", ""):
                    return _assemble(response.parse(to=openai.Stream[object]), whole=False)
                return _assemble([response.json()], whole=True)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if not self._dialect.learn(body, error):
                raise
        return self._call(messages, stream, settings)

    def _record_failure(self, error: Exception) -> None:
        import openai

        message = first_line(error).replace(self._key, "***") if self._key else first_line(error)
        status = getattr(error, "status_code", None)
        self._failures_in_a_row += not (self.has_answered and status in (400, 413, 422))
        hopeless = status in (401, 402, 403, 404) or _is_out_of_quota(error)
        unreachable = isinstance(error, openai.APIConnectionError) and not self.has_answered
        if hopeless or unreachable or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            self.stop(message[:300])
        elif not self.stopped:
            self.failure = message[:300]


def reasoning_and_content(choice: dict[str, Any]) -> tuple[str, str]:
    """Of a whole reply, or of one piece of a stream."""
    part = choice.get("delta") or choice.get("message") or {}
    return part.get("reasoning") or part.get("reasoning_content") or "", part.get("content") or ""


def _assemble(chunks: Iterable[dict[str, Any]], whole: bool) -> Reply:
    reasoning, content = [], []
    usage: dict[str, int] = {}
    finish_reason = None
    try:
        for chunk in chunks:
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"][:1] if whole else (chunk.get("choices") or [])[:1]:
                thought, said = reasoning_and_content(choice)
                reasoning.append(thought)
                content.append(said)
                finish_reason = choice.get("finish_reason") or finish_reason or ("stop" if whole else None)
    except Exception as error:  # a broken connection is reported by whichever HTTP library the client uses
        if _is_out_of_quota(error):
            raise
        if not finish_reason:
            raise _Unfinished(f"the reply broke off ({first_line(error)})") from error
    if not finish_reason or finish_reason in ("error", "abort"):
        raise _Unfinished(f"the reply ended with the finish reason {finish_reason}")
    finish_reason = "stop" if finish_reason.lower() in NATURAL_ENDS else finish_reason
    text = with_thinking("".join(reasoning), "".join(content))
    return Reply(text, finish_reason, usage.get("prompt_tokens"), usage.get("completion_tokens"))


def _is_out_of_quota(error: BaseException) -> bool:
    return "insufficient_quota" in (getattr(error, "code", None), getattr(error, "type", None))


def _may_pass(error: BaseException) -> bool:
    import openai

    status = getattr(error, "status_code", 0)
    passing = isinstance(error, _Unfinished | openai.APIConnectionError) or status in (408, 409, 429) or status >= 500
    return passing and not _is_out_of_quota(error)


def _wait_s(error: BaseException | None, attempt: int) -> float:
    """What `Retry-After` asks for, in seconds or as a date; else twice as long each time."""
    asked = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    with suppress(ValueError):
        seconds = float(asked) if asked[:1].isdigit() else parsedate_to_datetime(asked).timestamp() - time()
        return min(max(seconds, 0), _MAX_WAIT_S)
    return _FIRST_WAIT_S * 2 ** (attempt - 1)

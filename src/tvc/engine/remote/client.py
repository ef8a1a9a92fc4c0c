"""The one client of OpenAI-compatible servers: its key, its retries, and how a chat reply is read."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from tvc.core.errors import ServerFailure, first_line
from tvc.core.storage import Record
from tvc.engine.remote.dialect import Dialect

REFUSALS = (400, 413, 422)  # about one request, where any other status would befall the next one too
NATURAL_ENDS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_ATTEMPTS = 6
_FIRST_WAIT_S, _MAX_WAIT_S = 0.5, 600


class BrokeOff(ServerFailure):
    pass


class Client:
    def __init__(
        self,
        role: str,
        url: str,
        wait: Callable[[float], Any] = time.sleep,
        on_request: Callable[[], None] = lambda: None,
    ) -> None:
        import openai  # too slow an import for `tvc --help`

        # A variable for each role, and never OPENAI_API_KEY: that would send one provider's key to another.
        self._key = os.environ.get(f"TVC_{role.upper()}_API_KEY", "").strip()
        self._dialect, self._wait, self._on_request = Dialect(), wait, on_request
        key, headers = self._key or "none", dict[str, Any]()
        if urlsplit(url).hostname != "api.openai.com":  # the library would send these, from the environment, to anyone
            custom = [
                line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
            ]
            names = ("OpenAI-Organization", "OpenAI-Project", *custom)
            headers = {name: openai.Omit() for name in names if name.lower() not in ("", "authorization")}
            headers["Authorization"] = f"Bearer {key}"
        timeout = openai.Timeout(300, connect=10)
        self.http = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=timeout, default_headers=headers)

    def retry[T](self, call: Callable[..., T], *given: Any) -> T:
        from tenacity import Retrying, retry_if_exception, stop_after_attempt

        return Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=lambda state: _wait_s(state.outcome.exception() if state.outcome else None, state.attempt_number),
            sleep=self._wait,
            reraise=True,
        )(call, *given)

    def post(self, path: str, body: Record) -> Iterator[Record]:
        """Raises at once if the request is refused. A reply that is not streamed is one chunk."""
        import openai

        self._on_request()
        sent = self._dialect.spell(body)
        try:
            return _chunks(
                self.http.post(path, body=sent, cast_to=object, stream=True, stream_cls=openai.Stream[object])
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if not self._dialect.learn(sent, error):
                raise
        return self.post(path, body)

    def describe(self, error: Exception) -> str:
        return first_line(error).replace(self._key, "***") if self._key else first_line(error)


def _chunks(stream: Any) -> Iterator[Record]:
    with stream:
        is_streamed = "event-stream" in stream.response.headers.get("content-type", "")
        yield from stream if is_streamed else [json.loads(stream.response.read())]


class ChatStream:
    """Yields a chat reply's (reasoning, content) pieces, and then knows how it ended."""

    def __init__(self, chunks: Iterator[Record]) -> None:
        self._chunks, self.usage, self.finish_reason = chunks, dict[str, int](), ""

    def __iter__(self) -> Iterator[tuple[str, str]]:
        try:
            for chunk in self._chunks:
                self.usage = chunk.get("usage") or self.usage
                for choice in (chunk.get("choices") or [])[:1]:
                    reason = choice.get("finish_reason") or self.finish_reason or ("" if "delta" in choice else "stop")
                    self.finish_reason = "stop" if reason.lower() in NATURAL_ENDS else reason
                    message = choice.get("delta") or choice.get("message") or {}
                    reasoning, content = (
                        message.get("reasoning") or message.get("reasoning_content"),
                        message.get("content"),
                    )
                    yield _text(reasoning) + _text(content, "thinking"), _text(content)
        except Exception as error:  # a broken connection is reported by whichever HTTP library the client uses
            if is_out_of_quota(error):
                raise
            if not self.finish_reason:
                raise BrokeOff(f"its reply broke off ({first_line(error)})") from error
        if self.finish_reason in ("", "error", "abort"):
            raise BrokeOff(f"its reply broke off, with the finish reason {self.finish_reason or None}")


def _text(content: Any, kind: str = "text") -> str:
    """Content is a string, or a list of chunks of text and of thinking."""
    if isinstance(content, list):
        return "".join(_text(chunk.get(kind)) for chunk in content)
    return (content or "") if kind == "text" else ""


def is_out_of_quota(error: BaseException) -> bool:
    return "insufficient_quota" in (getattr(error, "code", None), getattr(error, "type", None))


def _may_pass(error: BaseException) -> bool:
    import openai

    status = getattr(error, "status_code", 0)
    passing = isinstance(error, BrokeOff | openai.APIConnectionError) or status in (408, 409, 429) or status >= 500
    return passing and not is_out_of_quota(error)


def _wait_s(error: BaseException | None, attempt: int) -> float:
    """What `Retry-After` asks for, in seconds or as a date; else twice as long each time."""
    asked = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    with suppress(ValueError):
        seconds = float(asked) if asked[:1].isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
        return min(max(seconds, 0), _MAX_WAIT_S)
    return _FIRST_WAIT_S * 2 ** (attempt - 1)

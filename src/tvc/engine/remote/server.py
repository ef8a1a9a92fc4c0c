"""Speaking to a model's server, and learning what kind it is."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import openai

from tvc.core.context import Context, View
from tvc.core.errors import InputError, ServerFailure, first_line, unknown
from tvc.core.images import picture_url
from tvc.core.storage import Record
from tvc.engine.remote.dialect import Dialect
from tvc.engine.remote.endpoint import api_key, connect

_RETRIES = 5
_NO_SUCH_ROUTE = (403, 404, 405, 501)


class Server:
    def __init__(self, url: str, name: str) -> None:
        self.name, self._client = name, connect("model", url, _RETRIES)
        self.root = url.rstrip("/").removesuffix("/v1")
        self._image_url = lru_cache(maxsize=64)(picture_url)  # every look sends a problem's images again
        self._dialect = Dialect(needs_greedy=True)
        self.card = self._find_card()

    def stream(self, path: str, body: Record) -> Iterator[Record]:
        with self._open(path, self._dialect.spell(body)) as chunks:
            if "event-stream" in chunks.response.headers.get("content-type", ""):
                yield from chunks  # type: ignore[misc]
            else:  # a server that does not stream
                yield json.loads(chunks.response.read())

    def has_route(self, path: str) -> bool:
        """An empty request is refused either way, but not as unknown if the route is there."""
        try:
            self._client.post(path, body={}, cast_to=object)
        except openai.APIError as error:
            if (status := getattr(error, "status_code", None)) not in (400, 422, *_NO_SUCH_ROUTE):
                raise self.explain(error) from error
            return status not in _NO_SUCH_ROUTE
        return False

    def explain(self, error: Exception) -> Exception:
        """A refusal is about one request. Anything else would befall the next one too."""
        cause = first_line(error).replace(key, "***") if (key := api_key("model")) else first_line(error)
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        if isinstance(error, InputError) or str(status) in ("400", "413", "422"):
            return InputError(
                cause if isinstance(error, InputError) else f"The model's server refused it: {cause[:300]}."
            )
        remedy = "set TVC_MODEL_API_KEY" if status in (401, 403) else "check --base-url, --model and that server"
        return ServerFailure(f"The model's server failed: {cause[:300]}; {remedy}.")

    def _open(self, path: str, body: Record) -> "openai.Stream[object]":
        try:
            return self._client.post(path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object])
        except openai.BadRequestError as error:
            if not self._dialect.learn(body, error):
                raise
        return self._open(path, self._dialect.spell(body))

    def _find_card(self) -> Record:
        """What `/models` says of the model. Some servers list none, or not all that they would load."""
        try:
            listed: Any = self._client.with_options(max_retries=1, timeout=30).get("/models", cast_to=object)
        except openai.APIError as error:
            if (status := getattr(error, "status_code", 401)) == 401:
                raise InputError(str(self.explain(error))) from error
            if status not in (400, *_NO_SUCH_ROUTE):  # an outage must not pass for another kind of server
                raise self.explain(error) from error
            return {}
        rows = listed.get("data") if isinstance(listed, dict) else None
        cards = {str(card.get("id")): card for card in rows or () if isinstance(card, dict)}
        if self.name not in cards and any(card.get("owned_by") in ("vllm", "sglang", "tvc") for card in cards.values()):
            raise unknown("served model", self.name, cards)
        card = cards.get(self.name, {})
        parent = cards.get(card.get("parent") or "", {})  # an adapter has its base model's tokenizer and context
        return card | {name: parent.get(name) for name in ("root", "max_model_len") if parent}

    def image_urls(self, context: Context) -> list[str]:
        return [self._image_url(part.picture) for part in context if isinstance(part, View)]

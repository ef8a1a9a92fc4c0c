"""Speaking to a model's server, and learning what kind it is."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import openai

from tvc.core.errors import InputError, ServerFailure, unknown
from tvc.core.storage import Record
from tvc.engine.remote.client import REFUSALS, Client
from tvc.engine.remote.uploads import picture_url

_NO_SUCH_ROUTE = (403, 404, 405, 501)


class Server:
    def __init__(self, url: str, name: str) -> None:
        self.name, self._client = name, Client("model", url)
        self.root = url.rstrip("/").removesuffix("/v1")
        self.image_url = lru_cache(maxsize=64)(picture_url)  # every look sends a problem's images again
        self.card = self._find_card()

    def stream(self, path: str, body: Record) -> Iterator[Record]:
        """Only the start is retried, since its first tokens may already have been read."""
        return self._client.retry(self._client.post, path, body)

    def has_route(self, path: str) -> bool:
        """An empty request is refused either way, but not as unknown if the route is there."""
        try:
            self._client.retry(lambda: self._client.http.post(path, body={}, cast_to=object))
        except openai.APIError as error:
            if (status := getattr(error, "status_code", None)) not in (400, 422, *_NO_SUCH_ROUTE):
                raise self.explain(error) from error
            return status not in _NO_SUCH_ROUTE
        return False

    def answer_to(self, path: str, body: Record) -> list[Record]:
        """Nothing if it is refused. An outage must not pass for a refusal."""
        try:
            return [chunk for chunk in self._client.post(path, body) if chunk.get("choices")]
        except openai.APIError as error:
            if isinstance(error, openai.APIConnectionError) or getattr(error, "status_code", 0) in (429, 502, 503, 504):
                raise self.explain(error) from error
            return []

    def explain(self, error: Exception) -> Exception:
        cause = self._client.describe(error)
        status = getattr(error, "status_code", None) or getattr(error.__cause__ or error, "code", None)
        if isinstance(error, InputError) or str(status) in map(str, REFUSALS):
            return InputError(
                cause if isinstance(error, InputError) else f"The model's server refused it: {cause[:300]}."
            )
        remedy = "set TVC_MODEL_API_KEY" if status in (401, 403) else "check --base-url, --model and that server"
        return ServerFailure(f"The model's server failed: {cause[:300]}; {remedy}.")

    def _find_card(self) -> Record:
        """What `/models` says of the model. Some servers list none, or not all that they would load."""
        try:
            listed: Any = self._client.http.with_options(max_retries=1, timeout=30).get("/models", cast_to=object)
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

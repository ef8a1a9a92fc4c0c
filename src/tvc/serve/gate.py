"""What every request passes first: who may ask, how much, and how many at once."""

import asyncio
import base64
import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tvc.serve.faults import Fault, queue_full
from tvc.serve.metrics import Metrics
from tvc.serve.options import KEY_VARIABLE, ServeOptions, is_loopback

_BODY_TIMEOUT_S = 120


class Gate:
    def __init__(self, app: ASGIApp, plan: ServeOptions, capacity: int, metrics: Metrics) -> None:
        self._app, self._key, self._max_body_mib = app, plan.key, plan.max_body_mib
        self._room, self._metrics = capacity, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        posts, headers = scope["method"] == "POST", Headers(scope=scope)
        self._room -= posts
        try:
            try:
                self._check_sender(headers)
                if posts and self._room < 0:  # before its body takes any memory
                    raise queue_full()
                body = await self._read(headers, receive) if posts else b""
            except Fault as fault:
                if scope["path"] == "/v1/chat/completions":
                    self._metrics.requests.labels(fault.status).inc()
                return await fault.response()(scope, receive, send)
            unread = [{"type": "http.request", "body": body}] if posts else []

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            return await self._app({**scope, "body": body}, replay, send)
        finally:
            self._room += posts

    def _check_sender(self, headers: Headers) -> None:
        host = headers.get("host", "localhost")
        if self._key and not hmac.compare_digest(_offered_key(headers), self._key.encode()):
            raise Fault(401, "The API key is missing or wrong.", "invalid_api_key")
        try:
            name, origin = urlsplit(f"//{host}").hostname or "", urlsplit(headers.get("origin", f"//{host}")).netloc
        except ValueError:
            raise Fault(400, "The Host or Origin header is malformed.") from None
        # A web page could otherwise use the server from its visitor's browser.
        if not self._key and not is_loopback(name):
            raise Fault(403, f"Without a key the server answers only as localhost; start it with {KEY_VARIABLE}.")
        holds_key = self._key and headers["authorization"].lower().startswith("bearer ")  # a browser never adds this
        if origin != host and not holds_key:
            raise Fault(403, "Requests from another site's page are refused.")

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        limit, body = self._max_body_mib * 2**20, bytearray()
        too_large = Fault(413, f"The request is over the limit of {self._max_body_mib} MiB; send smaller images.")
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        with suppress(TimeoutError):
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    if len(body) > limit:
                        raise too_large
                    if not message.get("more_body"):
                        return bytes(body)
        raise Fault(408, f"The request's body did not arrive within {_BODY_TIMEOUT_S} seconds.")


def _offered_key(headers: Headers) -> bytes:
    """A bearer token or, from a browser, the password."""
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(secret).partition(b":")[2]
    return secret.strip().encode("latin-1") if scheme.lower() == "bearer" else b""

"""What the page's Gradio routes may do."""

import json
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tvc.serve.faults import Fault

# The page needs no more of Gradio's routes than these. Others fetch URLs or record to disk.
_ROUTES = ("upload", "file=", "queue/", "heartbeat/", "info", "startup-events", "app_id")
_ONLY_ITSELF = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


class Fenced:
    """Keeps Gradio from fetching anything on a visitor's word, and the page from loading anything from elsewhere."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, is_gradio, route = scope.get("path", "").partition("/gradio_api/")
        if is_gradio and (not route.startswith(_ROUTES) or "//" in route or _names_a_url(route, scope.get("body"))):
            return await Fault(400, "The page takes uploaded images only.").response()(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", _ONLY_ITSELF)]
            await send(message)

        return await self._app(scope, receive, send_with_policy)


def _names_a_url(route: str, body: bytes | None) -> bool:
    paths: list[Any] = []
    if body and route != "upload":
        try:
            json.loads(body, object_hook=lambda fields: paths.append(fields.get("path")))
        except (ValueError, RecursionError):
            return True
    return any("://" in str(path) for path in paths)

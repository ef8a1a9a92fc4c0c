"""`serve`: bind the port, load the model, and answer until stopped."""

import asyncio
import gc
import importlib.util
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from tvc.core.errors import InputError
from tvc.inference.model import Model
from tvc.serve.app import create_api
from tvc.serve.gate import Gate
from tvc.serve.options import ServeOptions
from tvc.serve.service import Service

_NO_PAGE = "The web page needs an extra: pip install 'tvc[page]'"
_LAST_REPLIES_S = 5


class _Server(uvicorn.Server):
    """At shutdown, replies get a few seconds to finish. The rest end with an error."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_LAST_REPLIES_S, self._service.abandon_replies)
        await super().shutdown(sockets)


def serve(
    model: Model, plan: ServeOptions | None = None, tell: Callable[[str], object] = print, **options: Any
) -> None:
    """Blocks until SIGINT or SIGTERM. `options` are the defaults for requests, as in `Model.ask`."""
    plan = plan or ServeOptions()
    with open_server(model, plan, options) as (server, listener):
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        tell(f"Serving at {url}/v1. " + (f"The page is at {url}" if _has_page(plan) else _NO_PAGE * plan.page))
        # A finished request is a cycle that holds its images. With the model's objects set aside, collecting is cheap.
        gc.freeze()
        gc.set_threshold(2000, 5, 2)
        server.run([listener])


@contextmanager
def open_server(
    model: Model, plan: ServeOptions, options: dict[str, Any]
) -> Iterator[tuple[uvicorn.Server, socket.socket]]:
    """The port is taken first, so that a busy one is reported before the weights load. Early clients wait."""
    try:
        family = socket.AF_INET6 if ":" in plan.host else socket.AF_INET
        listener = socket.create_server((plan.host, plan.port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"Cannot listen on {plan.host} port {plan.port}: {error.strerror}; try another.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, closing(Service(model, plan, options)) as service:
        gated = Gate(_with_page(service, plan), plan, service.capacity, service.metrics)
        settings: dict[str, Any] = {
            "log_level": "warning",
            "timeout_graceful_shutdown": 2 * _LAST_REPLIES_S,
            "ws": "none",
        }
        yield _Server(uvicorn.Config(gated, timeout_keep_alive=75, **settings), service), listener


def _has_page(plan: ServeOptions) -> bool:
    return plan.page and importlib.util.find_spec("gradio") is not None


def _with_page(service: Service, plan: ServeOptions) -> ASGIApp:
    api = create_api(service)
    if not _has_page(plan):
        api.add_route("/", lambda _: PlainTextResponse(f"The API is at /v1. {_NO_PAGE * plan.page}"))
        return api
    from tvc.serve.page import add_page

    return add_page(api, service, plan)

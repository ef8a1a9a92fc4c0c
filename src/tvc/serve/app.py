"""The HTTP routes."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tvc.core.storage import Record
from tvc.serve.faults import Fault, as_fault
from tvc.serve.schema import ChatRequest
from tvc.serve.service import Order, Reply, Service

_LOG = logging.getLogger("tvc")
_CLIENT_LEFT = 499
_UNTIL_TOLD_S = 3600  # at shutdown a stream ends with an error; cut off in silence, it would pass for whole


def create_api(service: Service) -> FastAPI:
    # The documentation pages would load their scripts from other sites.
    api, started = FastAPI(title="tvc", openapi_url=None), int(time.time())
    card = {"id": service.name, "object": "model", "created": started, "owned_by": "tvc"}
    card["max_model_len"] = service.model.context_length

    @api.get("/health")
    async def health() -> Response:
        is_lost = service.dispatcher.has_lost_device
        return JSONResponse({"status": "the GPU has failed; restart" if is_lost else "ok"}, 503 if is_lost else 200)

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/v1/models")
    async def models() -> Record:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Record:
        _check_name(service, name)
        return card

    @api.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        return _Completion(service, await request.body())

    @api.api_route("/v1/{path:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def unknown(request: Request) -> None:
        raise Fault(404, f"There is no {request.method} route here; use POST /v1/chat/completions or GET /v1/models.")

    api.add_exception_handler(Fault, lambda _, fault: as_fault(fault).response())
    api.add_exception_handler(HTTPException, lambda _, error: Fault(error.status_code, error.detail).response())
    return api


def _check_name(service: Service, name: str | None) -> None:
    if name not in (None, service.name, service.model.name):
        raise Fault(
            404, f"The model {name!r:.80} is not served here; ask for {service.name!r}.", "model_not_found", "model"
        )


class _Completion(Response):
    """Does the work while it is being sent, so that however the exchange ends, the reply is closed."""

    def __init__(self, service: Service, body: bytes) -> None:
        super().__init__()
        self._service, self._request_body, self._status = service, body, _CLIENT_LEFT
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, start = None, time.perf_counter()
        try:
            try:
                request, order = await asyncio.get_running_loop().run_in_executor(self._service.readers, self._read)
                reply = self._service.start(order, request.stream)
                if request.stream:
                    response: Response = EventSourceResponse(
                        self._events(reply, request), sep="\n", shutdown_grace_period=_UNTIL_TOLD_S
                    )
                else:
                    response = await self._whole(reply, receive)
            except Exception as error:
                response = as_fault(error).response()
                self._status = response.status_code
            await response(scope, receive, send)
        finally:
            if reply:
                reply.close()
            self._service.metrics.requests.labels(self._status).inc()
            usage = "".join(f" {name}={count}" for name, count in reply.usage().items()) if reply else ""
            _LOG.info(f"{self._head['id']} status={self._status} seconds={time.perf_counter() - start:.2f}{usage}")

    def _read(self) -> tuple[ChatRequest, Order]:
        request = ChatRequest.model_validate_json(self._request_body)
        _check_name(self._service, request.model)
        options, thinking = request.options(), request.chat_template_kwargs.enable_thinking
        if request.wants_low_detail and not self._service.model.capabilities.only_messages:
            options.setdefault("max_image_tokens", self._service.model.family.tile_tokens)
        return request, self._service.order(
            request.problem(), request.policy, options, request.n, request.stop, thinking
        )

    async def _whole(self, reply: Reply, receive: Receive) -> Response:
        # With the body read, all that can still be received is the news that the client has left.
        ended, left = asyncio.ensure_future(anext(reply.chunks(), None)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([ended, left], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                return Response(status_code=_CLIENT_LEFT)
            ended.result()
        finally:
            ended.cancel()
            left.cancel()
        self._status = 200
        choices = [choice.whole() for choice in reply.choices]
        return JSONResponse(self._head | {"object": "chat.completion", "choices": choices, "usage": reply.usage()})

    async def _events(self, reply: Reply, request: ChatRequest) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk"}
        for index in range(request.n):
            opening = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield json.dumps(head | {"choices": [opening]})
        try:
            async for choice in reply.chunks():
                yield json.dumps(head | {"choices": [choice]})
        except Exception as error:
            fault = as_fault(error)
            self._status = fault.status
            yield json.dumps(fault.body)
            return
        self._status = 200
        if request.stream_options.include_usage:
            yield json.dumps(head | {"choices": [], "usage": reply.usage()})
        yield "[DONE]"

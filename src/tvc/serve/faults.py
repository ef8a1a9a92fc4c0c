"""Errors in OpenAI's shape."""

import logging
from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from tvc.core.errors import InputError, ServerFailure

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Fault(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        readable = message.encode(errors="replace").decode()  # it may quote half a surrogate pair
        self.body: dict[str, Any] = {"error": {"message": readable, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": 'Basic realm="tvc"'}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def queue_full() -> Fault:
    return Fault(429, "The queue is full; try again shortly.", "queue_full")


def as_fault(error: BaseException) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        place = ".".join(str(step) for step in first["loc"])[:200]
        cause = "not supported here; leave it out" if first["type"] == "extra_forbidden" else first["msg"]
        return Fault(
            400, f"{place or 'The request'}: {cause.removeprefix('Value error, ')[:300]}.", param=place or None
        )
    if isinstance(error, InputError):
        return Fault(400, str(error))
    logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
    if isinstance(error, ServerFailure):
        return Fault(502, "The model's own server failed; this server's log says how.")
    return Fault(500, f"The model failed ({type(error).__name__}); the server's log says how.")

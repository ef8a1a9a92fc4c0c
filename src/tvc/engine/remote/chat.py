"""A server that only takes whole messages, and replies in pieces of text."""

from collections.abc import Generator

from tvc.core.context import Message, View
from tvc.core.errors import InputError
from tvc.core.storage import Record
from tvc.core.thinking import CLOSE_THINKING, THINK_OPEN
from tvc.engine.protocol import Continuation, Request
from tvc.engine.remote.client import STREAMED, ChatStream
from tvc.engine.remote.dialect import UNRESTRICTED, changed_sampling
from tvc.engine.remote.server import Server
from tvc.engine.remote.uploads import message


def chat(server: Server, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    messages = [_message(server, each) for each in request.messages]
    body = {"model": server.name, "messages": messages, **_settings(server, request), **STREAMED}
    stream, pieces, thinking = ChatStream(server.stream("/chat/completions", body)), continuation.pieces, False
    for reasoning, content in stream:
        if reasoning:
            pieces.append(reasoning if pieces else f"{THINK_OPEN}\n{reasoning}")
            thinking = True
        if content:
            pieces.append(CLOSE_THINKING * thinking + content)
            thinking = False
        yield
    if stream.finish_reason == "content_filter":
        raise InputError("The model's server withheld its reply, by its content filter; reword the problem.")
    continuation.usage, continuation.ended = stream.usage, "stop" if stream.finish_reason == "stop" else "length"


def _message(server: Server, given: Message) -> Record:
    parts = [part.picture if isinstance(part, View) else part for part in given.parts]
    return message(given.role, parts, server.image_url)


def _settings(server: Server, request: Request) -> Record:
    sampling = request.sampling
    settings = (
        changed_sampling(sampling)
        | {"temperature": sampling.temperature}
        | ({"seed": sampling.seed % 2**31} if sampling.temperature else {})
    )
    if sampling.temperature and server.card.get("owned_by") in ("vllm", "sglang"):
        settings = UNRESTRICTED | settings
    if server.card.get("owned_by") == "tvc":  # or it would add looks of its own
        return settings | {
            "policy": "none",
            "max_tokens": min(request.max_tokens, server.card["max_model_len"] or request.max_tokens),
        }
    # A server that states its context refuses a limit which the prompt leaves no room for, and needs none.
    roomy = 2 * request.max_tokens <= (server.card.get("max_model_len") or 2 * request.max_tokens)
    return settings | ({"max_tokens": request.max_tokens} if roomy else {})

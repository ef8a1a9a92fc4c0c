"""A server that only takes whole messages, and replies in pieces of text."""

from collections.abc import Generator

from tvc.core.context import Message, View
from tvc.core.errors import InputError
from tvc.core.storage import Record
from tvc.core.thinking import CLOSE_THINKING, THINK_OPEN
from tvc.engine.protocol import Continuation, Request, Sampling
from tvc.engine.remote.client import STREAMED, ChatStream
from tvc.engine.remote.dialect import UNRESTRICTED
from tvc.engine.remote.server import Server


def chat(server: Server, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    messages = [_message(server, message) for message in request.messages]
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


def _message(server: Server, message: Message) -> Record:
    parts = [
        {"type": "image_url", "image_url": {"url": server.image_url(part.picture)}}
        if isinstance(part, View)
        else {"type": "text", "text": part}
        for part in filter(None, message.parts)
    ]
    return {"role": message.role, "content": parts if len(message.parts) > 1 else message.parts[0]}


def _settings(server: Server, request: Request) -> Record:
    """Beyond the temperature, only what was asked for is sent: servers refuse fields that they do not know."""
    sampling, usual = request.sampling, Sampling()
    names = ("top_p", "top_k", "repetition_penalty", "presence_penalty", "frequency_penalty")
    settings = {name: getattr(sampling, name) for name in names if getattr(sampling, name) != getattr(usual, name)}
    settings |= {"temperature": sampling.temperature} | (
        {"seed": sampling.seed % 2**31} if sampling.temperature else {}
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

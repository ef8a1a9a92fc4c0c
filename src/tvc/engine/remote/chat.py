"""A server that only takes whole messages. It keeps its tokenizer and its template to itself.

So here a "token" is a piece of text, and markup is text with marks of our own for turns and images.
"""

import re
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any

from tvc.core.answers import THINK_CLOSE, THINK_OPEN
from tvc.core.context import Context, View
from tvc.core.errors import InputError, ServerFailure
from tvc.core.problem import Turn
from tvc.core.storage import Record
from tvc.core.thinking import ThinkingSplitter
from tvc.engine.protocol import Continuation, Request, Sampling
from tvc.engine.remote.dialect import UNRESTRICTED
from tvc.engine.remote.endpoint import NATURAL_ENDS, reasoning_and_content
from tvc.engine.remote.server import Server

_SECRET = uuid.uuid4().hex  # so that no text can hold a mark
_IMAGE = f"<{_SECRET} image>"
_TURN = re.compile(f"<{_SECRET} (system|user|assistant)>")


def _turn(role: str, text: str = "") -> str:
    return f"<{_SECRET} {role}>{text}"


class PlainChat:
    """Stands in for `models.chat.Chat`."""

    opens_thinking = False

    def escape(self, text: str) -> str:
        return text

    def encode(self, markup: str) -> tuple[str, ...]:
        return (markup,) if markup else ()

    def decode(self, pieces: Sequence[str]) -> str:
        return "".join(pieces)

    def decoder(self) -> Callable[[str], str]:
        return lambda piece: piece

    def opening(self, turns: Sequence[Turn]) -> str:
        return "".join(_turn(turn.role, _IMAGE.join(turn.around_images())) for turn in turns) + _turn("assistant")

    def next_turn(self, text: str, images: int) -> str:
        return _turn("user", text + _IMAGE * images) + _turn("assistant")


class PlainFamily:
    """Stands in for `models.family.Family`. Only the server can count tokens, so it checks that they fit."""

    chat, context_length, trained = PlainChat(), 2**30, None
    image_markup, image_margin = _IMAGE, ""

    def count_tokens(self, context: Context) -> int:
        return 0


def chat(server: Server, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    body = {"model": server.name, "messages": _messages(server, request.context), **_settings(server, request)}
    pieces: list[Any] = continuation.ids
    thinking, finish_reason = False, None
    for chunk in server.stream("/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}):
        continuation.usage = chunk.get("usage") or continuation.usage
        for choice in (chunk.get("choices") or [])[:1]:
            reasoning, content = reasoning_and_content(choice)
            finish_reason = choice.get("finish_reason") or finish_reason
            if reasoning:
                pieces.append(reasoning if pieces else f"{THINK_OPEN}\n{reasoning}")
                thinking = True
            if content:
                pieces.append(f"\n{THINK_CLOSE}\n\n{content}" if thinking else content)
                thinking = False
        yield
    if finish_reason in (None, "error", "abort"):
        raise ServerFailure("its reply broke off")
    if finish_reason == "content_filter":
        raise InputError("The model's server withheld its reply, by its content filter; reword the problem.")
    continuation.ended = "stop" if finish_reason.lower() in NATURAL_ENDS else "length"


def _settings(server: Server, request: Request) -> Record:
    """Beyond the temperature, only what was asked for is sent: servers refuse fields that they do not know."""
    sampling, usual = request.sampling, Sampling()
    names = ("top_p", "top_k", "repetition_penalty")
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


def _messages(server: Server, context: Context) -> list[Record]:
    segments: Any = context
    markup = "".join(_IMAGE if isinstance(part, View) else "".join(part) for part in segments)
    urls = iter(server.image_urls(context))
    _, *fields, _, begun = _TURN.split(markup)
    assert not begun, "the model refuses policies that would continue a reply"
    messages = []
    for role, text in zip(fields[::2], fields[1::2], strict=True):
        parts: list[Record] = []
        for index, span in enumerate(text.split(_IMAGE)):
            parts += [{"type": "image_url", "image_url": {"url": next(urls)}}] if index else []
            parts += [{"type": "text", "text": span}] if span else []
        content = parts if _IMAGE in text else _said(text) if role == "assistant" else text
        messages.append({"role": role, "content": content})
    return messages


def _said(reply: str) -> str:
    """Templates drop earlier thinking. One that a look interrupted is sent as plain text, or it would be lost."""
    splitter = ThinkingSplitter(prompt_opens=False)
    reasoning, content = map("".join, zip(splitter.feed(reply), splitter.end_turn(), strict=True))
    return (content or reasoning).strip()

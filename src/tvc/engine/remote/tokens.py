"""What servers that continue a half-written reply have in common."""

from typing import Any

from tvc.core.context import Context, View
from tvc.core.errors import InputError, ServerFailure
from tvc.core.storage import Record
from tvc.engine.protocol import Continuation, Request
from tvc.models.family import Family


def views_of(context: Context) -> list[View]:
    return [part for part in context if isinstance(part, View)]


def unexpanded(family: Family, context: Context) -> list[int]:
    """Ids with one marker for each image, as a chat template leaves them."""
    marker = family.chat.encode(family.image_markup)
    return [token for part in context for token in (marker if isinstance(part, View) else part)]


def sampling_of(family: Family, request: Request) -> Record:
    """Every setting is sent, so that none of the server's own defaults applies."""
    sampling = request.sampling
    return {
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-9),
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "stop_token_ids": sorted(family.stop_ids),
    } | ({"logit_bias": dict.fromkeys(map(str, sampling.banned), -100)} if sampling.banned else {})


def add_tokens(continuation: Continuation, family: Family, ids: list[int], finish_reason: Any) -> None:
    continuation.ids += [token for token in ids if token not in family.stop_ids]
    if finish_reason in ("stop", "length"):
        continuation.ended = finish_reason
    elif finish_reason:
        raise ServerFailure(f"its reply ended with {finish_reason!r}")


def check_survives_as_text(family: Family, ids: list[int], server: str, *own_markers: str) -> None:
    """A server that tokenises the text anew would make control tokens of look-alikes."""
    tokenizer = family.chat.tokenizer
    text, controls = tokenizer.decode(ids), [*family.chat.control_tokens, *own_markers]
    for token, token_id in zip(controls, tokenizer.convert_tokens_to_ids(controls), strict=True):
        if token in text and text.count(token) != ids.count(token_id):
            raise InputError(f"The text holds {token}, which {server} would take for a control token; reword it.")

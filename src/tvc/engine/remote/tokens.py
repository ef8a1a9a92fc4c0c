"""vLLM's and SGLang's routes for token ids, on which a half-written reply can be continued exactly.

Their chat routes cannot do that: the template runs again, and may trim a thought or drop an image from it.
"""

from collections.abc import Generator
from typing import Any

from tvc.core.context import View
from tvc.core.errors import InputError, ServerFailure
from tvc.core.images import data_url
from tvc.core.storage import Record
from tvc.engine.protocol import Continuation, Request
from tvc.engine.remote.server import Server
from tvc.models.family import Family

VLLM_ROUTE, SGLANG_ROUTE = "/inference/v1/generate", "/generate"


def vllm(server: Server, family: Family, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    ids, urls = _unexpanded(server, family, request)
    own = {"max_tokens": request.max_tokens, "seed": request.sampling.seed % 2**63, "top_k": request.sampling.top_k}
    body = {"model": server.name, "token_ids": ids, "sampling_params": _sampling(family, request) | own, "stream": True}
    images = {"content_parts": [{"type": "image_url", "url": url} for url in urls]} if urls else {}
    counting = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    expected = family.count_tokens(request.context)
    for chunk in server.stream(server.root + VLLM_ROUTE, body | images | counting):
        _check_length((chunk.get("usage") or {}).get("prompt_tokens"), expected)
        for choice in chunk["choices"]:
            _add(continuation, family, choice.get("token_ids") or [], choice.get("finish_reason"))
            yield


def sglang(server: Server, family: Family, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    ids, urls = _unexpanded(server, family, request)
    if urls:
        _check_survives_as_text(family, ids)
    sampling, context = request.sampling, server.card.get("max_model_len") or family.context_length
    # It refuses a limit near the end of its context, part of which it keeps for itself. The reader has one too.
    limit = request.max_tokens if 2 * (family.count_tokens(request.context) + request.max_tokens) <= context else None
    own = {"max_new_tokens": limit, "sampling_seed": sampling.seed % 2**31, "top_k": sampling.top_k or -1}
    body = {"input_ids": ids, "sampling_params": _sampling(family, request) | own, "stream": True}
    body |= ({"image_data": urls} if urls else {}) | ({"lora_path": server.name} if server.card.get("parent") else {})
    received = 0
    for chunk in server.stream(server.root + SGLANG_ROUTE, body):
        facts, ending = chunk["meta_info"], chunk["meta_info"].get("finish_reason") or {}
        if ending.get("status_code") in (400, 413, 422):
            raise InputError(f"The model's server refused it: {str(ending.get('message'))[:300]}")
        # A chunk holds all ids so far or only the new ones, as the server was started. The new ones come last.
        so_far, added = chunk.get("output_ids") or [], facts.get("completion_tokens", received) - received
        _add(continuation, family, so_far[len(so_far) - added :], ending.get("type"))
        received += added
        yield


def check_vllm_reads_images(server: Server, family: Family) -> None:
    """Before 0.28 it drops them in silence. A server that does read them must refuse one that is no image."""
    ids = family.chat.encode(family.image_markup)
    body = {"model": server.name, "token_ids": list(ids), "sampling_params": {"max_tokens": 1}, "stream": True}
    no_image = {"content_parts": [{"type": "image_url", "url": data_url("image/png", b"no image")}]}
    if server.accepts(server.root + VLLM_ROUTE, body | no_image):
        raise InputError("This vLLM ignores images that are sent with token ids; upgrade it to 0.28 or later.")


def _check_length(counted: int | None, expected: int) -> None:
    if counted and counted != expected:
        raise ServerFailure(
            f"it read a prompt of {counted:,} tokens where {expected:,} were sent, so it drops images or tiles them "
            "otherwise; start it without --mm-processor-kwargs"
        )


def _unexpanded(server: Server, family: Family, request: Request) -> tuple[list[int], list[str]]:
    """Ids with one marker for each image, as a chat template leaves them, and the images."""
    marker = family.chat.encode(family.image_markup)
    ids = [token for part in request.context for token in (marker if isinstance(part, View) else part)]
    return ids, [server.image_url(part.picture) for part in request.context if isinstance(part, View)]


def _sampling(family: Family, request: Request) -> Record:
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


def _add(continuation: Continuation, family: Family, ids: list[int], finish_reason: Any) -> None:
    continuation.ids += [token for token in ids if token not in family.stop_ids]
    if finish_reason in ("stop", "length"):
        continuation.ended = finish_reason
    elif finish_reason:
        raise ServerFailure(f"its reply ended with {finish_reason!r}")


def _check_survives_as_text(family: Family, ids: list[int]) -> None:
    """With images, SGLang turns the ids into text and back, which would make control tokens of look-alikes."""
    tokenizer = family.chat.tokenizer
    text, controls = tokenizer.decode(ids), [*family.chat.control_tokens, "<image>"]  # its own marker, for any model
    for token, token_id in zip(controls, tokenizer.convert_tokens_to_ids(controls), strict=True):
        if token in text and text.count(token) != ids.count(token_id):
            raise InputError(f"The text holds {token}, which SGLang would take for a control token; reword it.")

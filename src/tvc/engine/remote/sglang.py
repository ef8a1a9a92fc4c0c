"""SGLang's route for token ids."""

from collections.abc import Generator

from tvc.core.errors import InputError
from tvc.engine.protocol import Continuation, Request
from tvc.engine.remote.client import REFUSALS
from tvc.engine.remote.server import Server
from tvc.engine.remote.tokens import add_tokens, check_survives_as_text, sampling_of, unexpanded, views_of
from tvc.models.family import Family


def sglang(server: Server, family: Family, request: Request, continuation: Continuation) -> Generator[None, None, None]:
    ids = unexpanded(family, request.context)
    if urls := [server.image_url(view.picture) for view in views_of(request.context)]:
        check_survives_as_text(family, ids, "SGLang", "<image>")  # with images, it turns ids into text and back
    sampling, context = request.sampling, server.card.get("max_model_len") or family.context_length
    # It refuses a limit near the end of its context, part of which it keeps for itself. The reader has one too.
    limit = request.max_tokens if 2 * (family.count_tokens(request.context) + request.max_tokens) <= context else None
    own = {"max_new_tokens": limit, "sampling_seed": sampling.seed % 2**31, "top_k": sampling.top_k or -1}
    body = {"input_ids": ids, "sampling_params": sampling_of(family, request) | own, "stream": True}
    body |= ({"image_data": urls} if urls else {}) | ({"lora_path": server.name} if server.card.get("parent") else {})
    received = 0
    for chunk in server.stream(server.root + "/generate", body):
        facts, ending = chunk["meta_info"], chunk["meta_info"].get("finish_reason") or {}
        if ending.get("status_code") in REFUSALS:
            raise InputError(f"The model's server refused it: {str(ending.get('message'))[:300]}")
        # A chunk holds all ids so far or only the new ones, as the server was started. The new ones come last.
        so_far, added = chunk.get("output_ids") or [], facts.get("completion_tokens", received) - received
        add_tokens(continuation, family, so_far[len(so_far) - added :], ending.get("type"))
        received += added
        yield

"""vLLM. How it was started decides which of its routes can carry a context."""

import logging
from collections.abc import Generator
from functools import cache, cached_property, lru_cache, partial

import torch
from PIL import Image

from tvc.core.context import Context, View
from tvc.core.errors import InputError, ServerFailure
from tvc.core.images import data_url, load_picture
from tvc.core.problem import Turn
from tvc.core.storage import Record
from tvc.engine.protocol import Continuation, Request
from tvc.engine.remote.one_message import as_one_message
from tvc.engine.remote.server import Server
from tvc.engine.remote.tokens import add_tokens, sampling_of, unexpanded, views_of
from tvc.engine.remote.tower import Tower, serialised
from tvc.models.family import Family, Grid
from tvc.models.flat import flatten

_IDS, _CHAT, _TEXT = "/inference/v1/generate", "/v1/chat/completions", "/v1/completions"
_STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_TOKENISED_ANEW = (
    "vLLM split the text before a look into other tokens than were written; --enable-scale-out keeps them."
)
_BLIND = "This vLLM ignores images that come in mid-reply; upgrade it to 0.28 or later."


class Vllm:
    def __init__(self, server: Server, family: Family) -> None:
        """Raises if the server drops images."""
        self._server, self._family, self._tower = server, family, Tower(family)
        self._rendered = lru_cache(maxsize=16)(self._render)
        self._tell_of_new_tokens = cache(partial(logging.getLogger("tvc").warning, _TOKENISED_ANEW))  # once
        self._takes_ids = server.has_route(server.root + _IDS)
        if self._takes_ids:
            self._check_reads_images()
        self.continues = self._takes_ids or self._chat_continues()
        self.takes_features = self.continues and self._takes_features()

    def __call__(self, request: Request, continuation: Continuation) -> Generator[None, None, None]:
        path, prompt = self._prompt(request.context)
        expected = self._family.count_tokens(request.context)
        for chunk in self._server.stream(self._server.root + path, self._body(path, prompt, request)):
            self._check_prompt(path, chunk, request.context, expected)
            for choice in chunk["choices"]:
                add_tokens(continuation, self._family, choice.get("token_ids") or [], choice.get("finish_reason"))
                yield

    def _prompt(self, context: Context) -> tuple[str, Record]:
        """Pixels wherever the server's processor can make the views of them, and else features."""
        family, views = self._family, views_of(context)
        settings = [family.processor_settings(view) for view in views]
        shared = next(iter(settings), {})
        if shared is not None and all(each == shared for each in settings) and (not shared or self._takes_settings):
            urls = [self._server.image_url(view.picture) for view in views]
            if self._takes_ids and not shared:
                parts = [{"type": "image_url", "url": url} for url in urls]
                return _IDS, {"token_ids": unexpanded(family, context)} | ({"content_parts": parts} if parts else {})
            images = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
            return _CHAT, as_one_message(family, context, images) | ({"mm_processor_kwargs": shared} if shared else {})
        if not self.takes_features:
            raise InputError(
                "vLLM would tile these images in its own way, past their budget; start it with --enable-prompt-embeds "
                "or, if all get the same tiles, with --trust-request-mm-kwargs."
            )
        if family.features_travel == "in the prompt":
            return _TEXT, {"prompt_embeds": serialised(self._tower.embeddings(context))}
        if self._takes_ids:
            return _IDS, self._ids_with_features(context)
        return _CHAT, as_one_message(family, context, map(self._features_of, views))

    def _body(self, path: str, prompt: Record, request: Request) -> Record:
        own = {"max_tokens": request.max_tokens, "seed": request.sampling.seed % 2**63, "top_k": request.sampling.top_k}
        sampling = sampling_of(self._family, request) | own
        settings = {"sampling_params": sampling} if path == _IDS else sampling | {"return_token_ids": True}
        return {"model": self._server.name} | prompt | settings | _STREAMED

    def _features_of(self, view: View) -> Record:
        return self._features_part(self._tower.cells(view), self._family.grid(view))

    def _features_part(self, cells: torch.Tensor, grid: Grid) -> Record:
        merge = self._family.config.vision_config.spatial_merge_size
        patches = torch.tensor([1, merge * grid.height, merge * grid.width])
        fields = {"image_embeds": serialised(cells), "image_grid_thw": serialised(patches)}
        return {"type": "image_embeds", "image_embeds": fields}

    def _ids_with_features(self, context: Context) -> Record:
        flat = flatten(context, self._family)
        rendered = [self._rendered(view) for view, _ in flat.views]
        features = {
            name: {"image": [each[name]["image"][0] for each in rendered]} for name in ("mm_hashes", "kwargs_data")
        }
        places = [{"offset": int(cells[0]), "length": len(cells)} for _, cells in flat.views]
        return {"token_ids": flat.ids.tolist(), "features": features | {"mm_placeholders": {"image": places}}}

    def _render(self, view: View) -> Record:
        """The route for ids takes features only in the server's own encoding, which the server can make."""
        body = {"model": self._server.name, "messages": [{"role": "user", "content": [self._features_of(view)]}]}
        return next(self._server.stream(f"{self._server.root}{_CHAT}/render", body))["features"]

    def _check_prompt(self, path: str, chunk: Record, context: Context, expected: int) -> None:
        """Text that is tokenised anew may change its length, so there only the control tokens are compared."""
        family = self._family
        if path != _CHAT and (counted := (chunk.get("usage") or {}).get("prompt_tokens")):
            is_right = abs(counted - expected) <= 2 * bool(family.image_margin) * len(views_of(context))
        elif path == _CHAT and (read := chunk.get("prompt_token_ids")):
            sent = flatten(context, family).ids.tolist()
            controls = [[token for token in ids if token in family.chat.control_ids] for ids in (read, sent)]
            counted, is_right = len(read), controls[0] == controls[1]
            if is_right and read != sent:
                self._tell_of_new_tokens()
        else:
            return
        if not is_right:
            raise ServerFailure(
                f"it read a prompt of {counted:,} tokens where {expected:,} were sent, so it drops images or tiles "
                "them otherwise; start it without --mm-processor-kwargs"
            )

    def _ask(self, path: str, prompt: Record) -> list[Record]:
        return self._server.answer_to(self._server.root + path, self._body(path, prompt, Request((), 1)))

    def _check_reads_images(self) -> None:
        """Before 0.28 it drops them in silence. A server that does read them must refuse one that is no image."""
        no_image = [{"type": "image_url", "url": data_url("image/png", b"no image")}]
        ids = self._family.chat.encode(self._family.image_markup)
        if self._ask(_IDS, {"token_ids": list(ids), "content_parts": no_image}):
            raise InputError(_BLIND)

    def _chat_continues(self) -> bool:
        """Whether a small look comes back as the very tokens that were meant."""
        family, view = self._family, View(load_picture(Image.new("RGB", (256, 56))))  # thin, so it gets few tiles
        before, after = family.chat.opening([Turn("user", "Why?", 1)]).split(family.image_markup)
        first, second, third = map(family.chat.encode, (before, f"{after}So:\n", "\nSo\n"))  # some templates trim
        context = (first, view, second, view, third)
        read = [token for chunk in self._ask(*self._prompt(context)) for token in chunk.get("prompt_token_ids") or ()]
        sent = flatten(context, family).ids.tolist()
        if read and read.count(family.image_token_id) <= len(views_of(context)) < sent.count(family.image_token_id):
            raise InputError(_BLIND)
        return read == sent

    @cached_property
    def _takes_settings(self) -> bool:
        asked = {"messages": [{"role": "user", "content": "?"}], "mm_processor_kwargs": {"do_resize": True}}
        return bool(self._ask(_CHAT, asked))

    def _takes_features(self) -> bool:
        family = self._family
        cell = torch.zeros(1, family.feature_width)
        if family.features_travel == "in the prompt":
            return bool(self._ask(_TEXT, {"prompt_embeds": serialised(cell)}))
        if family.features_travel == "as an image":
            return bool(
                self._ask(_CHAT, {"messages": [{"role": "user", "content": [self._features_part(cell, Grid(1, 1))]}]})
            )
        return False

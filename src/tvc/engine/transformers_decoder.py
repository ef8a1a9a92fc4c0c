"""`transformers`' own forward pass behind the same scheduler and paged cache: slower than the fused decoder, but it
runs language models of any shape, and on several GPUs.

T tokens, S sequences, H heads, G key-value heads, d the size of a head.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache

from tvc.engine.batch import Batch, slots_of
from tvc.engine.decoder import Watch
from tvc.engine.kernels import AttentionShape, Kernels
from tvc.engine.pages import PAGE_TOKENS
from tvc.models.family import ATTENTION_BACKENDS, Family
from tvc.models.language import attending_layers, soft_capped
from tvc.models.packed import AttentionLayer, attend_one, open_to_mixers, run_packed

_KEYS_AT_ONCE = 2**17  # gathered from the cache for a group of decoding sequences


class TransformersCache:
    """[slots, G, d] keys and values for each layer that attends, on that layer's device."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, torch.Tensor] = {}

    def store(self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if layer not in self._layers:
            self._layers[layer] = value.new_empty(2, self._slots, len(key), key.shape[2])
        self._layers[layer][:, slots.to(key.device)] = torch.stack([key.to(value), value]).transpose(1, 2)
        return self._layers[layer]

    def keys(self, layer: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        keys = self._layers[layer][0]
        slots = slots_of(pages, torch.arange(length, device=pages.device))
        return keys[slots.to(keys.device)].permute(1, 2, 0).to(pages.device)

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        for stored in self._layers.values():
            pages = stored.unflatten(1, (-1, PAGE_TOKENS))
            pages[:, targets.to(pages.device)] = pages[:, sources.to(pages.device)]


class TransformersDecoder:
    def __init__(self, family: Family, model: Any, kernels: Kernels) -> None:
        """Takes the language model out of `model`. With several GPUs, its layers are spread over them."""
        self._family, self._decoder = family, model.get_decoder()
        embeddings = self._decoder.get_input_embeddings()
        if model.lm_head.weight is embeddings.weight:  # tied: a device may take the head's weight over
            embeddings.weight = torch.nn.Parameter(embeddings.weight.clone(), requires_grad=False)
        self._head = torch.nn.Sequential(model.lm_head)
        open_to_mixers(self._decoder)
        kernels.adopt(self._head)
        if kernels.gpus > 1:
            _spread(self._decoder, kernels.gpus)
        else:
            kernels.adopt(self._decoder)
        self._cache_layers = {index: place for place, index in enumerate(attending_layers(family.text_config))}

    def paged_cache(self, shape: AttentionShape, pages: int) -> TransformersCache:
        return TransformersCache(pages * PAGE_TOKENS)

    def forward(self, batch: Batch, cache: Any, watch: Watch | None = None) -> torch.Tensor:
        mixer = _Pass(batch, cache, self._cache_layers, self._family.text_config, watch)
        features = [cells for _, cells in batch.image_cells]
        states = run_packed(self._family, self._decoder, batch.token_ids, batch.positions, features, mixer)
        return states if batch.output_rows is None else states[batch.output_rows]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return soft_capped(self._head(states), self._family.logit_cap)


def _spread(decoder: Any, gpus: int) -> None:
    """The first GPU also holds the embeddings, the head and the vision tower, so it gets any smaller share."""
    from accelerate import dispatch_model

    count = len(decoder.layers)
    places = {name: 0 for name, _ in decoder.named_children() if name != "layers"}
    dispatch_model(
        decoder, places | {f"layers.{at}": gpus - 1 - (count - 1 - at) * gpus // count for at in range(count)}
    )


class _Pass:
    """The `Mixer` of one forward pass."""

    def __init__(
        self, batch: Batch, cache: TransformersCache, layers: dict[int, int], config: Any, watch: Watch | None
    ) -> None:
        self._batch, self._cache, self._layers, self._config, self._watch = batch, cache, layers, config, watch
        self._sizes = [stop - start for start, stop in batch.spans]
        self._singles = self._sizes.count(1)

    def attend(
        self, layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        batch, singles, device = self._batch, self._singles, query.device
        place, scale, window = self._layers[layer.number], layer.scale, layer.window
        stored = self._cache.store(place, batch.slots, key, value)
        if self._watch:  # a watcher scales by the head's size, as most models do
            queries = query.transpose(0, 1).flatten(1) * (scale * query.shape[2] ** 0.5)
            self._watch(place, queries.to(batch.slots.device), window)
        outs = [self._decode(query[:, rows], stored, rows, scale, window) for rows in self._decoding_groups]
        for index, own in enumerate(query.split([singles, *self._sizes[singles:]], 1)[1:], singles):
            start, stop = batch.spans[index]
            slots = slots_of(batch.page_table[index], torch.arange(stop, device=batch.slots.device))
            keys, values = stored[:, slots.to(device)].transpose(1, 2)
            blocks = [block for block in batch.sequences[index].bidirectional if start < block.stop <= stop]
            outs.append(attend_one(layer, own, keys, values, blocks))
        return torch.cat(outs)

    def recur(self, layer: Callable[[torch.Tensor, Any], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        each = zip(hidden.split(self._sizes, 1), self._states, strict=True)
        return torch.cat([layer(own, state) for own, state in each], 1)

    @cached_property
    def _states(self) -> list[Any]:
        """A recurrent state cannot be cropped, so it goes on from its last token or starts again."""
        for sequence, (start, _) in zip(self._batch.sequences, self._batch.spans, strict=True):
            if start == 0:
                sequence.recurrent_state = DynamicCache(config=self._config)
        return [sequence.recurrent_state for sequence in self._batch.sequences]

    @cached_property
    def _decoding_groups(self) -> list[slice]:
        longest = max((stop for _, stop in self._batch.spans[: self._singles]), default=1)
        size = max(1, _KEYS_AT_ONCE // longest)
        return [slice(first, min(first + size, self._singles)) for first in range(0, self._singles, size)]

    def _decode(
        self, query: torch.Tensor, stored: torch.Tensor, rows: slice, scale: float, window: int | None
    ) -> torch.Tensor:
        """[H, S, d] -> [S, H, d]. Keys are gathered newest first, and a short sequence's oldest is repeated, masked."""
        longest = max(stop for _, stop in self._batch.spans[rows])
        lengths = self._batch.lengths[rows, None].long()
        indices = lengths - 1 - torch.arange(min(longest, window or longest), device=lengths.device)
        slots = slots_of(self._batch.page_table[rows], indices.clamp(min=0))
        keys, values = stored[:, slots.to(query.device)].transpose(2, 3)
        grouped = query.transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        mask = (indices >= 0)[:, None, None].to(query.device)
        with sdpa_kernel(ATTENTION_BACKENDS):
            return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2)

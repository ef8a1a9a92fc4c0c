"""`transformers`' own language model, run on several sequences laid end to end, without padding.

Only the layers that mix tokens need to know where a sequence ends. They are handed to a `Mixer`.
T tokens, H heads, G key-value heads, d the size of a head.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from transformers import AttentionInterface

from tvc.models.family import ATTENTION_BACKENDS, Family, PackedTokens
from tvc.models.language import sees_ahead


class AttentionLayer(NamedTuple):
    number: int
    scale: float
    window: int | None  # a token sees only so many before it
    sees_ahead: bool  # within an image, in a family whose cells do

    def is_causal(self, tokens: int, blocks: Sequence[range]) -> bool:
        """Whether each token of a sequence sees all before it, and none after."""
        return not (blocks and self.sees_ahead) and tokens <= (self.window or tokens)


class Mixer(Protocol):
    def attend(
        self, layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """[H, T, d], [G, T, d], [G, T, d] -> [T, H, d]."""

    def recur(self, layer: Callable[[torch.Tensor, Any], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        """Run a recurrent layer, which takes one sequence's [1, tokens, D] and its cache, on [1, T, D]."""


def _attend(module: Any, query: Any, key: Any, value: Any, _mask: None, *, mixer: Mixer, **settings: Any) -> Any:
    window = settings.get("sliding_window")
    layer = AttentionLayer(module.layer_idx, settings["scaling"], window, sees_ahead(module.config, window))
    return mixer.attend(layer, query[0], key[0], value[0])[None], None


def _recur(layer: Any, hidden_states: torch.Tensor, *, mixer: Mixer, **_: Any) -> torch.Tensor:
    return mixer.recur(layer, hidden_states)


AttentionInterface.register("tvc", _attend)


def open_to_mixers(decoder: Any) -> None:
    """From now on, this stock language model runs only through `run_packed`."""
    decoder.config._attn_implementation = "tvc"
    for layer in decoder.layers:
        if recurrent := getattr(layer, "linear_attn", None):
            recurrent.forward = partial(_recur, recurrent.forward)


def run_packed(
    family: Family,
    decoder: Any,
    ids: torch.Tensor,
    positions: torch.Tensor,
    features: Sequence[torch.Tensor],
    mixer: Mixer,
) -> torch.Tensor:
    """[T, D] final states. `features` are those of the image cells among `ids`, in order."""
    is_cell = ids == family.image_token_id
    ids = ids.masked_fill(is_cell, 0)
    embedded, added = decoder.get_input_embeddings()(ids), list[torch.Tensor]()
    if features:
        cells, *added = torch.cat(list(features)).to(embedded).split(embedded.shape[1], 1)
        embedded = embedded.index_put((is_cell.to(embedded.device),), cells)
    inputs = family.decoder_inputs(decoder, PackedTokens(ids, positions, is_cell, added))
    if torch.is_grad_enabled():  # shards exchange gradients in one order only if every pass reaches the first layer
        embedded.requires_grad_()
    return decoder(inputs_embeds=embedded[None], use_cache=False, mixer=mixer, **inputs).last_hidden_state[0]


def attend_one(
    layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Sequence[range]
) -> torch.Tensor:
    """One sequence's attention, for its last tokens. The tokens within each of `blocks` all see one another."""
    queries, length, mask = query.shape[1], key.shape[1], None
    window, blocks = layer.window, blocks if layer.sees_ahead else ()
    if queries < length or not layer.is_causal(length, blocks):
        indices = torch.arange(length, device=query.device)
        horizons = indices.clone()
        for block in blocks:
            horizons[block.start : block.stop] = block.stop - 1
        mask = (indices <= horizons[-queries:, None]) & (indices > indices[-queries:, None] - (window or length))
    # Repeated here: torch's own grouping is slower on a CPU, and on a GPU can need quadratic memory.
    key, value = (tensor.repeat_interleave(len(query) // len(tensor), 0)[None] for tensor in (key, value))
    with sdpa_kernel(ATTENTION_BACKENDS):  # here, so that a recomputation takes the same one
        out = F.scaled_dot_product_attention(query[None], key, value, mask, is_causal=mask is None, scale=layer.scale)
    return out[0].transpose(0, 1)

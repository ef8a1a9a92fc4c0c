"""What adaptive triggers watch, measured while decoding and at next to no cost."""

from typing import Any

import torch

from tvc.core.context import SHARE_TOKENS
from tvc.engine.batch import Batch, take_rows
from tvc.engine.generation import Generation
from tvc.engine.kernels import AttentionShape, KeyCache
from tvc.engine.observer import attention_on_cells
from tvc.engine.pages import pages_for
from tvc.engine.sampler import likeliest
from tvc.engine.scheduler import Chunk
from tvc.models.language import attending_layers

_LAYERS_SAMPLED = 4
_TOKEN_STRIDE = 4


def record_margins(logits: torch.Tensor, generations: list[Generation]) -> None:
    """The likeliest token's probability minus the next one's, before any penalty or temperature."""
    if rows := [row for row, generation in enumerate(generations) if "margin" in generation.signals]:
        chances = take_rows(logits, rows).softmax(-1, dtype=torch.float32)
        best = likeliest(chances)[:, None]
        margins = chances.gather(1, best)[:, 0] - chances.scatter_(1, best, 0).amax(-1)
        for row, margin in zip(rows, margins.tolist(), strict=True):
            continuation = generations[row].continuation
            continuation.margins[len(continuation.ids) :] = [margin]  # a step that was interrupted is taken again


def record_logprobs(chances: torch.Tensor, generation: Generation, token: int) -> None:
    """`chances` are the log-probabilities from which `token` was drawn."""
    values, ids = chances.topk(min(generation.request.sampling.logprobs or 0, len(chances)))
    top = tuple(zip(ids.tolist(), values.clamp(min=-9999).tolist(), strict=True))
    generation.continuation.logprobs[len(generation.continuation.ids) :] = [(max(float(chances[token]), -9999.0), top)]


class ShareMeter:
    """The share of attention on the image, sampled at every fourth token on a few layers that see the whole context.

    The fast kernels never form attention weights. So queries are put by, and meet the keys once a block of tokens.
    """

    def __init__(self, config: Any, shape: AttentionShape, cache: KeyCache) -> None:
        kinds = attending_layers(config).values()
        whole = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"] or list(range(len(kinds)))
        self.layers = sorted(
            {whole[(2 * at + 1) * len(whole) // (2 * _LAYERS_SAMPLED)] for at in range(_LAYERS_SAMPLED)}
        )
        self._shape, self._cache = shape, cache

    def record(self, chunks: list[Chunk[Generation]], batch: Batch, queries: list[Any]) -> None:
        """`queries` are the pass's on each of `layers`. Call this before the new tokens are appended."""
        end_row, width = 0, self._shape.heads * self._shape.head_dim
        for index, (generation, start, stop) in enumerate(chunks):
            end_row += stop - start
            written = len(generation.continuation.ids) + 1
            if "attention" in generation.signals and stop == len(generation.ids) and not written % _TOKEN_STRIDE:
                own = torch.stack([torch.as_tensor(each[end_row - 1, :width]) for each in queries])
                generation.queries[(written - 1) % SHARE_TOKENS // _TOKEN_STRIDE :] = [own]
                if not written % SHARE_TOKENS:
                    pages = batch.page_table[index, : pages_for(stop)]
                    generation.continuation.image_shares[written // SHARE_TOKENS - 1 :] = [
                        self._share(generation, pages)
                    ]

    def _share(self, generation: Generation, pages: torch.Tensor) -> float:
        queries, length = torch.stack(generation.queries, 1).float(), len(generation.ids)
        at, pages = range(length - 1 - SHARE_TOKENS + _TOKEN_STRIDE, length, _TOKEN_STRIDE), pages.to(queries.device)
        cells, total = torch.from_numpy(generation.cells).to(queries.device), 0.0
        for layer, own in zip(self.layers, queries, strict=True):
            keys = self._cache.keys(layer, pages, length).float()
            total += attention_on_cells(own, keys, at, cells, self._shape).mean(0).sum()  # type: ignore[assignment]
        return float(total) / (len(self.layers) * len(at))

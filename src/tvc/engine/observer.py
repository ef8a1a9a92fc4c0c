"""Answering probes. Attention is recomputed from queries and cached keys, a few rows at a time.

The fast kernels never form attention weights, and a whole matrix of them would grow with the square of the length.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from tvc.engine.batch import Batch, count_outputs
from tvc.engine.generation import Generation
from tvc.engine.kernels import Activations, AttentionShape, KeyCache
from tvc.engine.pages import pages_for
from tvc.engine.protocol import Observation
from tvc.engine.scheduler import Chunk

_WEIGHTS_AT_ONCE = 2**21


def attention_on_cells(
    queries: torch.Tensor,
    keys: torch.Tensor,
    at: range,
    cells: torch.Tensor,
    shape: AttentionShape,
    window: int | None = None,
    buffer: torch.Tensor | None = None,
) -> torch.Tensor:
    """[heads, rows, cells], for the queries of the tokens `at`."""
    rows, length = len(queries), at[-1] + 1
    shape = replace(shape, kv_heads=len(keys), head_dim=keys.shape[1])  # this layer's own
    grouped = queries.view(rows, shape.heads, -1).transpose(0, 1).reshape(shape.kv_heads, -1, shape.head_dim)
    # In one buffer and in place: blocks of ever-growing sizes would fragment the heap by a gigabyte.
    out = None if buffer is None else buffer[: shape.heads * rows * length].view(shape.kv_heads, -1, length)
    scores = torch.bmm(grouped * shape.head_dim**-0.5, keys[..., :length], out=out).view(shape.heads, rows, -1)
    first = 0 if window else at.start
    own = torch.arange(at.start, at.stop, at.step, device=keys.device)[:, None]
    ahead = torch.arange(first, length, device=keys.device) - own
    scores[..., first:].masked_fill_((ahead > 0) | (ahead <= -(window or length)), -torch.inf)
    weights = scores.sub_(scores.amax(-1, keepdim=True)).clamp_(min=-80).exp_()  # lower is slow, and nothing
    return weights[..., cells] / weights.sum(-1, keepdim=True)


class _Probed(NamedTuple):
    """The observed tokens of one chunk."""

    generation: Generation
    rows: range  # in the batch
    first_index: int  # in the sequence
    first_observed: int  # among the probe's tokens
    pages: torch.Tensor
    cells: torch.Tensor  # indices in the sequence
    shares: torch.Tensor  # [rows, layers]
    cell_attention: torch.Tensor  # [windows, cells]
    by_head: torch.Tensor  # [windows, layers, heads, cells]


class Observer:
    """Follows one forward pass."""

    def __init__(self, chunks: list[Chunk[Generation]], batch: Batch, cache: KeyCache, shape: AttentionShape) -> None:
        self._chunks, self._cache, self._shape = chunks, cache, shape
        self._probed: dict[Generation, _Probed] = {}
        device, end_row = batch.page_table.device, 0
        self._scores = torch.empty(
            max(_WEIGHTS_AT_ONCE, shape.heads * max(chunk.stop for chunk in chunks)), device=device
        )
        for pages, chunk in zip(batch.page_table, chunks, strict=True):
            generation, start, stop = chunk
            end_row += stop - start
            if (probe := generation.request.probe) and (count := count_outputs(chunk)):
                self._probed[generation] = _Probed(
                    generation,
                    rows=range(end_row - count, end_row),
                    first_index=stop - count,
                    first_observed=stop - count - (len(generation.ids) - probe.tokens),
                    pages=pages[: pages_for(stop)],
                    cells=torch.from_numpy(generation.cells).to(device),
                    shares=torch.zeros(count, shape.layers, device=device),
                    cell_attention=torch.zeros(len(probe.windows), len(generation.cells), device=device),
                    by_head=torch.zeros(
                        len(probe.windows),
                        shape.layers,
                        shape.heads,
                        len(generation.cells) * probe.by_head,
                        device=device,
                    ),
                )

    def watch(self, layer: int, fused: Activations, window: int | None) -> None:
        shape, qkv = self._shape, torch.as_tensor(fused)
        for probed in self._probed.values():
            if not len(probed.cells):
                continue
            length = probed.first_index + len(probed.rows)
            keys = self._cache.keys(layer, probed.pages, length).float()
            queries = qkv[probed.rows.start : probed.rows.stop, : shape.heads * keys.shape[1]].float()
            step = max(1, _WEIGHTS_AT_ONCE // (shape.heads * length))
            for start in range(0, len(queries), step):
                at = range(probed.first_index + start, min(probed.first_index + start + step, length))
                some = queries[start : start + step]
                by_head = attention_on_cells(some, keys, at, probed.cells, shape, window, self._scores)
                probed.shares[start : start + step, layer] = by_head.mean(0).sum(1)
                self._add_to_windows(probed, layer, by_head, probed.first_observed + start)

    def _add_to_windows(self, probed: _Probed, layer: int, by_head: torch.Tensor, first_observed: int) -> None:
        probe = probed.generation.request.probe
        assert probe
        for index, window in enumerate(probe.windows):
            start, stop = (max(0, edge - first_observed) for edge in (window.start, window.stop))
            if start < min(stop, by_head.shape[1]):
                summed = by_head[:, start:stop].sum(1)
                probed.cell_attention[index] += summed.mean(0) / self._shape.layers
                if probe.by_head:
                    probed.by_head[index, layer] += summed

    def keep_states(self, states: torch.Tensor) -> torch.Tensor:
        """Add the pass to each probe's observation. Returns the states that belong to no probe."""
        others = [states[:0]]
        for chunk, own in zip(self._chunks, states.split(list(map(count_outputs, self._chunks))), strict=True):
            if probed := self._probed.get(chunk.sequence):
                self._store(probed, own)
            else:
                others.append(own)
        return torch.cat(others)

    def _store(self, probed: _Probed, states: torch.Tensor) -> None:
        continuation, tokens = probed.generation.continuation, probed.generation.outputs
        if probed.first_observed == 0:  # also after a preemption, when the probe starts again
            continuation.observation = Observation(
                states.new_empty(tokens, states.shape[1]),
                probed.shares.new_empty(tokens, self._shape.layers),
                torch.zeros_like(probed.cell_attention),
                torch.zeros_like(probed.by_head.flatten(1, 2)),
            )
        observation = continuation.observation
        assert observation
        rows = slice(probed.first_observed, probed.first_observed + len(states))
        observation.states[rows], observation.image_shares[rows] = states, probed.shares
        observation.cell_attention += probed.cell_attention
        observation.by_head += probed.by_head.flatten(1, 2)

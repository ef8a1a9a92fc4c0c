"""Overlapping host and device: the next decoding pass starts before the host has seen the tokens that it continues.

Meanwhile the host records those tokens, and jobs read them. A sequence that they end only wastes its row.
"""

import torch

from tvc.engine.batch import build_batch, take_rows
from tvc.engine.cuda.graphs import GraphedDecode
from tvc.engine.features import FeatureCache
from tvc.engine.generation import Generation
from tvc.engine.scheduler import Chunk, Scheduler


class PassAhead:
    def __init__(self, scheduler: Scheduler[Generation], graphs: GraphedDecode, features: FeatureCache) -> None:
        self._scheduler, self._graphs, self._features = scheduler, graphs, features
        self._started: list[Generation] = []
        self._logits = torch.empty(0)

    def start(self, generations: list[Generation], tokens: torch.Tensor) -> list[int]:
        """The `tokens` just sampled for `generations`, fetched from the device after it has been given more work."""
        measured = any("attention" in generation.signals for generation in generations)  # from a scheduled pass
        if measured or not self._scheduler.reserve_next(generations):
            return tokens.tolist()
        fetched, arrival = tokens.to("cpu", non_blocking=True), torch.get_device_module(tokens.device).Event()
        arrival.record()
        for generation in generations:
            generation.proposal = [0]  # holds the unknown token's place
        batch = build_batch([Chunk(each, len(each.ids), len(each.ids) + 1) for each in generations], self._features)
        for generation in generations:
            generation.proposal = []
        self._started, (self._logits, _) = generations, self._graphs.run(batch, tokens)
        arrival.synchronize()
        return fetched.tolist()

    def finish(self) -> tuple[torch.Tensor, list[Generation]] | None:
        """The started pass's logits, for those of its sequences that still run."""
        started, self._started = self._started, []
        rows = [row for row, generation in enumerate(started) if generation.pages]
        for row in rows:
            self._scheduler.confirm(started[row])
        return (take_rows(self._logits, rows), [started[row] for row in rows]) if rows else None

"""Decoding as a function of fixed-shape buffers, recorded once a batch size as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tvc.engine.batch import Batch, upload
from tvc.engine.pages import PAGE_TOKENS, pages_for

Output = tuple[torch.Tensor, list[torch.Tensor]]  # logits, and some layers' queries


class GraphedDecode:
    """Off a GPU the same padded step runs eagerly, which is how it is tested."""

    def __init__(
        self,
        forward: Callable[[Batch], Output],
        device: torch.device,
        max_batch: int,
        context_length: int,
        spare_page: int,
    ) -> None:
        self._forward = forward
        self._device = device
        self._sizes = sorted(
            {size for size in (1, 2, 4, 8, *range(16, max_batch, 16)) if size < max_batch} | {max_batch}
        )
        # A row is one sequence's token id, three positions, cache slot and length, so one copy fills them all.
        self._padding = torch.tensor([0, 0, 0, 0, spare_page * PAGE_TOKENS, 0])
        self._inputs = self._padding.repeat(max_batch, 1).to(device)
        self._page_table = torch.zeros(max_batch, pages_for(context_length), dtype=torch.int32, device=device)
        self._replays: dict[int, Callable[[], Output]] = {}
        self._logits: torch.Tensor | None = None
        if device.type == "cuda":  # graphs share their memory only if they are captured on one stream
            self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def takes(self, batch: Batch) -> bool:
        return len(batch.token_ids) <= self._sizes[-1] and batch.output_rows is None and not batch.image_cells

    def run(self, batch: Batch, token_ids: torch.Tensor | None = None) -> Output:
        """Valid until the next run. Each token of a proposal is a row of its own, which sees the cache up to itself.

        `token_ids`, on the device, replace the batch's.
        """
        count, pages = len(batch.token_ids), batch.page_table.shape[1]
        size = next(size for size in self._sizes if size >= count)
        owners, lengths = torch.tensor(
            [(index, at + 1) for index, span in enumerate(batch.spans) for at in range(*span)]
        ).T
        rows = torch.column_stack([batch.token_ids, batch.positions, batch.slots, lengths])
        self._inputs[:size].copy_(upload(torch.cat([rows, self._padding.expand(size - count, -1)]), self._device))
        self._page_table[:count, :pages].copy_(upload(batch.page_table[owners], self._device))
        if token_ids is not None:
            self._inputs[:count, 0] = token_ids
        if size not in self._replays:
            self._replays[size] = self._record(size)
        logits, queries = self._replays[size]()
        return logits[:count], queries

    def _step(self, size: int) -> Output:
        ids, positions, slots, lengths = self._inputs[:size].split([1, 3, 1, 1], dim=1)
        batch = Batch(
            token_ids=ids[:, 0],
            positions=positions,
            slots=slots[:, 0].contiguous(),
            page_table=self._page_table[:size],
            lengths=lengths[:, 0].int(),
            spans=[(0, 1)] * size,
        )
        return self._forward(batch)

    def _record(self, size: int) -> Callable[[], Output]:
        if self._device.type != "cuda":
            return lambda: self._step(size)
        # Kernels compile on first use, which a capture cannot hold. Running a step twice writes the same cache.
        logits, _ = self._step(size)
        if self._logits is None:  # one buffer for all sizes
            self._logits = logits.new_empty(self._sizes[-1], logits.shape[1])
        graph = torch.cuda.CUDAGraph()
        with self._capture(graph), torch.inference_mode():
            logits, queries = self._step(size)
            output = self._logits[:size].copy_(logits), queries

        def replay() -> Output:
            graph.replay()
            return output

        return replay

    @contextmanager
    def _capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Collecting a dead engine's graphs would spoil the capture, and inference mode would spoil a user's own."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.inference_mode(False), torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                yield
        finally:
            if collecting:
                gc.enable()

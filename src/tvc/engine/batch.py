"""One forward pass's input: the chunks of several sequences, end to end, without padding.

T tokens, S sequences.
"""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tvc.engine.features import FeatureCache
from tvc.engine.generation import Generation
from tvc.engine.pages import PAGE_TOKENS
from tvc.engine.scheduler import Chunk


@dataclass
class Batch:
    token_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T, 3] rotary positions
    slots: torch.Tensor  # [T] where in the cache each token's key and value go
    page_table: torch.Tensor  # [S, pages]
    lengths: torch.Tensor  # [S] tokens in the cache once this pass has run
    spans: list[tuple[int, int]]  # each sequence's (start, stop), known to the host; single tokens come first
    output_rows: torch.Tensor | None = None  # the tokens whose output is wanted; None is all
    image_cells: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # (rows, features)
    sequences: list[Generation] = field(default_factory=list)

    def to(self, device: torch.device) -> "Batch":
        moved: dict[str, Any] = {
            name: upload(value, device) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        cells = [(upload(rows, device), upload(features, device)) for rows, features in self.image_cells]
        return replace(self, **moved, image_cells=cells)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain `to` would make the host wait until the GPU has done all its work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and tensor.is_cpu else tensor


def take_rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """`rows` ascend. All of them are the tensor itself."""
    return tensor if len(rows) == len(tensor) else tensor[upload(torch.tensor(rows), tensor.device)]


def slots_of(page_table: torch.Tensor, token_indices: torch.Tensor) -> torch.Tensor:
    return page_table.gather(-1, token_indices // PAGE_TOKENS).long() * PAGE_TOKENS + token_indices % PAGE_TOKENS


def count_outputs(chunk: Chunk[Generation]) -> int:
    """How many of the chunk's last tokens have an output that is wanted."""
    sequence, start, stop = chunk
    return max(0, stop - max(start, len(sequence.ids) - sequence.outputs))


def build_batch(chunks: list[Chunk[Generation]], features: FeatureCache) -> Batch:
    ids, positions, slots = array("q"), array("q"), array("q")
    page_table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), np.int32)
    output_rows: list[int] = []
    image_cells = []
    for index, (sequence, start, stop) in enumerate(chunks):
        for view, token_indices in sequence.views_within(start, stop):
            first, last = token_indices.searchsorted((start, stop))
            rows = torch.from_numpy(token_indices[first:last] - start + len(ids))
            image_cells.append((rows, features.cells(view)[first:last]))
        pages, (own_ids, own_positions) = sequence.pages, sequence.inputs(start, stop)
        ids += own_ids
        positions += own_positions
        slots.extend(pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, stop))
        page_table[index, : len(pages)] = pages
        output_rows += range(len(ids) - count_outputs(chunks[index]), len(ids))
    return Batch(
        token_ids=torch.frombuffer(ids, dtype=torch.int64),
        positions=torch.frombuffer(positions, dtype=torch.int64).view(-1, 3),
        slots=torch.frombuffer(slots, dtype=torch.int64),
        page_table=torch.from_numpy(page_table),
        lengths=torch.tensor([chunk.stop for chunk in chunks], dtype=torch.int32),
        spans=[(chunk.start, chunk.stop) for chunk in chunks],
        output_rows=None if len(output_rows) == len(ids) else torch.tensor(output_rows, dtype=torch.int64),
        image_cells=image_cells,
        sequences=[chunk.sequence for chunk in chunks],
    )

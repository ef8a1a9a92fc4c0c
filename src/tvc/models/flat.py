"""A context token by token. The engine and the trainer both read this, so they cannot disagree."""

import hashlib
from typing import NamedTuple

import numpy as np

from tvc.core.context import Context, View
from tvc.models.family import Family


class PlacedView(NamedTuple):
    view: View
    token_indices: np.ndarray  # where each cell stands in the sequence, ascending


class FlatContext(NamedTuple):
    ids: np.ndarray  # [T]
    content_ids: np.ndarray  # [T] the ids, but with a hash of what it shows for each image cell
    positions: np.ndarray  # [T, 3] rotary positions; text has the same on each axis
    views: list[PlacedView]
    bidirectional: list[range]  # spans of tokens that all see one another


def flatten(context: Context, family: Family) -> FlatContext:
    ids: list[int] = []
    positions, views, next_position = [], [], 0
    for segment in filter(None, context):
        if isinstance(segment, View):
            own = family.image_ids(segment)
            offsets = family.positions(own, family.grid(segment))
            views.append(PlacedView(segment, len(ids) + np.flatnonzero(np.array(own) == family.image_token_id)))
        else:
            own, offsets = segment, np.arange(len(segment))[:, None]
        ids += own
        positions.append(np.broadcast_to(offsets + next_position, (len(own), 3)))
        next_position += int(offsets.max()) + 1
    keys = np.array(ids, np.int64)
    for view, token_indices in views:
        keys[token_indices] = _cell_keys(f"{view.picture.digest} {family.plan(view)} {view.cells}", len(token_indices))
    blocks = [range(cells[0], cells[-1] + 1) for _, cells in views if family.cells_see_ahead]
    return FlatContext(np.array(ids, np.int64), keys, np.concatenate(positions, dtype=np.int64), views, blocks)


def _cell_keys(identity: str, cells: int) -> np.ndarray:
    """Placeholder ids are alike for all images, so cells are told apart by these. None equals a token id."""
    return np.frombuffer(hashlib.shake_128(identity.encode()).digest(8 * cells), np.int64) | np.int64(-(2**63))

"""A request as the local engine holds it: tokens, rotary positions and the places of image features."""

import hashlib
from array import array
from typing import NamedTuple

import numpy as np

from tvc.context import View
from tvc.engine.protocol import Continuation, Request
from tvc.engine.scheduler import Sequence
from tvc.models.family import Family


class PlacedView(NamedTuple):
    view: View
    token_indices: np.ndarray  # where each cell stands in the sequence, ascending


class Generation(Sequence):
    def __init__(self, request: Request, family: Family) -> None:
        self.request = request
        self.continuation = Continuation()
        self.readers = 0
        self.ids = array("q")
        self.positions = array("q")  # three rotary axes a token; text has the same position on each
        self.views: list[PlacedView] = []
        self._next_position = 0
        for segment in request.context:
            if isinstance(segment, View):
                ids = family.image_ids(segment)
                cells = np.flatnonzero(np.array(ids) == family.image_token_id)
                self.views.append(PlacedView(segment, len(self.ids) + cells))
                self._extend(ids, family.positions(ids, family.grid(segment)))
            elif segment:
                self._extend(segment, np.arange(len(segment))[:, None])
        keys = np.array(self.ids)
        for view, token_indices in self.views:
            keys[token_indices] = _cell_keys(f"{view.picture.digest} {family.plan(view)}", len(token_indices))
        super().__init__(keys.tolist())
        if request.probe:
            self.outputs = request.probe.tokens

    def append(self, token: int) -> None:
        self.continuation.ids.append(token)
        self.ids.append(token)
        self.keys.append(token)
        self.positions.extend([self._next_position] * 3)
        self._next_position += 1

    def _extend(self, ids: tuple[int, ...], offsets: np.ndarray) -> None:
        positions = np.broadcast_to(offsets + self._next_position, (len(ids), 3))
        self.ids.extend(ids)
        self.positions.frombytes(positions.astype(np.int64).tobytes())
        self._next_position = int(positions.max()) + 1


def _cell_keys(identity: str, cells: int) -> np.ndarray:
    """Placeholder ids are alike for all images, so the cache knows cells by these. None equals a token id."""
    return np.frombuffer(hashlib.shake_128(identity.encode()).digest(8 * cells), np.int64) | np.int64(-(2**63))

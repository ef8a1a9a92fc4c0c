"""A request as the local engine holds it: a flat context that grows."""

from array import array
from typing import Any

import numpy as np
import torch

from tvc.core.context import Signal, View
from tvc.engine.constraint import Constraint
from tvc.engine.protocol import Continuation, Request
from tvc.engine.scheduler import Sequence
from tvc.models.family import Family
from tvc.models.flat import flatten
from tvc.models.language import is_recurrent


class Generation(Sequence):
    def __init__(self, request: Request, family: Family, owner: int = 0) -> None:
        flat = flatten(request.context, family)
        super().__init__(flat.content_ids.tolist())
        self.request = request
        self.owner = owner  # of the text from which its tokens may be guessed
        self.continuation = Continuation()
        self.readers = 0
        self.ids = array("q", flat.ids.tobytes())
        self.positions = array("q", flat.positions.tobytes())  # three rotary axes a token
        self.views = flat.views
        self.cells = np.flatnonzero(flat.content_ids < 0)  # the indices of all image cells
        self.bidirectional = flat.bidirectional
        self.shares_pages = not is_recurrent(family.text_config)  # pages hold no recurrent state
        self.recurrent_state: Any = None
        self.signals: frozenset[Signal] = frozenset()
        self.queries: list[torch.Tensor] = []  # put by for the signal `attention`
        self.proposal: list[int] = []  # guessed tokens after `ids`, for one pass
        self._next_position = int(flat.positions.max()) + 1
        self.constraint = Constraint(schema, family) if (schema := request.sampling.json_schema) else None
        self.twin: Generation | None = None  # the other half of a contrast
        self.waiting_logits: torch.Tensor | None = None  # until the twin has its own
        if request.contrast:
            self.twin = Generation(Request(request.contrast.context, request.max_tokens), family)
            self.twin.twin = self
        if request.probe:
            self.outputs = request.probe.tokens

    @property
    def with_twin(self) -> list["Generation"]:
        return [self, self.twin] if self.twin else [self]

    def views_within(self, start: int, stop: int) -> list[tuple[View, np.ndarray]]:
        """The images that have a cell in a chunk, each with the indices of all its cells."""
        return [(view, indices) for view, indices in self.views if start <= indices[-1] and indices[0] < stop]

    def inputs(self, start: int, stop: int) -> tuple["array[int]", "array[int]"]:
        """(ids, positions) of a chunk. Only a chunk that runs to the end can have a proposal."""
        ids, positions = self.ids[start:stop], self.positions[3 * start : 3 * stop]
        for ahead, token in enumerate(self.proposal):
            ids.append(token)
            positions.extend([self._next_position + ahead] * 3)
        return ids, positions

    def append(self, token: int) -> None:
        self.continuation.ids.append(token)
        self.ids.append(token)
        if self.constraint:
            self.constraint.accept(token)
        self.content_ids.append(token)
        self.positions.extend([self._next_position] * 3)
        self._next_position += 1
        if self.twin and self.request.contrast:
            self.twin.append(token)

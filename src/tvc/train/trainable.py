"""The part of a model that learns, and its forward pass over packed sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from tvc.core.context import Context
from tvc.core.images import Picture
from tvc.models.family import Family, Grid
from tvc.models.flat import flatten
from tvc.models.packed import AttentionLayer, attend_one, open_to_mixers, run_packed
from tvc.train.loss import token_losses


class TrainingSequence(NamedTuple):
    context: Context
    tokens: int
    targets: tuple[range, ...]  # the tokens that the assistant wrote; one that is listed again weighs more

    @property
    def supervised(self) -> int:
        return sum(map(len, self.targets))


class Pack:
    """The input of one forward pass: sequences end to end, kept from seeing one another."""

    def __init__(
        self, family: Family, sequences: Sequence[TrainingSequence], encode: Callable[[Picture, Grid], torch.Tensor]
    ) -> None:
        # A process with nothing to do still takes part in the exchange of gradients.
        sequences = sequences or [TrainingSequence(((0,),), 1, ())]
        flats = [flatten(sequence.context, family) for sequence in sequences]
        self.ids = torch.from_numpy(np.concatenate([flat.ids for flat in flats]))
        self.positions = torch.from_numpy(np.concatenate([flat.positions for flat in flats]))
        self.views = [placed.view for flat in flats for placed in flat.views]
        pictures = dict.fromkeys((view.picture, family.plan(view)[0]) for view in self.views)
        self.encoded = {key: encode(*key) for key in pictures}
        self._lengths = [sequence.tokens for sequence in sequences]
        self._blocks = [flat.bidirectional for flat in flats]
        starts = zip(accumulate(self._lengths, initial=0), sequences, strict=False)
        rows = [start + index for start, sequence in starts for target in sequence.targets for index in target]
        self.targets = torch.tensor(rows, dtype=torch.int64)

    def attend(
        self, layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        each = zip(*(tensor.split(self._lengths, 1) for tensor in (query, key, value)), self._blocks, strict=True)
        return torch.cat([_attend(layer, *own) for own in each])

    def recur(self, layer: Callable[[torch.Tensor, Any], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(own, None) for own in hidden.split(self._lengths, 1)], 1)


def _attend(
    layer: AttentionLayer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Sequence[range]
) -> torch.Tensor:
    if (
        value.is_cpu
        and value.dtype == torch.float32
        and not value.shape[2] % 16
        and layer.is_causal(key.shape[1], blocks)
    ):
        from tvc.engine.cpu.training_attention import attend_causally  # a GPU's job need not load Numba

        return attend_causally(query, key, value, layer.scale)
    return attend_one(layer, query, key, value, blocks)


class TrainableModel(torch.nn.Module):
    """The language model and the connector of a stock model, whose weights it shares. The encoder stays outside."""

    def __init__(self, family: Family, model: Any) -> None:
        super().__init__()
        self._family = family
        self.decoder, self.head, self.connector = model.get_decoder(), model.lm_head, family.vision(model).connector
        open_to_mixers(self.decoder)
        for layer in self.decoder.layers:  # the library's own switch for this has two names among its versions
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def forward(self, pack: Pack, recompute: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """(the summed loss, each supervised token's own). `recompute` is gradient checkpointing."""
        family = self._family
        ids, positions, targets = (
            each.to(self.head.weight.device) for each in (pack.ids, pack.positions, pack.targets)
        )
        connected = {key: family.connect(self.connector, encoded) for key, encoded in pack.encoded.items()}
        features = [family.compress(view, connected[view.picture, family.plan(view)[0]]) for view in pack.views]
        for layer in self.decoder.layers:
            layer.gradient_checkpointing = recompute
        states = run_packed(family, self.decoder, ids, positions, features, pack)
        total, each = token_losses(states[targets - 1], self.head.weight, ids[targets], family.logit_cap)
        if not features:  # every process must give every weight a gradient
            total = total + 0 * sum(weight.flatten()[0] for weight in self.connector.parameters())
        return total, each

"""The vision tower alone, on this machine's CPU, for a server that takes features."""

import base64
import io
import threading
from functools import cached_property
from typing import Any

import torch

from tvc.core.context import Context, View
from tvc.engine.features import FeatureCache
from tvc.engine.starting import cpu_kernels
from tvc.models.family import Family
from tvc.models.flat import flatten


def serialised(tensor: torch.Tensor) -> str:
    torch.save(tensor.clone(), buffer := io.BytesIO())  # a view would take all its storage along
    return base64.b64encode(buffer.getvalue()).decode()


class Tower:
    """Its weights load when a look first needs them. Threads may share it."""

    def __init__(self, family: Family) -> None:
        self._family, self._lock = family, threading.Lock()

    def cells(self, view: View) -> torch.Tensor:
        with self._lock, torch.inference_mode():
            kernels, features, _ = self._loaded
            with kernels.active():
                return features.cells(view)

    def embeddings(self, context: Context) -> torch.Tensor:
        """[tokens, D]: the whole context, as the first layer takes it in."""
        flat = flatten(context, self._family)
        cells = [self.cells(view) for view, _ in flat.views]
        embedded = self._loaded[2](torch.from_numpy(flat.ids)).float()
        return embedded.index_put((torch.from_numpy(flat.content_ids < 0),), torch.cat(cells))

    @cached_property
    def _loaded(self) -> tuple[Any, FeatureCache, Any]:
        model = self._family.load_without_layers()
        vision, (kernels, _) = self._family.vision(model), cpu_kernels(self._family, model, "float32", False)
        kernels.adopt(torch.nn.ModuleList(vision))
        return kernels, FeatureCache(self._family, vision, False, None), model.get_input_embeddings()

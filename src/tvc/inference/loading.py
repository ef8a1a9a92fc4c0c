"""Opening the model that options name, here or on a server."""

import os
import tempfile
import weakref
from typing import Any, Literal

import torch

from tvc.core.errors import InputError
from tvc.inference.model import Model
from tvc.models.checkpoint import Checkpoint
from tvc.options import Dtype, ModelOptions, Switch


def open_model(options: ModelOptions, checkpoint: Checkpoint | None = None) -> Model:
    """Without its weights, which load on first use."""
    if not options.base_url:
        return Model(options, checkpoint)
    from tvc.inference.remote import RemoteModel  # its client takes half a second to import

    return RemoteModel(options)


def load(
    model: "str | os.PathLike[str] | torch.nn.Module | None" = None,
    processor: Any = None,
    *,
    base_url: str | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    thinking: Switch = "auto",
    enlarge: Switch = "auto",
    min_image_tokens: int | None = None,
    max_batch: int | None = None,
    cache_tokens: int | None = None,
    speculate: Literal["on", "off"] = "on",
    decoder: Literal["auto", "transformers"] = "auto",
    feature_cache: Literal["on", "off"] = "on",
) -> Model:
    """Load a hub id or a folder, copy a `transformers` model and its processor, or name a model on a server.

    `tvc.options.ModelOptions` explains the settings.
    """
    if isinstance(model, torch.nn.Module) != (processor is not None):
        raise InputError("A model that is already loaded goes with its processor; give both, or a name alone.")
    copy = tempfile.TemporaryDirectory() if processor is not None else None
    for part in list[Any]([model, processor] if copy else []):  # the engine takes its weights apart, so it gets its own
        part.save_pretrained(copy and copy.name)
    name = copy.name if copy else None if model is None else str(model)
    precision: Any = str(dtype).removeprefix("torch.")
    options = ModelOptions(
        model=name,
        base_url=base_url,
        device=str(device),
        dtype=precision,
        thinking=thinking,
        enlarge=enlarge,
        min_image_tokens=min_image_tokens,
        max_batch=max_batch,
        cache_tokens=cache_tokens,
        speculate=speculate,
        decoder=decoder,
        feature_cache=feature_cache,
    )
    loaded = open_model(options)
    _ = loaded.engine
    if copy:
        weakref.finalize(loaded, copy.cleanup)
    return loaded

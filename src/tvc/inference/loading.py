"""Opening the model that options name, here or on a server."""

import os
from typing import Any, Literal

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
    model: str | os.PathLike[str] | None = None,
    *,
    base_url: str | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    thinking: Switch = "auto",
    enlarge: Switch = "auto",
    max_batch: int | None = None,
    cache_tokens: int | None = None,
    speculate: Literal["on", "off"] = "on",
    feature_cache: Literal["on", "off"] = "on",
) -> Model:
    """Load a hub id or a folder, or name a model on a server. `tvc.options.ModelOptions` explains the settings."""
    name = None if model is None else os.fspath(model)
    precision: Any = str(dtype).removeprefix("torch.")
    options = ModelOptions(
        model=name,
        base_url=base_url,
        device=str(device),
        dtype=precision,
        thinking=thinking,
        enlarge=enlarge,
        max_batch=max_batch,
        cache_tokens=cache_tokens,
        speculate=speculate,
        feature_cache=feature_cache,
    )
    loaded = open_model(options)
    _ = loaded.engine
    return loaded

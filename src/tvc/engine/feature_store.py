"""The vision encoder's output on disk, so that no command encodes pixels that an earlier one did.

It is kept from before the connector, so a model and all that `train` makes of it share it.
"""

import hashlib
import os
import shutil
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import diskcache
import torch
from platformdirs import user_cache_path
from safetensors.torch import load, save

from tvc.models.family import Family, Grid

MAX_BYTES = 16 * 2**30
_SAMPLED_WEIGHTS = 1024  # of each tensor, since training changes whole ones
_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)  # a full, damaged or read-only cache only costs time

Piece = tuple[str, torch.Tensor]  # a digest, and the pixels that the encoder takes at once


def into_pieces(pixels: torch.Tensor, grid: Grid) -> list[Piece]:
    return [
        (f"{hashlib.sha256(each.contiguous().numpy().data).hexdigest()} {grid.height}x{grid.width}", each)
        for each in (pixels.split(1) if grid.tiles > 1 else [pixels])
    ]


class FeatureStore:
    """Processes may share it. When it is full, the features that were used longest ago go."""

    def __init__(self, family: Family, encoder: torch.nn.Module, precision: str) -> None:
        """`encoder` still has its weights, which kernels would take over."""
        settings = family.config.vision_config.to_dict()
        shape = sorted((name, value) for name, value in settings.items() if name != "dtype" and name[0] != "_")
        self._identity = hashlib.sha256(repr((shape, precision)).encode())
        for weight in encoder.parameters():
            self._identity.update(weight.flatten()[:_SAMPLED_WEIGHTS].float().numpy().data)

    def get_or_encode(self, digest: str, encode: Callable[[], torch.Tensor]) -> torch.Tensor:
        key = f"{self._identity.hexdigest()} {digest}"
        with suppress(*_FAULTS):
            content, checksum = self._cache.get(key, tag=True)
            if isinstance(content, bytes) and zlib.crc32(content) == checksum:
                return load(content)["features"]
        features = encode()
        with suppress(*_FAULTS):
            content = save({"features": features.contiguous()})
            self._cache.set(key, content, tag=zlib.crc32(content))
        return features

    @cached_property
    def _cache(self) -> diskcache.Cache:
        folder = Path(os.environ.get("TVC_CACHE") or user_cache_path("tvc")).expanduser() / "features"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # features tell much about their images
        cache = diskcache.Cache(folder, eviction_policy="least-recently-used")
        cache.reset("size_limit", min(MAX_BYTES, (shutil.disk_usage(folder).free + cache.volume()) // 4))
        return cache

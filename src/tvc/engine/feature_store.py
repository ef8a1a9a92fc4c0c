"""Image features on disk, so that no command encodes pixels that an earlier one did."""

import hashlib
import os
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

MAX_BYTES = 4 * 2**30
_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)  # a full, damaged or read-only cache only costs time


class FeatureStore:
    """Processes may share it. When it is full, the features that were used longest ago go."""

    def __init__(self, encoder_identity: str) -> None:
        self._identity = encoder_identity

    def get_or_encode(self, digest: str, encode: Callable[[], torch.Tensor]) -> torch.Tensor:
        key = hashlib.sha256(f"{self._identity} {digest}".encode()).hexdigest()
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
        return diskcache.Cache(folder, size_limit=MAX_BYTES, eviction_policy="least-recently-used")

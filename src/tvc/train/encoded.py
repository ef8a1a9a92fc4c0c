"""The frozen encoder's output, computed once for all epochs and kept on disk."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from tvc.core.images import Picture
from tvc.engine.feature_store import into_pieces
from tvc.engine.starting import cpu_kernels
from tvc.models.family import Family, Grid
from tvc.train.options import TrainOptions


class FrozenEncoder:
    """On a CPU it is the engine's, with the same kernels and the same cache."""

    def __init__(self, family: Family, model: Any, device: torch.device, plan: TrainOptions) -> None:
        self.device, self._family, self._encoder = device, family, family.vision(model).encoder
        dtype, self._kernels, self._disk = getattr(torch, plan.dtype), None, None
        for weight in self._encoder.parameters():  # buffers keep their precision
            if device.type != "cpu" or weight.itemsize > dtype.itemsize:
                weight.data = weight.data.to(device, dtype)
        if device.type == "cpu":
            self._kernels, self._disk = cpu_kernels(family, model, plan.dtype, plan.feature_cache == "on")
            self._kernels.adopt(self._encoder)
        self._encoder.to(device)

    @torch.no_grad()
    def __call__(self, picture: Picture, grid: Grid) -> torch.Tensor:
        pixels = self._family.preprocess(picture.pixels(), grid)
        encode = partial(self._family.encode, self._encoder, grid=grid)
        if not self._kernels:
            return encode(pixels).contiguous()
        with self._kernels.active():
            return torch.cat(
                [
                    self._disk.get_or_encode(digest, partial(encode, piece)) if self._disk else encode(piece)
                    for digest, piece in into_pieces(pixels, grid)
                ]
            )


class EncodedImages:
    """When the disk's allowance is spent, what is stored stays: every epoch wants every image, so eviction
    would only trade one hit for another. Processes may share the folder."""

    def __init__(self, encoder: FrozenEncoder, folder: Path, spare_bytes: int) -> None:
        self._encoder, self._folder, self._spare_bytes = encoder, folder, spare_bytes

    def get(self, picture: Picture, grid: Grid) -> torch.Tensor:
        shape = f"{grid.tile_rows}x{grid.tile_columns}x{grid.height}x{grid.width}"
        path = self._folder / f"{picture.digest[:32]}-{shape}.safetensors"
        if path.exists():
            # Copied: a product's last bit depends on where in memory its factors begin.
            return load(path.read_bytes())["encoded"].to(self._encoder.device, copy=True)
        encoded = self._encoder(picture, grid)
        if encoded.nbytes <= self._spare_bytes:
            self._spare_bytes -= encoded.nbytes
            unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
            unfinished.write_bytes(save({"encoded": encoded.cpu()}))
            unfinished.replace(path)
        return encoded

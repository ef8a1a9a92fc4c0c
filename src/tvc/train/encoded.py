"""The frozen encoder's output, computed once for all epochs and kept on disk."""

import os
from pathlib import Path

import torch
from safetensors.torch import load, save

from tvc.core.images import Picture
from tvc.models.family import Family, Grid


class EncodedImages:
    """When the disk's allowance is spent, what is stored stays: every epoch wants every image, so eviction
    would only trade one hit for another. Processes may share the folder."""

    def __init__(self, family: Family, encoder: torch.nn.Module, folder: Path, spare_bytes: int) -> None:
        self._family, self._encoder, self._folder = family, encoder, folder
        self._device = next(encoder.parameters()).device
        self._spare_bytes = spare_bytes

    def get(self, picture: Picture, grid: Grid) -> torch.Tensor:
        shape = f"{grid.tile_rows}x{grid.tile_columns}x{grid.height}x{grid.width}"
        path = self._folder / f"{picture.digest[:32]}-{shape}.safetensors"
        if path.exists():
            # Copied: a product's last bit depends on where in memory its factors begin.
            return load(path.read_bytes())["encoded"].to(self._device, copy=True)
        with torch.no_grad():
            pixels = self._family.preprocess(picture.pixels(), grid)
            encoded = self._family.encode(self._encoder, pixels, grid).contiguous()
        if encoded.nbytes <= self._spare_bytes:
            self._spare_bytes -= encoded.nbytes
            partial = path.with_suffix(f".{os.urandom(8).hex()}")
            partial.write_bytes(save({"encoded": encoded.cpu()}))
            partial.replace(path)
        return encoded

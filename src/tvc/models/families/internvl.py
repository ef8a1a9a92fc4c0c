"""InternVL: square tiles with nothing between them, then the whole image as one more tile."""

from typing import Any

import torch
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import (
    GotOcr2ImageProcessorPil,
    get_optimal_tiled_canvas,
)

from tvc.core.errors import InputError
from tvc.models.checkpoint import Checkpoint
from tvc.models.family import Family, Grid, Vision, by_tile


class InternVL(Family):
    image_markup = "<IMG_CONTEXT>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if (self.config.vision_feature_layer, self.config.vision_feature_select_strategy) != (-1, "default"):
            raise InputError(f"Model {checkpoint.name!r} reads an inner layer of its encoder; use a stock checkpoint.")
        self._processor: Any = GotOcr2ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._tile_size = (self._processor.size["height"], self._processor.size["width"])
        self._merge = round(1 / self.config.downsample_ratio)
        self._side = self._tile_size[0] // self.config.vision_config.patch_size[0] // self._merge
        self.tile_tokens = self._side**2

    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        most = self._processor.max_patches
        if max_tokens:
            most = max(1, min(most, max_tokens // self._side**2 - 1))
        least = min(self._processor.min_patches, most)
        columns, rows = get_optimal_tiled_canvas(size[::-1], self._tile_size, least, most)
        return Grid(self._side, self._side, *((rows, columns) if rows * columns > 1 else ()))

    def markup(self, grid: Grid) -> str:
        return f"<img>{self.image_markup * grid.cells}</img>"

    def vision(self, model: Any) -> Vision:
        return Vision(model.model.vision_tower, model.model.multi_modal_projector)

    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        tiles = max(1, grid.tiles - 1)
        settings = {
            "crop_to_patches": True,
            "min_patches": min(self._processor.min_patches, tiles),
            "max_patches": tiles,
        }
        return self._processor(images=[image], return_tensors="pt", **settings)["pixel_values"]

    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """[tiles, cells, the patches of a cell side by side]."""
        states = by_tile(lambda some: encoder(some).last_hidden_state, pixels.to(next(encoder.parameters())))
        patches = states[:, 1:].unflatten(
            1, (self._side, self._merge, self._side, self._merge)
        )  # without the class token
        return patches.transpose(2, 3).reshape(len(pixels), self._side**2, -1)

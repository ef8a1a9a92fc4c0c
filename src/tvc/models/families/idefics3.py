"""SmolVLM and Idefics3: square tiles with a marker each, then the whole image as one more tile."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from tvc.core.context import View
from tvc.core.images import LARGE_PIXELS
from tvc.models import lanczos
from tvc.models.checkpoint import Checkpoint
from tvc.models.family import Family, Grid, Vision, by_tile

_EDGE = "<fake_token_around_image>"


class _Processor(Idefics3ImageProcessorPil):
    def resize(self, image: Any, size: Any, resample: Any = Image.Resampling.LANCZOS, *_: Any, **settings: Any) -> Any:
        shape = (
            get_resize_output_image_size(image, size.longest_edge) if size.longest_edge else (size.height, size.width)
        )
        if resample == Image.Resampling.LANCZOS and lanczos.is_pillows_order(image, *shape):
            return lanczos.resize(image, *shape)
        return super().resize(image, size, resample, **settings)


class Idefics3(Family):
    image_markup = "<image>"
    enlarges = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._processor: Any = _Processor.from_pretrained(checkpoint.folder)
        self._tile_pixels = self._processor.max_image_size["longest_edge"]
        self._side = self._tile_pixels // self.config.vision_config.patch_size // self.config.scale_factor
        self.tile_tokens = self._side**2

    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        width, height = size
        most_tiles = -(-self._processor.size["longest_edge"] // self._tile_pixels)
        if max_tokens is None and not self.enlarges:  # but never a lone tile, which reads charts worse
            most_tiles = min(most_tiles, max(2, -(-max(size) // self._tile_pixels)))
        for tiles_across in range(most_tiles, 1, -1):
            settings = {"size": self._scaled_to(tiles_across)}
            _, rows, columns = self._processor.get_number_of_image_patches(height, width, settings)
            grid = Grid(self._side, self._side, rows, columns)
            if max_tokens is None or grid.cells <= max_tokens:
                return grid
        return Grid(self._side, self._side)

    def markup(self, grid: Grid) -> str:
        counts = Counter(cell // (grid.height * grid.width) for cell in grid.shown)
        cells = (self.image_markup * counts[tile] for tile in range(grid.tiles))
        rows = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{next(cells)}" for column in range(grid.tile_columns))
            for row in range(grid.tile_rows)
        ]
        tiles = "\n".join(rows) + "\n\n" if rows else ""
        return f"{tiles}{_EDGE}<global-img>{next(cells)}{_EDGE}"

    def vision(self, model: Any) -> Vision:
        return Vision(model.model.vision_model, model.model.connector)

    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        settings = self._settings_for(grid)
        if image.width * image.height > LARGE_PIXELS:  # the same first step, without a copy of all the pixels
            edge = settings.get("size", self._processor.size)["longest_edge"]
            height, width = get_resize_output_image_size(np.broadcast_to(0, (3, image.height, image.width)), edge)
            image, settings["do_resize"] = image.resize((width, height), self._processor.resample), False
        planes = np.ascontiguousarray(np.asarray(image).transpose(2, 0, 1))
        inputs = self._processor(images=[[planes]], input_data_format="channels_first", return_tensors="pt", **settings)
        return inputs["pixel_values"][0]

    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        # Pixels are narrowed late: transformers 5.17 rounds patch positions in their precision, which misplaces some.
        convolution = encoder.get_submodule("embeddings.patch_embedding")
        weight = next(convolution.parameters())
        with convolution.register_forward_pre_hook(lambda _, given: given[0].to(weight)):
            return by_tile(lambda tiles: encoder(tiles).last_hidden_state, pixels.to(weight.device))

    def processor_settings(self, view: View) -> dict[str, Any] | None:
        (grid, kernel), usual = self.plan(view), super().processor_settings(view)
        return self._settings_for(grid) if usual is None and kernel == 1 else usual

    def _settings_for(self, grid: Grid) -> dict[str, Any]:
        tiles_across = max(grid.tile_rows, grid.tile_columns)
        return {"size": self._scaled_to(tiles_across)} if tiles_across else {"do_image_splitting": False}

    def _scaled_to(self, tiles_across: int) -> dict[str, int]:
        return {"longest_edge": min(tiles_across * self._tile_pixels, self._processor.size["longest_edge"])}

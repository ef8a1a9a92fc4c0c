"""Qwen2-VL, the paper's family, and Qwen2.5-VL: one grid at the image's own shape and 2-D rotary positions."""

import copy
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import sdpa_kernel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from tvc.core.context import Tokens
from tvc.models.checkpoint import Checkpoint
from tvc.models.family import ATTENTION_BACKENDS, Family, Grid, PackedTokens, Vision

_MAX_ASPECT = 200  # the processor refuses thinner images; here they are widened


class Qwen2VL(Family):
    image_markup = "<|vision_start|><|image_pad|><|vision_end|>"
    features_travel = "as an image"  # with its grid, from which its positions follow
    least_tokens = 0
    _processor_class: Any = Qwen2VLImageProcessorPil
    _frames = 1  # over which the processor counts its limits on pixels

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.placeholder_ids += (self.config.video_token_id,)
        settings, _ = self._processor_class.get_image_processor_dict(checkpoint.folder)
        if "max_pixels" in (size := settings.get("size") or {}):  # as some versions of `transformers` saved it
            limits = {"shortest_edge": size.get("min_pixels"), "longest_edge": size["max_pixels"]}
            settings["size"] = {name: size.get(name) or limit for name, limit in limits.items()}
        self._processor: Any = self._processor_class.from_dict(settings)
        self._cell_pixels = self._processor.patch_size * self._processor.merge_size
        self._most_tokens = self._processor.size["longest_edge"] // self._frames // self._cell_pixels**2
        self.tile_tokens = min(self.tile_tokens, self._most_tokens)

    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        cell, limits = self._cell_pixels, self._processor.size
        budget = max_tokens or self._most_tokens
        width, height = (max(side, -(-max(size) // _MAX_ASPECT)) for side in size)
        least = min(max(limits["shortest_edge"] // self._frames, (self.least_tokens or 0) * cell**2), budget * cell**2)
        rows, columns = (side // cell for side in smart_resize(height, width, cell, least, budget * cell**2))
        # Rounding the short side up to whole cells can overspend the budget; the long side gives way.
        if rows >= columns:
            columns = min(columns, int(budget**0.5))
            return Grid(min(rows, budget // columns), columns)
        rows = min(rows, int(budget**0.5))
        return Grid(rows, min(columns, budget // rows))

    def size_within(self, size: tuple[int, int], budget: int) -> tuple[int, int] | None:
        """The very pixels that the encoder would get here, unless the processor would enlarge them again."""
        grid = self.native_grid(size, budget)
        exact = (grid.width * self._cell_pixels, grid.height * self._cell_pixels)
        return exact if self.native_grid(exact, None) == grid else super().size_within(size, budget)

    def markup(self, grid: Grid) -> str:
        cell = self.chat.tokenizer.convert_ids_to_tokens(self.image_token_id)
        return self.image_markup.replace(cell, cell * grid.cells)

    def vision(self, model: Any) -> Vision:
        """The stock tower ends in its connector. This copy shares its weights, and stops short of that."""
        tower = model.model.visual
        encoder = copy.copy(tower)
        encoder._modules = tower._modules | {"merger": self._by_cell()}
        return Vision(encoder, torch.nn.ModuleList([tower.merger]))

    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        size = (grid.width * self._cell_pixels, grid.height * self._cell_pixels)
        resized = image.resize(size, self._processor.resample)
        return self._processor(images=[resized], do_resize=False, return_tensors="pt")["pixel_values"]

    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """[maps, cells, patches of a cell, width]."""
        return self._run_tower(encoder, pixels, [grid])

    def encode_together(
        self, encoder: torch.nn.Module, pixels: list[torch.Tensor], grids: list[Grid]
    ) -> list[torch.Tensor]:
        with sdpa_kernel(ATTENTION_BACKENDS):
            on_device = torch.cat([each.to(next(encoder.parameters()).device) for each in pixels])
            return list(self._run_tower(encoder, on_device, grids).split([grid.cells for grid in grids], 1))

    def _run_tower(self, encoder: torch.nn.Module, pixels: torch.Tensor, grids: list[Grid]) -> torch.Tensor:
        pixels, merge = pixels.to(next(encoder.parameters())), self._processor.merge_size
        patches = torch.tensor([[1, grid.height * merge, grid.width * merge] for grid in grids], device=pixels.device)
        output = encoder(pixels, grid_thw=patches)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])

    def connect(self, connector: Any, encoded: torch.Tensor) -> torch.Tensor:
        return torch.cat([merger(cells.flatten(0, 1)) for merger, cells in zip(connector, encoded, strict=True)], 1)

    def decoder_inputs(self, decoder: Any, tokens: PackedTokens) -> dict[str, Any]:
        return {"position_ids": tokens.positions.T[:, None]}

    def positions(self, ids: Tokens, grid: Grid) -> np.ndarray:
        """The cell in row r and column c is at (1, 1 + r, 1 + c); text resumes after the longer side."""
        cells = np.indices((1, grid.height, grid.width)).reshape(3, -1).T[list(grid.shown)] + 1
        return np.vstack([[0, 0, 0], cells, [1 + max(grid.height, grid.width)] * 3])

    def rope_axes(self, frequencies: int) -> list[int]:
        sections = self.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
        return [axis for axis, count in enumerate(sections) for _ in range(count)]

    def _by_cell(self) -> torch.nn.Module:
        return torch.nn.Unflatten(0, (-1, self._processor.merge_size**2))

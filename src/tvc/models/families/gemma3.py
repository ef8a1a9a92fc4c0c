"""Gemma 3: every image is one square, whose cells all attend to one another."""

from typing import Any

import torch
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from tvc.models.checkpoint import Checkpoint
from tvc.models.family import Family, Grid, Vision


class Gemma3(Family):
    image_markup = "<start_of_image>"
    image_margin = "\n\n"
    cells_see_ahead = True
    fits_float16 = False
    features_travel = None  # vLLM would not know which tokens see one another

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._processor: Any = Gemma3ImageProcessorPil.from_pretrained(checkpoint.folder)

    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        side = round(self.config.mm_tokens_per_image**0.5)
        return Grid(side, side)

    def markup(self, grid: Grid) -> str:
        return f"{self.image_markup}{'<image_soft_token>' * grid.cells}<end_of_image>"

    def vision(self, model: Any) -> Vision:
        return Vision(model.model.vision_tower, model.model.multi_modal_projector)

    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        return self._processor(images=[[image]], do_pan_and_scan=False, return_tensors="pt")["pixel_values"]

    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        return encoder(pixels.to(next(encoder.parameters()))).last_hidden_state

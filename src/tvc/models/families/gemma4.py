"""Gemma 4: one grid at the image's own shape, scaled to a fixed number of cells. Its positions are those of text."""

from typing import Any

import torch
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

from tvc.models.checkpoint import Checkpoint
from tvc.models.family import Family, Grid, PackedTokens, Vision

_MOST_CELLS = 1120  # that it was trained on


class Gemma4(Family):
    image_markup = "<|image|>"
    think_tags = ("<|channel>thought", "<channel|>")
    fits_float16 = False
    features_travel = None  # each layer has embeddings of its own, which follow from the ids

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._processor: Any = Gemma4ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._merge, self._patch = self._processor.pooling_kernel_size, self._processor.patch_size
        self.tile_tokens = self._processor.max_soft_tokens
        self.placeholder_ids += (self.config.video_token_id, self.config.audio_token_id)
        self.cells_see_ahead = self.text_config.use_bidirectional_attention == "vision"
        self.logit_cap = self.text_config.final_logit_softcapping

    def native_grid(self, size: tuple[int, int], max_tokens: int | None) -> Grid:
        patches = min(max_tokens or self._processor.max_soft_tokens, _MOST_CELLS) * self._merge**2
        sides = get_aspect_ratio_preserving_size(size[1], size[0], self._patch, patches, self._merge)
        rows, columns = (max(1, side // (self._patch * self._merge)) for side in sides)
        return Grid(rows, columns)

    def markup(self, grid: Grid) -> str:
        return f"<|image>{self.image_markup * grid.cells}<image|>"

    def vision(self, model: Any) -> Vision:
        return Vision(model.model.vision_tower, model.model.embed_vision)

    def preprocess(self, image: Image.Image, grid: Grid) -> torch.Tensor:
        """Without the processor's padding."""
        cell = self._patch * self._merge
        resized = image.resize((grid.width * cell, grid.height * cell), self._processor.resample)
        padded = self._processor(images=[resized], do_resize=False, max_soft_tokens=_MOST_CELLS, return_tensors="pt")
        return padded["pixel_values"][:, : grid.cells * self._merge**2].clone()

    def run_encoder(self, encoder: torch.nn.Module, pixels: torch.Tensor, grid: Grid) -> torch.Tensor:
        pixels = pixels.to(next(encoder.parameters()).device)
        down, across = (torch.arange(side * self._merge, device=pixels.device) for side in (grid.height, grid.width))
        return encoder(pixels, torch.cartesian_prod(down, across).flip(1)[None]).last_hidden_state

    def encode_together(
        self, encoder: torch.nn.Module, pixels: list[torch.Tensor], grids: list[Grid]
    ) -> list[torch.Tensor]:
        return [self.encode(encoder, *each) for each in zip(pixels, grids, strict=True)]

    def decoder_inputs(self, decoder: Any, tokens: PackedTokens) -> dict[str, Any]:
        inputs = super().decoder_inputs(decoder, tokens)
        if self.text_config.hidden_size_per_layer_input:
            ids = tokens.ids.masked_fill(tokens.is_cell, self.text_config.pad_token_id)
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids[None], None)
        return inputs

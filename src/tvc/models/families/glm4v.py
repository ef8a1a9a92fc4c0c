"""GLM-4.1V to 4.6V: Qwen2-VL's grid and positions, on a language model of another shape."""

import torch
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil

from tvc.models.families.qwen2_vl import Qwen2VL


class Glm4V(Qwen2VL):
    image_markup = "<|begin_of_image|><|image|><|end_of_image|>"
    _processor_class = Glm4vImageProcessorPil
    _frames = 2

    def _by_cell(self) -> torch.nn.Module:
        """The tower has already merged a cell's patches."""
        return torch.nn.Unflatten(0, (-1, 1))

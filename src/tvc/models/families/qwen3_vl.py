"""Qwen3-VL and Qwen3.5: Qwen2-VL's grid, with the rotary axes interleaved.

Qwen3-VL also has DeepStack: further feature maps, which are added to the image's cells after the first layers.
"""

from typing import Any

import torch

from tvc.models.families.qwen2_vl import Qwen2VL
from tvc.models.family import PackedTokens, Vision


class Qwen35(Qwen2VL):
    def rope_axes(self, frequencies: int) -> list[int]:
        sections = self.text_config.rope_parameters.get("mrope_section", [24, 20, 20])
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies)]


class Qwen3VL(Qwen35):
    def vision(self, model: Any) -> Vision:
        encoder, connector = super().vision(model)
        mergers = list(encoder.get_submodule("deepstack_merger_list").children())
        encoder.deepstack_merger_list = torch.nn.ModuleList(self._by_cell() for _ in mergers)
        return Vision(encoder, torch.nn.ModuleList([*connector.children(), *mergers]))

    def decoder_inputs(self, decoder: Any, tokens: PackedTokens) -> dict[str, Any]:
        deepstack = {"visual_pos_masks": tokens.is_cell[None], "deepstack_visual_embeds": tokens.further_maps}
        return super().decoder_inputs(decoder, tokens) | deepstack

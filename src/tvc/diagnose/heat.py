"""Attention on an image's cells, as a map over the picture."""

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from tvc.core.images import WHOLE, Box
from tvc.core.thumbnails import shrunk
from tvc.models.family import Grid
from tvc.policy.selection import HEAT_SIDE


def spread(cells: torch.Tensor, grid: Grid, box: Box = WHOLE) -> np.ndarray:
    """[moments, cells] -> [moments, side, side], keeping the total. The cells lie within `box`."""
    left, top, right, bottom = box
    maps = grid.maps(cells)
    return sum(
        _overlaps(top, bottom, each.shape[1]) @ each.numpy() @ _overlaps(left, right, each.shape[2]).T for each in maps
    )  # type: ignore[return-value]


def _overlaps(start: float, stop: float, cells: int) -> np.ndarray:
    """[side, cells]: the share of each cell that lies in each row or column of the map."""
    own, edges = np.linspace(start, stop, cells + 1), np.linspace(0, 1, HEAT_SIDE + 1)[:, None]
    return (np.minimum(own[1:], edges[1:]) - np.maximum(own[:-1], edges[:-1])).clip(0) / np.diff(own)


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """`heat` runs from 0 to 1."""
    image = shrunk(image, 360)
    level = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(image.size, Image.Resampling.BILINEAR))
    colour = Image.fromarray(colormaps["YlOrRd"](level, bytes=True)[..., :3])
    faded = Image.blend(image.convert("L").convert("RGB"), Image.new("RGB", image.size, "white"), 0.25)
    return Image.composite(colour, faded, Image.fromarray((200 * level.clip(0, 1) ** 0.7).astype(np.uint8)))

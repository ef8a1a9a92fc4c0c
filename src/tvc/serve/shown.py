"""A picture of what a look showed the model."""

from functools import reduce

import torch
from PIL import Image, ImageChops

from tvc.core.thumbnails import shrunk
from tvc.core.trace import Look
from tvc.models.renderer import Renderer

_SIDE = 240


def what_was_shown(renderer: Renderer, look: Look) -> list[Image.Image]:
    """Pooling is drawn as a mosaic with one patch a token, which the features only resemble. Dropped cells fade."""
    drawn = []
    for view in map(renderer.view, look.views):
        image = shrunk(view.picture.pixels(), _SIDE)
        if view.cells:
            maps = renderer.family.grid(view).maps(torch.full([len(view.cells)], 255, dtype=torch.uint8))
            masks = (Image.fromarray(each.numpy()).resize(image.size, Image.Resampling.NEAREST) for each in maps)
            kept = reduce(ImageChops.lighter, masks)
            image = Image.composite(image, Image.blend(image, Image.new("RGB", image.size, "grey"), 0.85), kept)
        elif view.pool > 1:
            grid = renderer.family.grid(view)
            cells = (max(1, grid.tile_columns) * grid.width, max(1, grid.tile_rows) * grid.height)
            image = image.resize(cells, Image.Resampling.BOX).resize(image.size, Image.Resampling.NEAREST)
        drawn.append(image)
    return drawn

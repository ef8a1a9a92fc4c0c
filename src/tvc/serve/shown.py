"""A picture of what a look showed the model."""

import numpy as np
from PIL import Image

from tvc.core.trace import Look
from tvc.models.family import Grid
from tvc.models.renderer import Renderer

_SIDE = 240


def what_was_shown(renderer: Renderer, look: Look) -> list[Image.Image]:
    """Pooling is drawn as a mosaic with one patch a token, which the features only resemble. Dropped cells fade."""
    drawn = []
    for view in renderer.views(look.show, look.pool, look.cells):
        image = view.picture.pixels().copy()
        image.thumbnail((_SIDE, _SIDE))
        if view.cells:
            kept = Image.fromarray(_kept(renderer.family.grid(view))).resize(image.size, Image.Resampling.NEAREST)
            image = Image.composite(image, Image.blend(image, Image.new("RGB", image.size, "grey"), 0.85), kept)
        elif view.pool > 1:
            grid = renderer.family.grid(view)
            cells = (max(1, grid.tile_columns) * grid.width, max(1, grid.tile_rows) * grid.height)
            image = image.resize(cells, Image.Resampling.BOX).resize(image.size, Image.Resampling.NEAREST)
        drawn.append(image)
    return drawn


def _kept(grid: Grid) -> np.ndarray:
    """White where a cell of a tile, or of the overview, was kept."""
    tiles = np.zeros((grid.tiles, grid.height, grid.width), np.uint8)
    tiles.flat[list(grid.shown)] = 255
    if grid.tiles == 1:
        return tiles[0]
    stitched = np.block([list(row) for row in np.split(tiles[:-1], grid.tile_rows)])
    return np.maximum(stitched, tiles[-1].repeat(grid.tile_rows, 0).repeat(grid.tile_columns, 1))

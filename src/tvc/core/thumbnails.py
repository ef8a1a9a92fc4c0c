"""Small pictures for reports, the page and notebooks."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw

from tvc.core.context import LookView
from tvc.core.images import Picture, data_url, scaled

_THUMBNAIL_PIXELS = 640
_BOX_COLOUR = "#d9730d"


def shrunk(image: Image.Image, side: int = _THUMBNAIL_PIXELS) -> Image.Image:
    """A copy that fits a square. Pillow's own `thumbnail` can leave a thin image no pixels."""
    return image.resize(scaled(image.size, min(side, max(image.size))), reducing_gap=2)


def image_uri(image: Image.Image) -> str:
    shrunk(image).save(buffer := io.BytesIO(), "JPEG", quality=80)
    return data_url("image/jpeg", buffer.getvalue())


def with_boxes(pictures: Sequence[Picture], views: Sequence[LookView]) -> list[Image.Image]:
    """Each picture that the views show, with a frame around each view."""
    drawn: dict[int, Image.Image] = {}
    for view in (view for view in views if view.image < len(pictures) and not view.blank):
        if view.image not in drawn:
            drawn[view.image] = shrunk(pictures[view.image].pixels())
        edges = [edge * (side - 1) for edge, side in zip(view.box, drawn[view.image].size * 2, strict=True)]
        ImageDraw.Draw(drawn[view.image]).rectangle(edges, outline=_BOX_COLOUR, width=3)
    return list(drawn.values())

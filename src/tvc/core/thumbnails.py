"""Small pictures for reports, the page and notebooks."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw

from tvc.core.context import LookView
from tvc.core.images import Picture, data_url

_THUMBNAIL_PIXELS = 640
_BOX_COLOUR = "#d9730d"


def image_uri(image: Image.Image) -> str:
    image = image.copy()
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return data_url("image/jpeg", buffer.getvalue())


def with_boxes(pictures: Sequence[Picture], views: Sequence[LookView]) -> list[Image.Image]:
    """Each picture that the views show, with a frame around each view."""
    drawn: dict[int, Image.Image] = {}
    for view in (view for view in views if view.image < len(pictures) and not view.blank):
        if view.image not in drawn:
            drawn[view.image] = pictures[view.image].pixels().copy()
            drawn[view.image].thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
        edges = [edge * (side - 1) for edge, side in zip(view.box, drawn[view.image].size * 2, strict=True)]
        ImageDraw.Draw(drawn[view.image]).rectangle(edges, outline=_BOX_COLOUR, width=3)
    return list(drawn.values())

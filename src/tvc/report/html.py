"""Pages that need no network and run no script. Everything put into them is escaped."""

import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from tvc.images import data_url
from tvc.runs import replacing

_THUMBNAIL_PIXELS = 640
_TEMPLATES = Environment(
    loader=PackageLoader("tvc.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def render(template: str, folder: Path, **values: Any) -> None:
    with replacing(folder / "report.html") as file:
        file.write(_TEMPLATES.get_template(template).render(values).encode(errors="replace").decode())


def image_uri(image: Image.Image) -> str:
    image = image.copy()
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return data_url("image/jpeg", buffer.getvalue())

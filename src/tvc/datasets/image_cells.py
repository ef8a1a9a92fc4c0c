"""The images that a row names or holds."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from tvc.datasets.rows import Row
from tvc.errors import InputError
from tvc.images import read_file

IMAGE_COLUMNS = ("decoded_image", "image_path", "image_paths", "images", "image", "imgname")
NUMBERED_IMAGE_COLUMNS = tuple(f"image_{number}" for number in range(1, 10))
_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,)?([A-Za-z0-9+/\s]{60,}={0,2})")
_BETWEEN_PATHS = re.compile(r"(?<=\.png|\.jpg|\.gif|\.bmp|\.tif|jpeg|webp|tiff)\s*[;|,\n]\s*", re.IGNORECASE)


def image_cells(row: Row) -> list[Any]:
    """Images held in the row come before those that it names, since a benchmark's paths often lead nowhere."""
    columns = [row.items(column) for column in IMAGE_COLUMNS]
    columns.append([cell for column in NUMBERED_IMAGE_COLUMNS for cell in row.items(column)])
    cells = next((cells for cells in columns if cells and _is_embedded(cells[0])), None) or next(
        filter(None, columns), []
    )
    if not all(isinstance(cell, str | bytes | dict | Path) for cell in cells):
        raise row.error(f"the image is {str(cells)[:40]}; give a path or base64.")
    return [part for cell in cells for part in ([cell] if _is_embedded(cell) else _paths(cell))]


def read_image(cell: Any, table: Path) -> tuple[str, bytes]:
    """(a name for messages, the image file's bytes)."""
    content: Any = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return "in the table", content
    if encoded := _BASE64.fullmatch(content):
        try:
            return "in the table", base64.b64decode(encoded[1] + "==")
        except binascii.Error:
            raise InputError("The image in the table is not valid base64; encode it again.") from None
    return repr(content), read_file(content if "://" in content else _locate(content, table))


def _is_embedded(cell: Any) -> bool:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return isinstance(content, bytes) or (isinstance(content, str) and bool(_BASE64.fullmatch(content)))


def _paths(cell: str | Path | dict[str, Any]) -> list[str]:
    text = str(cell.get("path") if isinstance(cell, dict) else cell).strip()
    return [path for path in _BETWEEN_PATHS.split(text) if path]


def _locate(name: str, table: Path) -> Path:
    """Relative to the table; else in ChartQA's `png` folder, or from the folder above that the path starts with."""
    relative, folder = Path(name.replace("\\", "/")).expanduser(), table.absolute().parent
    above = [parent.parent for parent in (folder, *folder.parents) if parent.name == relative.parts[0]]
    candidates = [root / relative for root in (folder, folder / "png", folder / "images", *above)]
    return next((path for path in candidates if path.is_file()), candidates[0])

"""The images that a row names or holds."""

import base64
import binascii
import io
import os
import re
from pathlib import Path
from typing import Any

from PIL import Image

from tvc.core.checks import IMAGE_SUFFIXES
from tvc.core.documents import files_of, load_pages
from tvc.core.errors import InputError
from tvc.core.images import read_file
from tvc.data.rows import Row

IMAGE_COLUMNS = ("decoded_image", "image_path", "image_paths", "images", "image", "imgname")
NUMBERED_IMAGE_COLUMNS = tuple(f"image_{number}" for number in range(100))
IMAGE_HEADERS = (*IMAGE_COLUMNS, *NUMBERED_IMAGE_COLUMNS)
_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,)?([A-Za-z0-9+/\s]{60,}={0,2})")
_AFTER_SUFFIX = "|".join(f"(?<={re.escape(suffix)})" for suffix in IMAGE_SUFFIXES)
_IMAGE_FILE = re.compile(f".{{5,305}}(?:{_AFTER_SUFFIX})", re.IGNORECASE)
_BETWEEN_PATHS = re.compile(rf"(?:{_AFTER_SUFFIX})\s*[;|,\n]\s*", re.IGNORECASE)


def image_cells(row: Row) -> list[Any]:
    """Images held in the row come before those that it names, since a benchmark's paths often lead nowhere."""
    columns = [row.items(column) for column in IMAGE_COLUMNS]
    cells = next((each for each in columns if each and _is_embedded(each[0])), None) or next(filter(None, columns), [])
    numbered = [cell for column in NUMBERED_IMAGE_COLUMNS if column in row.cells for cell in row.items(column)]
    # `image` beside numbered ones is one more, unless it is a copy of the first, or the name of one that the row holds.
    is_first = row.first("image_1", "image_0") and (
        cells == numbered[: len(cells)] or (_is_embedded(numbered[0]) and not any(map(_is_embedded, cells)))
    )
    cells = numbered if is_first else cells + numbered
    if row.beside_pictures and not any(str(cell).strip() not in ("", "#VALUE!") for cell in cells):
        raise row.error("no image is named, and pictures pasted into a workbook are not read; save and name each.")
    if row.cells.keys().isdisjoint(IMAGE_HEADERS):
        for column, cell in row.cells.items():
            if column not in ("question", "answer", "id") and _is_an_image(cell):
                raise row.error(f"no image column, but {column!r} names an image; use --columns image={column}.")
    if not all(isinstance(cell, str | bytes | dict | Path) for cell in cells):
        raise row.error(f"the image is {str(cells)[:40]}; give a path or base64.")
    return [part for cell in cells for part in ([cell] if _is_embedded(cell) else _paths(cell))]


def find_image(cell: Any, table: Path) -> Path | bytes:
    """The file that a cell names, or the one that it holds."""
    content: Any = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes):
        return content
    if not isinstance(content, str | Path):
        raise InputError(f"The image is {content!r:.40}; give a path or base64.")
    content = str(content)
    encoded = _BASE64.fullmatch(content)  # as a folder's long name can
    if encoded and not (len(content) < 4096 and os.path.isdir(_locate(content, table))):  # noqa: PTH112
        try:
            return base64.b64decode(encoded[1] + "==")
        except binascii.Error:
            raise InputError("The image in the table is not valid base64; encode it again.") from None
    if "://" in content:
        raise InputError(f"Image {content[:200]!r} is a URL; download it and name the file.")
    return _locate(content, table)


def read_images(cell: Any, table: Path) -> list[tuple[str, bytes]]:
    """(a name for messages, the file's bytes), for each file of a folder too."""
    image = find_image(cell, table)
    if isinstance(image, bytes):
        return [("in the table", image)]
    if os.path.isdir(image):  # noqa: PTH112
        return [(repr(f"{cell}/{file.name}"), read_file(file)) for file in files_of(image)]
    return [(repr(cell), read_file(image))]


def _is_an_image(cell: Any) -> bool:
    """By its file's suffix, or by how a PNG, JPEG, WebP or GIF begins in base64."""
    if isinstance(cell, list):
        return bool(cell) and _is_an_image(cell[0])
    if isinstance(cell, str):
        return bool(_IMAGE_FILE.fullmatch(cell)) or cell.startswith(
            ("data:image/", "iVBORw0K", "/9j/", "UklGR", "R0lGOD")
        )
    return _is_embedded(cell)


def _is_embedded(cell: Any) -> bool:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return isinstance(content, bytes) or (isinstance(content, str) and bool(_BASE64.fullmatch(content)))


def _paths(cell: str | Path | dict[str, Any]) -> list[str]:
    text = str(cell.get("path") if isinstance(cell, dict) else cell).strip()
    return [path for path in _BETWEEN_PATHS.split(text) if path]


def _locate(name: str, table: Path) -> Path:
    """Relative to the table; else in ChartQA's `png` folder, or from the folder above that the path starts with."""
    relative, folder = Path(os.path.expanduser(name.replace("\\", "/"))), table.absolute().parent  # noqa: PTH111
    if os.path.isfile(beside := folder / relative):  # noqa: PTH113 (pathlib raises on a name that is too long)
        return beside
    above = [parent.parent for parent in (folder, *folder.parents) if (parent.name,) == relative.parts[:1]]
    candidates = (root / relative for root in (folder / "png", folder / "images", *above))
    return next(filter(os.path.isfile, candidates), beside)


def as_cell(value: Any) -> Any:
    """A value from Python, as a file would hold it."""
    if isinstance(value, Image.Image):
        load_pages(value)[0].pixels().save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(as_cell, value)) if isinstance(value, list | tuple) else value

"""A PDF, a TIFF of many pages or a folder, as its pages. A PDF's page is only rendered when it is shown."""

import hashlib
import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from tvc.core.checks import IMAGE_SUFFIXES
from tvc.core.errors import InputError, first_line
from tvc.core.images import (
    MAX_PIXELS,
    WHOLE,
    Box,
    ImageSource,
    Picture,
    digest_of,
    is_pdf,
    load_picture,
    page_frames,
    read_file,
)

MAX_PAGES = 1000
_PIXELS_A_POINT = 200 / 72
_MAX_PAGE_SIDE, _MIN_CROP_SIDE = 4096, 1024
_PDFIUM = threading.Lock()  # the library is not thread-safe


def load_pages(source: ImageSource, name: str = "in memory", shared_pixels: int | None = None) -> list[Picture]:
    """An ordinary image is one page. `shared_pixels` bounds all pages together, and not each."""
    if isinstance(source, str | os.PathLike):
        if os.path.isdir(folder := os.path.expanduser(source)):  # noqa: PTH111, PTH112 (pathlib raises on a long name)
            return [page for file in files_of(Path(folder)) for page in load_pages(file)]
        name, source = repr(os.fspath(source)[:300]), read_file(source)
    if isinstance(source, bytes) and is_pdf(source):
        with _opened(source, name) as document:
            check_pages(len(document), f"Document {name}")
            sizes = [document.get_page_size(index) for index in range(len(document))]
        digest = hashlib.sha256(source).hexdigest()
        return [_PdfPage(source, digest, name, index, points).picture() for index, points in enumerate(sizes)]
    if isinstance(source, Image.Image) and source.format == "TIFF" and getattr(source, "n_frames", 1) > 1:
        raise InputError(f"Image {name} is a TIFF of several pages; give its path or its bytes, or a copy of one page.")
    frames: list[Any] = [None]
    with suppress(Exception):  # what is wrong with it is told in a moment
        frames = page_frames(Image.open(io.BytesIO(source), formats=["TIFF"]), MAX_PAGES)  # type: ignore[arg-type]
    check_pages(len(frames), f"Document {name}")
    pages: list[Picture] = []
    for frame in frames if len(frames) > 1 else [None]:
        spent = sum(page.size[0] * page.size[1] for page in pages)
        pages.append(load_picture(source, name, MAX_PIXELS if shared_pixels is None else shared_pixels - spent, frame))
    return pages


def files_of(folder: Path) -> list[Path]:
    """In the order that a person would put them: page 2 before page 10."""
    files = [file for file in folder.iterdir() if not file.name.lower().startswith((".", "thumbs.db", "desktop.ini"))]
    if other := next((file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES), None):
        raise InputError(
            f"The folder {folder} holds {other.name!r}, which is no image or PDF; move it, or name the files."
        )
    check_pages(len(files), f"The folder {folder}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name.casefold()))


def check_pages(count: int, subject: str) -> None:
    if not 0 < count <= MAX_PAGES:
        raise InputError(f"{subject} has {'too many' if count else 'no'} pages; give from 1 to {MAX_PAGES:,}.")


@dataclass(frozen=True)
class _PdfPage:
    file: bytes
    file_digest: str
    name: str
    index: int
    points: tuple[float, float]

    def picture(self, box: Box = WHOLE) -> Picture:
        """A crop is rendered afresh, and a small one larger than it is on the page."""
        sides = (self.points[0] * (box[2] - box[0]), self.points[1] * (box[3] - box[1]))
        scale = min(max(_PIXELS_A_POINT, _MIN_CROP_SIDE / max(sides)), _MAX_PAGE_SIDE / max(sides))
        width, height = (max(1, round(side * scale)) for side in sides)
        digest, render = (
            digest_of(self.file_digest, self.index, *map(float, box)),
            partial(self._render, box, scale, (width, height)),
        )
        return Picture(digest, (width, height), self.name, render, self.picture)

    def _render(self, box: Box, scale: float, size: tuple[int, int]) -> Image.Image:
        (width, height), (left, top, right, bottom) = self.points, box
        margins = (left * width, (1 - bottom) * height, (1 - right) * width, top * height)
        with _opened(self.file, self.name) as document:
            document.init_forms()  # or filled-in fields would be blank
            # The library rounds each margin up, which could leave a thin crop nothing.
            bitmap = document[self.index].render(scale, crop=[max(0, margin - 1 / scale) for margin in margins])
            with closing(bitmap):
                return bitmap.to_pil().convert("RGB").crop((0, 0, *size))


@contextmanager
def _opened(file: bytes, name: str) -> Iterator[Any]:
    import pypdfium2

    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(file)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if "password" in str(error):
            raise InputError(f"Document {name} is locked with a password; save a copy without one.") from None
        raise InputError(f"Document {name} is damaged ({first_line(error)}); replace the file.") from error

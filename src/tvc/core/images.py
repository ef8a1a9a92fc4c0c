"""Reading images as a person sees them: upright, in RGB, on white."""

import base64
import hashlib
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from tvc.core.errors import InputError, first_line

MAX_PIXELS = 128_000_000
MAX_FILE_BYTES = 512 * 2**20
# An allow-list, because Pillow hands some other formats (EPS) to external programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
LARGE_PIXELS, _LARGE_IMAGE = 16_000_000, threading.RLock()
_STRIP_PIXELS = 2**18  # each thread's heap keeps a few strips for good
_SUBFILE_TYPE = 254  # a TIFF's tag, whose lowest bit marks a thumbnail

# Smaller blocks come from a thread's own heap, which keeps them: each thread would hold on to its largest image.
Image.core.set_block_size(64 * 2**20)

Box = tuple[float, float, float, float]  # left, top, right and bottom, in fractions of an image
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class Picture:
    """An image that is known to decode. Pictures with equal pixels are equal.

    A file stays compressed until its pixels are needed, so that many problems can be open at once.
    """

    digest: str
    size: tuple[int, int]
    name: str = field(compare=False)
    content: bytes | Path | Image.Image | Callable[[], Image.Image] = field(compare=False, repr=False)
    redraw: "Callable[[Box], Picture] | None" = field(default=None, compare=False, repr=False)  # a part of a drawing

    def pixels(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        if callable(self.content):
            return self.content()
        return decode_pixels(read_file(self.content) if isinstance(self.content, Path) else self.content, self.name)

    def blank(self) -> "Picture":
        """A white picture of the same size: the control for what an image's tokens do by their mere presence."""
        return Picture(
            digest_of("blank", self.size), self.size, self.name, partial(Image.new, "RGB", self.size, "white")
        )

    def crop(self, box: Box) -> "Picture":
        """Whole pixels that cover the box."""
        if tuple(box) == WHOLE:
            return self
        if self.redraw:
            return self.redraw(box)
        (width, height), slack = self.size, 1e-6
        left, top = min(int(box[0] * width + slack), width - 1), min(int(box[1] * height + slack), height - 1)
        edges = (left, top, max(left + 1, ceil(box[2] * width - slack)), max(top + 1, ceil(box[3] * height - slack)))
        size = (edges[2] - left, edges[3] - top)
        return (
            self
            if size == self.size
            else Picture(digest_of(self.digest, edges), size, self.name, partial(self._cut, edges))
        )

    def _cut(self, edges: tuple[int, int, int, int]) -> Image.Image:
        return self.pixels().crop(edges)


def scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def digest_of(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


ImageSource = str | os.PathLike[str] | bytes | Image.Image | Picture


@contextmanager
def room_for(size: tuple[int, int]) -> Iterator[None]:
    """Large images are decoded one at a time, so that many requests at once cannot fill the memory."""
    with _LARGE_IMAGE if size[0] * size[1] > LARGE_PIXELS else nullcontext():
        yield


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """(its top row, a strip), so that a large image is read without a copy of the whole."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _by_strips(image: Image.Image, mode: str, change: Callable[[Image.Image], Image.Image]) -> Image.Image:
    changed = Image.new(mode, image.size)
    for top, strip in strips(image):
        changed.paste(change(strip), (0, top))
    return changed


def load_picture(
    source: ImageSource, name: str = "in memory", max_pixels: int = MAX_PIXELS, frame: int | None = None
) -> Picture:
    """Read a path, a file's bytes or a Pillow image, or raise `InputError`. `frame` picks a page of a TIFF."""
    if isinstance(source, Picture):
        return source
    content: bytes | Image.Image
    if isinstance(source, bytes | Image.Image):
        content = source
    elif isinstance(source, str | os.PathLike):
        name, content = repr(os.fspath(source)[:300]), read_file(source)
    else:
        raise InputError(f"An image must be a path, bytes or a Pillow image, not {type(source).__name__}.")
    with _decoded(content, name, max_pixels, frame) as pixels:
        digest = hashlib.sha256(repr(pixels.size).encode())
        for _, strip in strips(pixels):
            digest.update(strip.tobytes())
        kept = (
            pixels
            if not isinstance(content, bytes)
            else content
            if frame is None
            else partial(decode_pixels, content, name, frame)
        )
        return Picture(digest.hexdigest(), pixels.size, name, kept)


def read_file(source: str | os.PathLike[str]) -> bytes:
    name = os.fspath(source)[:300]
    if name.startswith(("http://", "https://")):
        raise InputError(f"Image {name!r} is a URL; download it and pass the file.")
    try:
        with Path(source).expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            content = b"" if size > MAX_FILE_BYTES else file.read(size or MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read image {name!r}: {cause}; check the path.") from error
    if max(size, len(content)) > MAX_FILE_BYTES:
        raise InputError(f"Image {name!r} is over the limit of {MAX_FILE_BYTES >> 20} MiB; scale it down.")
    return content


def page_frames(image: Image.Image, most: int) -> list[int]:
    """A TIFF's frames, without its thumbnails; no more than `most` + 1 of them."""
    frames = islice(enumerate(ImageSequence.Iterator(image)), 4 * most)
    pages = [index for index, frame in frames if not (index and frame.tag_v2.get(_SUBFILE_TYPE, 0) & 1)]  # type: ignore[attr-defined]
    image.seek(0)
    return pages[: most + 1]


def decode_pixels(content: bytes, name: str, frame: int | None = None) -> Image.Image:
    with _decoded(content, name, MAX_PIXELS, frame) as pixels:
        return pixels


@contextmanager
def _decoded(content: bytes | Image.Image, name: str, max_pixels: int, frame: int | None) -> Iterator[Image.Image]:
    """`max_pixels` is what earlier images have left of the limit, if they share it."""
    subject = f"Image {name} is" if max_pixels == MAX_PIXELS else f"With image {name}, the images are"
    too_large = InputError(f"{subject} over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = _opened(content, name, frame) if isinstance(content, bytes) else content
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if 0 in image.size:
            raise ValueError("it has no pixels")
        with room_for(image.size):
            image.load()
            image = image.copy() if image is content else image  # the caller's own must be left alone
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # damaged metadata costs no picture
                ImageOps.exif_transpose(image, in_place=True)
            yield _on_white(_eight_bit(image))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"Image {name} is not a readable image; use one of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders report damage with a dozen kinds of error
        raise InputError(f"Image {name} is damaged ({first_line(error)}); replace the file.") from error


def _opened(content: bytes, name: str, frame: int | None) -> Image.Image:
    if is_pdf(content):
        raise InputError(f"Image {name} is a PDF, but here it must be one picture; save its pages as images.")
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if frame is not None:
        image.seek(frame)
    elif image.format == "TIFF" and len(page_frames(image, 1)) > 1:
        raise InputError(f"Image {name} has several pages, but here it must be one picture; save each on its own.")
    elif image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False):  # MPO: a photo with previews
        raise InputError(f"Image {name} is an animation; save the frames that matter as images.")
    return image


def is_pdf(content: bytes) -> bool:
    return content[:1024].lstrip(b"\xef\xbb\xbf\0\t\r\n ").startswith(b"%PDF-")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep greys, which Pillow's own conversion would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image

    def values(strip: Image.Image) -> np.ndarray:
        return np.nan_to_num(np.asarray(strip, dtype=np.float32))

    by_strip = (values(strip) for _, strip in strips(image))
    extremes = [float(extreme) for own in by_strip for extreme in (own.min(), own.max())]
    darkest, brightest = min(*extremes, 0), max(extremes)
    white = next((level for level in (1, 255, 65535) if brightest <= level), brightest)
    scale = 255 / (white - darkest)
    return _by_strips(
        image, "L", lambda strip: Image.fromarray(np.rint((values(strip) - darkest) * scale).astype("u1"))
    )


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = _by_strips(
            image,
            "RGB",
            lambda strip: Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA")),
        )
    plain = image._new((image if image.mode == "RGB" else image.convert("RGB")).im)  # no copy, and no file behind it
    plain.info = {}
    return plain

"""Pictures and messages as a chat server takes them."""

import io
from collections.abc import Callable, Sequence

from PIL import Image

from tvc.core.images import Picture, data_url, decode_pixels
from tvc.core.storage import Record


def upload_url(content: bytes, name: str) -> str:
    """A file's pixels as we see them, for a server, which might drop its transparency or its orientation."""
    pixels, file = decode_pixels(content, name), Image.open(io.BytesIO(content))
    # A PNG's EXIF can follow its pixels, and asking for it would decode them again.
    may_turn = b"eXIf" in content if file.format == "PNG" else "exif" in file.info
    if file.format in ("PNG", "JPEG") and file.mode == "RGB" and not (may_turn or file.has_transparency_data):
        return data_url(Image.MIME[file.format], content)
    if file.format not in ("JPEG", "MPO"):
        return _png_url(pixels)
    # A photo would grow tenfold as a PNG. Its EXIF, which can tell where it was taken, stays here.
    pixels.save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return data_url("image/jpeg", buffer.getvalue())


def picture_url(picture: Picture) -> str:
    content = picture.content
    return upload_url(content, picture.name) if isinstance(content, bytes) else _png_url(picture.pixels())


def _png_url(pixels: Image.Image) -> str:
    pixels.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return data_url("image/png", buffer.getvalue())


def message(role: str, parts: Sequence[str | Picture], url: Callable[[Picture], str] = picture_url) -> Record:
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url(part)}}
        for part in filter(None, parts)
    ]
    return {"role": role, "content": parts[0] if len(parts) == 1 else content}

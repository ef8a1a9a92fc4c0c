import base64
import io
import struct
import zlib

import numpy as np
import pytest
from files import saved, strokes
from oracle import noise_image
from PIL import Image

from tvc import InputError
from tvc.core.images import load_picture
from tvc.engine.remote.uploads import upload_url


@pytest.mark.parametrize(
    "content",
    [
        saved(strokes("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        saved(strokes("LA", (0, 0), (0, 255))),
        saved(strokes("L", 9, 0), transparency=9),
        saved(strokes("L", 9, 0).convert("P"), "GIF", transparency=9, optimize=False),
        strokes("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)),
    ],
)
def test_transparency_becomes_white(content):
    assert load_picture(content) == load_picture(strokes("RGB", "white", "black"))


def test_exif_orientation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(noise_image(0, (60, 20)), "JPEG", exif=exif)
    upright = Image.fromarray(np.rot90(np.asarray(Image.open(io.BytesIO(content))), -1))
    picture = load_picture(content)
    assert picture == load_picture(upright) == load_picture(picture.pixels())
    assert picture.size == (20, 60)


def test_cmyk_becomes_rgb():
    pixels = load_picture(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")).pixels()
    assert pixels.getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=2)


def test_sixteen_bit_greys_are_scaled_not_clipped():
    content = saved(Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)))
    assert np.asarray(load_picture(content).pixels())[0, :, 0].tolist() == [0, 128, 255]


def test_the_callers_image_is_neither_changed_nor_followed():
    image = noise_image(0)
    image.info["note"] = "mine"
    picture = load_picture(image)
    image.paste("red", (0, 0, 50, 50))
    assert image.info == {"note": "mine"}
    assert picture.pixels().tobytes() == noise_image(0).tobytes()


@pytest.mark.parametrize("side", [12_000, 20_000])
def test_a_small_file_that_declares_a_huge_image_is_refused_from_its_header(side):
    content = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(InputError, match="128 megapixels"):
        load_picture(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.png", "'missing.png': No such file"),
        (".", "Is a directory"),
        ("https://example.invalid/a.png", "download it"),
        (b"", "not a readable image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a readable image"),
        (saved(noise_image(0), "JPEG")[:4000], "damaged"),
        (7, "not int"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_images_are_named(source, message):
    with pytest.raises(InputError, match=message):
        load_picture(source)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_photo_is_uploaded_upright_small_and_without_its_exif(orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "Camera"
    photo = saved(noise_image(0, (40, 20)).resize((400, 200)), "JPEG", exif=exif, quality=90)
    sent = base64.b64decode(upload_url(photo, "photo").partition(",")[2])
    assert len(sent) < 3 * len(photo) and b"Camera" not in sent
    difference = np.asarray(Image.open(io.BytesIO(sent)), float) - np.asarray(load_picture(photo).pixels())
    assert np.abs(difference).mean() < 2

"""Every kind of file that a problem's image may be."""

import pytest
from files import saved, strokes
from oracle import noise_image
from PIL import Image, ImageDraw, ImageStat
from servers import serving

import tvc
from tvc.core.documents import load_pages
from tvc.core.images import FORMATS, data_url, load_picture

MODES = {"PNG": "1 L LA P RGB RGBA I;16", "JPEG": "L RGB CMYK", "WEBP": "RGB RGBA", "GIF": "L P", "BMP": "1 L P RGB"}
MODES |= {"TIFF": "1 L LA P RGB RGBA CMYK I;16 I F", "AVIF": "RGB RGBA", "PPM": "1 L RGB"}
COLOURS = ["red", "lime", "blue"]


def pages_file(kind, count=3):
    first, *rest = (Image.new("RGB", (90, 120), COLOURS[index % 3]) for index in range(count))
    return saved(first, kind, save_all=True, append_images=rest)


def colours(pictures):
    means = [ImageStat.Stat(picture.pixels()).mean for picture in pictures]
    return [COLOURS[mean.index(max(mean))] for mean in means]


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind in FORMATS for mode in MODES[kind].split()])
def test_every_format_loads_from_a_file_in_each_mode(tmp_path, kind, mode):
    image = Image.new("L", (64, 32), 255)
    image.paste(0, (0, 0, 32, 32))
    image.convert(mode).save(tmp_path / "image", kind)
    pixels = load_picture(tmp_path / "image").pixels()
    assert max(pixels.getpixel((8, 16))) < 10 < 245 < min(pixels.getpixel((56, 16)))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_damaged_metadata_costs_no_picture(kind, exif):
    image = strokes("RGB", "white", "black")
    assert load_picture(saved(image, kind, exif=exif)) == load_picture(saved(image, kind))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_refused(kind):
    with pytest.raises(tvc.InputError, match="is an animation"):
        load_pages(pages_file(kind))


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_is_its_pages(kind):
    assert colours(load_pages(pages_file(kind))) == COLOURS
    with pytest.raises(tvc.InputError, match="here it must be one picture"):
        load_picture(pages_file(kind))


def test_a_folder_is_its_files_in_natural_order(tmp_path):
    for name, colour in zip(["p2.png", "P3.PNG", "p10.png"], COLOURS, strict=True):
        Image.new("RGB", (9, 9), colour).save(tmp_path / name)
    assert colours(load_pages(tmp_path)) == COLOURS
    (tmp_path / "notes.txt").touch()
    with pytest.raises(tvc.InputError, match="txt', which is no image"):
        load_pages(tmp_path)


def test_a_crop_of_a_pdf_is_rendered_afresh_where_its_box_says():
    page = Image.new("RGB", (600, 800), "lime")
    ImageDraw.Draw(page).rectangle((300, 80, 360, 160), "blue")
    crop = load_pages(saved(page, "PDF"))[0].crop((0.5, 0.1, 0.6, 0.2))
    assert crop.size == crop.pixels().size == (768, 1024)
    assert ImageStat.Stat(crop.pixels()).mean[2] > 235


def test_a_pdf_that_is_damaged_locked_or_too_long_is_refused(monkeypatch):
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(" + b"o" * 32 + b")/U(" + b"u" * 32 + b")>>/Root"
    for content, cause in ((pages_file("PDF")[:300], "damaged"), (pages_file("PDF").replace(b"/Root", lock), "locked")):
        with pytest.raises(tvc.InputError, match=cause):
            load_pages(content)
    monkeypatch.setattr("tvc.core.documents.MAX_PAGES", 2)
    for kind in ("PDF", "TIFF"):
        with pytest.raises(tvc.InputError, match="too many pages"):
            load_pages(pages_file(kind))


def test_pages_take_their_documents_place_in_a_conversation():
    history = [tvc.Turn("user", "A B", 1, (2,)), tvc.Turn("assistant", "Yes.")]
    problem = tvc.Problem("Why?", [pages_file("TIFF"), noise_image(0)], history).loaded()
    assert (len(problem.images), problem.history[0]) == (4, tvc.Turn("user", "A B", 3, (2, 2, 2)))


def test_a_server_takes_a_pdf_as_a_file(qwen):
    file = {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": data_url("application/pdf", pdf := pages_file("PDF"))},
    }
    messages, settings = (
        [{"role": "user", "content": [file, {"type": "text", "text": "Why?"}]}],
        {"max_image_tokens": 12},
    )
    with serving(qwen) as client:
        reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=9, extra_body=settings)
    trace = qwen.ask(pdf, "Why?", max_new_tokens=9, **settings)
    assert (reply.choices[0].message.content, reply.usage.image_tokens) == (trace.text, trace.image_tokens)

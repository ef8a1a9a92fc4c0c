"""Draw the chart that `make demo` asks about. Its numbers are made up."""

import sys

from PIL import Image, ImageDraw, ImageFont

SALES = {"Apples": 42, "Pears": 27, "Plums": 65, "Figs": 18}
COLOURS = ["#4c78a8", "#f58518", "#54a24b", "#e45756"]


def draw_chart() -> Image.Image:
    image = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(24)
    draw.text((256, 36), "Fruit sold in May (tonnes)", "black", ImageFont.load_default(30), anchor="mm")
    for index, ((fruit, tonnes), colour) in enumerate(zip(SALES.items(), COLOURS, strict=True)):
        centre, top = 91 + 110 * index, 450 - 5 * tonnes
        draw.rectangle((centre - 38, top, centre + 38, 450), colour)
        draw.text((centre, top - 18), str(tonnes), "black", font, anchor="mm")
        draw.text((centre, 474), fruit, "black", font, anchor="mm")
    draw.line((30, 450, 482, 450), "black", 2)
    return image


if __name__ == "__main__":
    draw_chart().save(sys.argv[1], optimize=True)

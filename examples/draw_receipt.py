"""Draw the receipt that `make demo` asks about. The shop and its numbers are made up."""

import sys
from random import Random

from PIL import Image, ImageDraw, ImageFont

GOODS = "Apples Pears Plums Figs Bread Butter Milk Rice Lentils Tea Coffee Honey Oats Eggs Onions Leeks".split()  # noqa: SIM905


def draw_receipt(seed: int = 0) -> tuple[Image.Image, str]:
    """The picture and its total."""
    chance, image = Random(seed), Image.new("L", (900, 2600), "white")
    prices = [(f"{chance.randint(1, 4)} x {chance.choice(GOODS)}", chance.randint(40, 990) / 100) for _ in range(40)]
    total = f"{sum(price for _, price in prices):.2f}"
    lines = [("CORNER GROCERY", ""), ("Date", f"{chance.randint(13, 28)}/05/2026"), ("", "")]
    lines += [(name, f"{price:.2f}") for name, price in prices]
    lines += [("", ""), ("TOTAL", total), ("", ""), ("Thank you. Please come again.", "")]
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(30)
    for index, (left, right) in enumerate(lines):
        draw.text((120, 100 + 50 * index), left, "black", font)
        draw.text((780, 100 + 50 * index), right, "black", font, anchor="ra")
    return image, total


if __name__ == "__main__":
    draw_receipt()[0].save(sys.argv[1], optimize=True)

"""Draw the receipts in `receipts/`, and write their questions. The shop and its numbers are made up."""

import csv
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFont

GOODS = "Apples Pears Plums Figs Bread Butter Milk Rice Lentils Tea Coffee Honey Oats Eggs Onions Leeks".split()  # noqa: SIM905
COUNT = 12


def draw_receipt(seed: int) -> tuple[Image.Image, dict[str, str]]:
    """The picture, and the answer to each question about it."""
    chance, image = Random(seed), Image.new("L", (900, 2600), "white")
    prices = [(f"{chance.randint(1, 4)} x {chance.choice(GOODS)}", chance.randint(40, 990) / 100) for _ in range(40)]
    total, date = f"{sum(price for _, price in prices):.2f}", f"{chance.randint(13, 28)}/05/2026"
    lines = [("CORNER GROCERY", ""), ("Date", date), ("", "")]
    lines += [(name, f"{price:.2f}") for name, price in prices]
    lines += [("", ""), ("TOTAL", total), ("", ""), ("Thank you. Please come again.", "")]
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(30)
    for index, (left, right) in enumerate(lines):
        draw.text((120, 100 + 50 * index), left, "black", font)
        draw.text((780, 100 + 50 * index), right, "black", font, anchor="ra")
    return image.quantize(4), {"total": total, "date": date}


if __name__ == "__main__":
    (folder := Path(__file__).with_name("receipts")).mkdir(exist_ok=True)
    with (folder / "problems.csv").open("w", newline="") as file:
        (table := csv.writer(file, lineterminator="\n")).writerow(["question", "image", "answer", "field"])
        for number in range(1, COUNT + 1):
            picture, answers = draw_receipt(number - 1)
            picture.save(folder / f"{number}.png", optimize=True)
            for field, answer in answers.items():
                table.writerow([f"What is the {field}? Give a very brief answer.", f"{number}.png", answer, field])

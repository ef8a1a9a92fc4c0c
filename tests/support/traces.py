"""Small training sets."""

import json

from oracle import noise_image
from safetensors.torch import load_file

QUESTION = "What is shown?"
BRIDGE = "Let me see the image again:"
RESPONSE = "The bar is tall. Wait, it is not clear. The answer is 5."


def rows(folder, count, images=None, extra=()):
    """A file of traces of unequal lengths. The fourth has no image."""
    records = []
    for index in range(count):
        image = folder / f"{index % (images or count)}.png"
        if not image.exists():
            noise_image(index).save(image)
        records.append(
            {
                "format_version": 1,
                "question": QUESTION,
                "images": [] if index == 3 and not images else [image.name],
                "response": RESPONSE + " So it is." * (index % 5),
                "looks": [{"text_offset": 16, "caption": "A chart."}],
            }
        )
    (folder / "traces.jsonl").write_text("".join(json.dumps(record) + "\n" for record in [*records, *extra]))
    return folder / "traces.jsonl"


def weights_of(folder):
    return load_file(folder / "model.safetensors")

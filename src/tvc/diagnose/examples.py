"""Single chains for the report: the text shaded by its dependence on the image, and heat maps over the picture."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tvc.core.errors import InputError
from tvc.core.storage import Record
from tvc.core.thumbnails import image_uri
from tvc.core.trace import Look, Segment, Trace
from tvc.data.items import Item
from tvc.diagnose.heat import HEAT_SIDE, overlay
from tvc.diagnose.reliance import windows_at
from tvc.models.chat import Chat


def pack_heat(heat: np.ndarray) -> str:
    """One byte a cell, as hexadecimal. A chain's maps share one scale, so that fading shows."""
    return np.rint(255 * heat / max(heat.max(), 1e-30)).astype(np.uint8).tobytes().hex()


def example(item: Item, record: Record, chat: Chat, moments: Sequence[int], file_stem: Path) -> Record:
    trace = Trace.from_record(record["trace"])
    pieces = _pieces(trace, record["dependence"], chat)
    words = [piece["text"] for piece in pieces if "dependence" in piece]
    maps = []
    with suppress(InputError):  # a file that has gone since its problem ran
        images = [picture.pixels() for picture in item.problem(None).pictures()]
        heat = np.frombuffer(bytes.fromhex(record["heat"]), np.uint8).reshape(len(moments), -1, HEAT_SIDE, HEAT_SIDE)
        for moment, window, layers in zip(moments, windows_at(moments, len(words)), heat, strict=True):
            overlays = [overlay(image, layer / 255) for image, layer in zip(images, layers, strict=True)]
            for number, image in enumerate(overlays, 1):
                image.save(f"{file_stem}-image{number}-at{moment}.png")
            share = float(np.mean(record["attention"][window.start : window.stop]))
            text = "".join(words[window.start : window.stop])
            maps.append({"moment": moment, "images": list(map(image_uri, overlays)), "share": share, "text": text})
    return {
        "id": item.id,
        "question": item.question,
        "gold": " or ".join(item.key.golds),
        "pieces": pieces,
        "maps": maps,
    }


def _pieces(trace: Trace, dependence: list[float], chat: Chat) -> list[Record]:
    pieces, values = [], iter(dependence)
    for part in trace.parts:
        if isinstance(part, Segment):
            decode = chat.decoder()
            pieces += [{"text": decode(token), "dependence": next(values)} for token in part.ids]
        else:
            pieces.append({"text": part.text, "look": part if isinstance(part, Look) else None})
    return pieces

"""Each problem as a report shows it: its pictures, and every reply with the places that it looked at."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from tvc.core.errors import InputError
from tvc.core.images import WHOLE, Picture
from tvc.core.storage import Journal, Record
from tvc.core.thumbnails import image_uri
from tvc.data.problems import ProblemSet
from tvc.runs.report.html import cut_at_looks

_FIRST_PAGES = 4  # and all that a look showed


def read_cases(folder: Path, problems: ProblemSet) -> Iterator[Record]:
    """From `results.jsonl`, which is in the problems' order."""
    items, thumbnail = iter(problems), lru_cache(16)(lambda picture: image_uri(picture.pixels()))
    records = (record for _, record in Journal(folder / "results.jsonl"))
    for identifier, own in groupby(records, lambda record: record["id"]):
        replies, item = list(map(_reply, own)), next((each for each in items if each.id == identifier), None)
        pictures: Sequence[Picture] = ()
        with suppress(InputError):  # a file that has gone since its problem ran
            pictures = item.problem(None).pictures() if item else ()
        looked_at = {image for reply in replies for image in reply["crops"]}
        gold = replies[0].get("objects") or replies[0]["gold"]
        yield {
            "id": identifier,
            "question": replies[0]["question"],
            "gold": gold if isinstance(gold, str) else ("; ".join(gold)),
            "replies": replies,
            "pictures": {
                index: {"uri": thumbnail(picture), "width": picture.size[0], "height": picture.size[1]}
                for index, picture in enumerate(pictures)
                if index < _FIRST_PAGES or index in looked_at
            },
        }


def _reply(record: Record) -> Record:
    """A result, with its text cut at each look, and its crops' boxes by picture."""
    crops: dict[int, list[list[float]]] = {}
    for view in (view for look in record["looks"] for view in look["views"] if tuple(view["box"]) != WHOLE):
        crops.setdefault(view["image"], []).append(view["box"])
    # A look's offset is where its image stands, after its bridge.
    offsets = [look["text_offset"] for look in record["looks"]]
    segments = [
        (*(text.rpartition(look["bridge"])[:2] if look and look["bridge"] else (text, "")), look)
        for text, look in cut_at_looks(record["response"], record["looks"], offsets)
    ]
    return record | {"crops": crops, "segments": segments}

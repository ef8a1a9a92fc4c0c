"""Decoding the images of many examples, ahead of their use."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from more_itertools import chunked

from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.images import Picture, load_picture
from tvc.core.problem import Problem
from tvc.data.examples import BadExample, Example

_WINDOW = 256


class Checked(NamedTuple):
    id: str
    example: Example | BadExample
    pictures: tuple[Picture, ...] | InputError


def with_pictures(rows: Iterable[tuple[str, Example | BadExample]], documents: bool = False) -> Iterator[list[Checked]]:
    """Window by window. Decoding is the only proof that an image can be trained on, and runs one window ahead.

    With `documents`, a question's image may have several pages.
    """

    @lru_cache(maxsize=65_536)
    def on_disk(path: Path) -> Picture:
        return replace(load_picture(path), content=path.absolute())

    def pages(image: Path | bytes, may_be_document: bool) -> list[Picture]:
        try:
            return [on_disk(image) if isinstance(image, Path) else load_picture(image)]
        except InputError:
            if not may_be_document:
                raise
            return load_pages(image)

    def check(row: tuple[str, Example | BadExample]) -> Checked:
        if isinstance(example := row[1], BadExample):
            return Checked(*row, example)
        try:
            earlier = sum(turn.images for turn in example.history)
            found = [pages(each, documents and index >= earlier) for index, each in enumerate(example.images)]
            if example.image_offsets:  # a document's pages all stand in its place
                asked = Problem(example.question, example.images, example.history, example.image_offsets)
                example = replace(example, image_offsets=asked.loaded(found).image_offsets)
            return Checked(row[0], example, tuple(chain.from_iterable(found)))
        except InputError as error:
            return Checked(*row, error)

    with ThreadPoolExecutor() as pool:
        for ready, _ in pairwise(pool.map(check, window) for window in chain(chunked(rows, _WINDOW), [[]])):
            yield list(ready)

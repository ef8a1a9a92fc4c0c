"""Decoding the images of many examples, ahead of their use."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from more_itertools import chunked

from tvc.core.errors import InputError
from tvc.core.images import Picture, load_picture
from tvc.core.problem import Problem
from tvc.data.examples import BadExample, Example

_WINDOW = 256


class Checked(NamedTuple):
    id: str
    example: Example | BadExample
    pictures: tuple[Picture, ...] | InputError
    has_documents: bool = False


def with_pictures(rows: Iterable[tuple[str, Example | BadExample]]) -> Iterator[list[Checked]]:
    """Window by window. Decoding is the only proof that an image can be trained on, and runs one window ahead."""

    @lru_cache(maxsize=65_536)
    def on_disk(path: Path) -> Picture:
        return replace(load_picture(path), content=path.absolute())

    def check(row: tuple[str, Example | BadExample]) -> Checked:
        name, example = row
        if isinstance(example, BadExample):
            return Checked(name, example, example)
        with suppress(InputError):
            pictures = (on_disk(each) if isinstance(each, Path) else load_picture(each) for each in example.images)
            return Checked(name, example, tuple(pictures))
        try:  # a document's pages all stand in its place
            paged = Problem(example.question, example.images, example.history, example.image_offsets).loaded()
        except InputError as error:
            return Checked(name, example, error)
        example = replace(example, history=paged.history, image_offsets=paged.image_offsets)
        return Checked(name, example, paged.pictures(), has_documents=True)

    with ThreadPoolExecutor() as pool:
        for ready, _ in pairwise(pool.map(check, window) for window in chain(chunked(rows, _WINDOW), [[]])):
            yield list(ready)

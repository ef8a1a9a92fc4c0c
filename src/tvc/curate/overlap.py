"""Whether a training example is also in an evaluation set."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from tvc.core.images import Picture
from tvc.data.problems import ProblemSet
from tvc.data.source import DataOptions

# A question this long identifies its problem. A shorter one ("What is x?") goes with many images.
_TELLING_WORDS = 20
_OPENING_WORDS = 8
_SIDE, _GREY_LEVELS = 64, 12  # rescaling and recompression move no pixel of such a thumbnail further


def _thumbnail(picture: Picture) -> np.ndarray:
    return np.asarray(picture.pixels().convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def _outline(thumbnail: np.ndarray) -> np.ndarray:
    return thumbnail.reshape(4, _SIDE // 4, 4, _SIDE // 4).mean((1, 3)).ravel()


def _words(text: str) -> list[str]:
    return re.findall(r"[\u3400-\u9fff]|[^\W_]+", re.sub(r"<image_?\d*>", "", text.casefold()))


class Overlap:
    """An example overlaps if it shows the same picture, at any size, or holds a long question within other words."""

    def __init__(self, evaluation_sets: Iterable[str]) -> None:
        thumbnails: dict[str, np.ndarray] = {}
        self._questions: dict[tuple[str, ...], list[list[str]]] = {}
        self._text_only: set[str] = set()
        for name in evaluation_sets:
            for item in ProblemSet(name, DataOptions(), needs_gold=False, needs_images=False):
                thumbnails |= {
                    each.digest: _thumbnail(each)
                    for each in item.problem(None).pictures()
                    if each.digest not in thumbnails
                }
                words = _words(item.key.question)
                if len(words) >= _TELLING_WORDS:
                    self._questions.setdefault(tuple(words[:_OPENING_WORDS]), []).append(words)
                elif not item.images:
                    self._text_only.add(" ".join(words))
        self._thumbnails = list(thumbnails.values())
        self._index = KDTree(list(map(_outline, self._thumbnails))) if thumbnails else None
        self._is_known = lru_cache(maxsize=4096)(self._compare)

    def _compare(self, picture: Picture) -> bool:
        """Every part must agree, so that two charts of one style, which differ in few places, are told apart."""
        assert self._index
        own = _thumbnail(picture)
        near = self._index.query_ball_point(_outline(own), _GREY_LEVELS / 2, p=np.inf)
        return any(np.abs(self._thumbnails[index].astype(int) - own).max() <= _GREY_LEVELS for index in near)

    def includes(self, question: str, pictures: Sequence[Picture]) -> bool:
        if self._index and any(map(self._is_known, pictures)):
            return True
        words = _words(question) if self._questions or self._text_only else []
        return (not pictures and " ".join(words) in self._text_only) or any(
            words[start : start + len(known)] == known
            for start in range(len(words))
            for known in self._questions.get(tuple(words[start : start + _OPENING_WORDS]), ())
        )

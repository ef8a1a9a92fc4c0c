"""Whether a training example is also in an evaluation set."""

import re
from collections.abc import Iterable, Sequence

from tvc.data.problems import ProblemSet
from tvc.data.source import DataOptions

# A question this long identifies its problem. A shorter one ("What is x?") goes with many images.
_TELLING_WORDS = 20
_OPENING_WORDS = 8


def _words(text: str) -> list[str]:
    return re.findall(r"[\u3400-\u9fff]|[^\W_]+", re.sub(r"<image_?\d*>", "", text.casefold()))


class Overlap:
    """An example overlaps if it shows the same pixels, or holds a long question, whatever instructions surround it."""

    def __init__(self, evaluation_sets: Iterable[str]) -> None:
        self._digests: set[str] = set()
        self._questions: dict[tuple[str, ...], list[list[str]]] = {}
        self._text_only: set[str] = set()
        for name in evaluation_sets:
            for item in ProblemSet(name, DataOptions(), needs_gold=False, needs_images=False):
                self._digests.update(picture.digest for picture in item.problem(None).pictures())
                words = _words(item.key.question)
                if len(words) >= _TELLING_WORDS:
                    self._questions.setdefault(tuple(words[:_OPENING_WORDS]), []).append(words)
                elif not item.images:
                    self._text_only.add(" ".join(words))

    def includes(self, question: str, digests: Sequence[str]) -> bool:
        if not self._digests.isdisjoint(digests):
            return True
        words = _words(question) if self._questions or self._text_only else []
        return (not digests and " ".join(words) in self._text_only) or any(
            words[start : start + len(known)] == known
            for start in range(len(words))
            for known in self._questions.get(tuple(words[start : start + _OPENING_WORDS]), ())
        )

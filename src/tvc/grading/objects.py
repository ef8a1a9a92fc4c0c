"""Which objects a description names: those that are in the picture, and those that it invents."""

import re
from functools import lru_cache

from tvc.grading.key import AnswerKey, Verdict

_OTHER_WORDS = {
    "person": "people man men woman women boy girl child children player",
    "mouse": "mice",
    "tv": "television",
    "couch": "sofa",
    "airplane": "plane aircraft",
    "dining table": "table",
}


def grade_objects(reply: str, key: AnswerKey) -> Verdict:
    """The score is the share of the picture's objects that are named."""
    known = tuple(sorted({*key.objects, *key.other_objects}, key=lambda name: (-len(name), name)))
    named = {known[match.lastindex - 1] for match in _mentions(known).finditer(reply) if match.lastindex}
    return Verdict(", ".join(sorted(named)), len(named.intersection(key.objects)) / max(1, len(key.objects)))


def count_objects(verdict: Verdict, key: AnswerKey) -> tuple[int, int]:
    """(true, invented)."""
    named = set(filter(None, (verdict.extracted or "").split(", ")))
    return len(named.intersection(key.objects)), len(named.difference(key.objects))


@lru_cache(maxsize=16)
def _mentions(known: tuple[str, ...]) -> re.Pattern[str]:
    """Longer names come first, so that a hot dog is no dog. A word that is itself a name is no other's synonym."""
    forms = (
        [name, re.sub("y$", "ies", name), re.sub("fe?$", "ves", name)]
        + [word for word in _OTHER_WORDS.get(name, "").split() if word not in known]
        for name in known
    )
    groups = "|".join(f"({'|'.join(map(re.escape, dict.fromkeys(words)))})" for words in forms)
    return re.compile(rf"\b(?:{groups})(?:e?s)?\b", re.IGNORECASE)

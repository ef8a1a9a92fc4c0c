"""Which objects a description names: those that are in the picture, and those that it invents."""

import re
from functools import lru_cache

from tvc.grading.key import AnswerKey, Verdict

_OTHER_WORDS = {
    "person": "people|m[ae]n|wom[ae]n|boy|girl|child|children|player",
    "knife": "knives",
    "mouse": "mice",
    "tv": "television",
    "couch": "sofa",
    "airplane": "plane|aircraft",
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
    """Longer names come first, so that a hot dog is no dog."""
    forms = ("|".join(filter(None, (re.escape(name), _OTHER_WORDS.get(name)))) for name in known)
    return re.compile(rf"\b(?:{'|'.join(f'({form})' for form in forms)})(?:e?s)?\b", re.IGNORECASE)

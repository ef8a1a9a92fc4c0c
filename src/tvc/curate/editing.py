"""Edits to a chain's text: pruning its reflection markers, and choosing where it looks back."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from tvc.core.answers import ANSWER_MARKER
from tvc.core.sentences import between_sentences, open_block
from tvc.core.thinking import end_of_thinking
from tvc.policy.triggers import REFLECTION_MARKER

# Markers that a sentence can lose and still be one.
_INTERJECTION = re.compile(
    r"(?:(?:but|oh|no|okay|ok),? )?(?:wait(?: a (?:second|minute|moment))?|hmm+|alternatively|actually|hold on"
    r"|on second thought)(?:[,.!:…]+ *| +[-–—] +)|(?:等等|等一下)[，。！]",
    re.IGNORECASE,
)
# A word to capitalise, and not a variable as in "dx = 2".
_PLAIN_OPENING = re.compile(r"(?:[a-z]{3,}|[ai]|an|as|at|by|do|if|in|is|it|my|no|on|so|to|we)(?:[',]| [a-zA-Z]{2})")
_LEAD_IN = re.compile(r"[.!?。！？]?[\s*_#>-]*")
# After full stops, and between paragraphs, where what follows starts like a sentence.
_OPENER = r"[^\W\d_a-zß-öø-ÿα-ωа-я]"
_BREAK = re.compile(
    rf"[.!?][\"'”’)*_]*(?=\s+(?:[*#>-]+ ?|\d+\. )*{_OPENER})|[。！？]|(?<=\S)(?=\n\s*\n[*# ]*{_OPENER})"
)
_REACH = 0.3  # of the segment between two looks: how far a look moves to meet a reflection point
_ANSWER_REACH_CHARACTERS = 300


def prune_reflections(text: str, cap: int) -> tuple[str, list[tuple[int, int]]] | None:
    """The text with at most `cap` markers, and the spans taken out. None if that would take more than interjections.

    The first markers stay. "Wait, the sum is 7." becomes "The sum is 7."
    """
    starts = [_LEAD_IN.match(text, marker.start()).end() for marker in REFLECTION_MARKER.finditer(text)]  # type: ignore[union-attr]
    excess = len(starts) - cap
    spans: list[tuple[int, int]] = []
    for start in reversed(starts):
        if len(spans) >= excess:
            break
        end = start
        while interjection := _INTERJECTION.match(text, end):
            end = interjection.end()
        end = min(end, spans[-1][0]) if spans else end
        whole_sentence = text[start:end].rstrip().endswith((".", "!", "。", "！")) or (spans and end == spans[-1][0])
        still_reflects = not whole_sentence and REFLECTION_MARKER.match(f". {text[end : end + 40]}")
        if end > start and not still_reflects and not open_block(text[:start]):
            spans.append((start, end))
    if len(spans) < excess:
        return None
    for start, end in spans:
        opens_with_a_word = _PLAIN_OPENING.match(text, end)
        text = text[:start] + (text[end].upper() + text[end + 1 :] if opens_with_a_word else text[end:])
    return None if spans and len(REFLECTION_MARKER.findall(text)) > cap else (text, spans[::-1])


def look_offsets(text: str, count: int) -> list[int]:
    """Evenly spaced: the reflection point nearest each target or, if none is near, the nearest end of a sentence."""
    stop = _end_of_reasoning(text)
    breaks = [match.end() for match in _BREAK.finditer(text, 0, stop)]
    reflections = [at for at in breaks if REFLECTION_MARKER.match(f".{text[at : at + 60]}")]
    chosen: list[int] = []
    for index in range(count):
        target, reach = stop * (index + 1) / (count + 1), _REACH * 2 * stop / (count + 1)
        near = (at for at in _nearest_first(reflections, target) if abs(at - target) <= reach)
        for candidates in (near, _nearest_first(breaks, target)):
            if offset := next((at for at in candidates if at not in chosen and _is_between_sentences(text, at)), None):
                chosen.append(offset)
                break
    return sorted(chosen)


def _end_of_reasoning(text: str) -> int:
    """Where thinking ends, or the final answer is first announced."""
    if (end := end_of_thinking(text)) is not None:
        return end
    closing = ANSWER_MARKER.finditer(text, max(0, len(text) - 4 * _ANSWER_REACH_CHARACTERS))
    starts = [marker.start() for marker in closing] or [len(text)]
    return next(start for start in starts if starts[-1] - start <= _ANSWER_REACH_CHARACTERS)


def _nearest_first(offsets: list[int], target: float) -> Iterator[int]:
    middle = bisect_left(offsets, target)
    return iter(sorted(offsets[max(0, middle - 200) : middle + 200], key=lambda offset: abs(offset - target)))


def _is_between_sentences(text: str, offset: int) -> bool:
    before, following = text[:offset], text[offset : offset + 2]
    return between_sentences(before, following) or (following == "\n\n" and between_sentences(before + following, "A"))

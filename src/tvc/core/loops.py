"""Telling an endless repetition from a long table."""

import re
from collections.abc import Callable, Sequence

MAX_PERIOD_TOKENS = 2048
_CHECK_EVERY_TOKENS = 16
_ANCHOR_TOKENS = 32
_TEXT_STEP_CHARACTERS, _TEXT_ANCHOR_CHARACTERS, _TEXT_REACH_CHARACTERS = 200, 64, 48_000
_WORD = re.compile(r"\s?(?:[a-zA-Z]{1,12}|\S)|\s")
_SENTENCE_END = re.compile(r"[.!?]\s|[。！？]")
_LIST_ITEM = re.compile(r"\W*(?:[Ss]tep )?\d+[.):]\W+((?:\S+ +){3}.+)")
_LIST_ITEMS, _LIST_PERIODS = 64, range(1, 9)
_TABLE = re.compile(r"[|&\t]|</t[dr]>")


def is_looping[Token: (int, str)](ids: Sequence[Token], decode: Callable[[Sequence[Token]], str]) -> bool:
    """Whether `ids` end in exact copies of one passage. Call it after each token; it looks every 16th time.

    Sentences loop at 4 copies over at least 128 tokens. Anything else may be rows of equal data, and needs 64
    copies over at least 256 tokens, or 4 copies over 4,096. From 1,024 tokens on, a list's numbers are ignored.
    """
    if len(ids) % _CHECK_EVERY_TOKENS or len(ids) < 128:
        return False
    if len(ids) >= 1024 and not len(ids) % 256 and _only_counts(decode(ids[-2 * MAX_PERIOD_TOKENS :])):
        return True
    # As a string, one character a token, searching and comparing run at the speed of C.
    tail = "".join([chr(hash(token) % 0x110000) for token in ids[-(MAX_PERIOD_TOKENS + _ANCHOR_TOKENS) :]])
    anchor, end = tail[-_ANCHOR_TOKENS:], len(tail) - 1

    def repeats(period: int, span: int) -> bool:
        return span <= len(ids) and ids[-span:-period] == ids[period - span :]

    while (found := tail.rfind(anchor, 0, end)) >= 0:
        period = len(tail) - _ANCHOR_TOKENS - found
        if repeats(period, max(4 * period, 128)):
            sequence = decode(ids[-2 * period :])
            if _SENTENCE_END.search(sequence) and not _TABLE.search(sequence):
                return True
            if repeats(period, max(4 * period, min(max(64 * period, 256), 4096))):
                return True
        end = found + _ANCHOR_TOKENS - 1
    return False


def text_loops(text: str) -> bool:
    """Whether a finished text got stuck, at its end or for a long way before it. Words stand in for tokens."""
    for end in range(len(text), 0, -_TEXT_STEP_CHARACTERS):
        # Most places are passed by at once: in a loop, the text equals itself moved back to its last occurrence.
        anchor = text[max(0, end - _TEXT_ANCHOR_CHARACTERS) : end]
        period = end - len(anchor) - text.rfind(anchor, max(0, end - _TEXT_REACH_CHARACTERS), end - 1)
        if 4 * period > end or text[end - 4 * period : end - period] != text[end - 3 * period : end]:
            continue
        words = _WORD.findall(text, max(0, end - _TEXT_REACH_CHARACTERS), end)[:-1]  # the last may be cut short
        if is_looping(words[len(words) % _CHECK_EVERY_TOKENS :], "".join):
            return True
    return _only_counts(text[-_TEXT_REACH_CHARACTERS:])


def _only_counts(text: str) -> bool:
    """Whether it ends in a long numbered list whose few sentences take turns."""
    lines = [line for line in text.split("\n")[:-1] if line.strip()][-_LIST_ITEMS:]
    items = [item[1] for item in map(_LIST_ITEM.fullmatch, lines) if item and not _TABLE.search(item[1])]
    return len(items) == _LIST_ITEMS and any(items[period:] == items[:-period] for period in _LIST_PERIODS)

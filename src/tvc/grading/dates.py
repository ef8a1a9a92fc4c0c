"""Dates, compared as days. 04/06/16 can be three, so some comparisons stay undecided."""

import re
from contextlib import suppress
from datetime import date, timedelta
from functools import lru_cache

from dateutil.parser import parse

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:(?:19|20)\d\d|\d\d)"
DATE = re.compile(
    rf"(?<![\w/.-])(?:(?:19|20)\d\d(?P<a>[-/.])\d\d?(?P=a)\d\d?|\d\d?(?P<b>[-/.])\d\d?(?P=b){_YEAR}"
    rf"|{_DAY}(?: of)?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}|{_MONTH}[-/ ]?{_DAY},?[-/ ]{_YEAR})(?![\d/-]|\.\d)",
    re.IGNORECASE,
)
_SERIAL, _SERIAL_ZERO = re.compile(r"[2-5]\d{4}(?:\.0)?"), date(1899, 12, 30)  # how a spreadsheet counts days


def is_date(gold: str, reply: str) -> bool:
    """20180428 is a number, unless the reply takes it for a date. So is 43218, unless the reply names that very day."""
    if _SERIAL.fullmatch(gold):
        return any(_readings(gold)[0] in _readings(match[0]) for match in DATE.finditer(reply))
    return bool(DATE.fullmatch(gold) or (re.fullmatch(r"(?:19|20)\d{6}", gold) and DATE.search(reply)))


def same_date(gold: str, reply: str) -> bool | None:
    """`gold` is a date, and `reply` any text."""
    found = {match[0] for match in DATE.finditer(reply)}
    if len(found) != 1:
        return None
    expected, given = _readings(gold), _readings(found.pop())
    # Two dates that are written alike are in the same order, whichever that is.
    if expected[0] and expected[:2] == given[:2]:
        return True
    return False if set(expected).isdisjoint(given) else None


@lru_cache(maxsize=4096)
def _readings(text: str) -> tuple[date | None, ...]:
    """With the day first, the month first and the year first."""
    if _SERIAL.fullmatch(text):
        text = (_SERIAL_ZERO + timedelta(int(float(text)))).isoformat()
    is_iso = bool(re.match(r"\d{4}", text))
    readings: list[date | None] = []
    for order in ({"dayfirst": not is_iso}, {}, {"yearfirst": True}):
        readings.append(None)
        with suppress(ValueError, OverflowError):
            readings[-1] = parse(re.sub(r"(?<=\d)\.", "/", text), **order).date()
    return tuple(readings)

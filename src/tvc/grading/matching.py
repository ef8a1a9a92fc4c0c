"""Whether two answers are the same: True, False, or None where rules cannot tell."""

import math
import re
from fractions import Fraction

from tvc.grading import arithmetic, symbolic
from tvc.grading.dates import is_date, same_date
from tvc.grading.key import AnswerKey
from tvc.grading.values import CURRENCY, DECIMAL_COMMA, MULTIPLES, SCALES, Value, is_prose, plain_words, read_value

_MAX_EXPRESSION_CHARACTERS = 400
_EXACT_IN_A_FLOAT = 1e9  # larger numbers that differ by one would pass for equal
_YEAR = re.compile(r"(?:1[5-9]|20)\d\d")
_ASKS_WHEN = re.compile(r"(?i)\b(?:(?:what|which)\b.{0,30}\byear|when)\b|^year$")
# Ranges, dates, times and acronyms name things. As mathematics, 25-34 would equal 35-44, and USA would equal AUS.
_NAME = re.compile(r"\d[\d.]* ?- ?\d[\d.]*|\d+([-/.])\d+\1\d+|\d{1,2}:[0-5]\d|[A-Za-z]{2,}")
_CAPITALS = re.compile(r"[A-Z]{3}\W* \W*[A-Z]{2}")  # a name, as on a receipt
_PADDED = re.compile(r"0\d{3,}")
IDENTIFIER = re.compile(rf"{_PADDED.pattern}|(?=.*\d{{4}})(?=.*[A-Z]{{2}}|.*\d{{5}}-)(?!{CURRENCY})[A-Z0-9][A-Z0-9/-]*")
_END = r"((?:[^<>,=\\]|\\(?![lg]e|in\b|cup))+?)"
_INTERVAL = re.compile(rf"(?:[a-z] ?(?:\\in|∈) ?)?([(\[]){_END},{_END}([)\]])")
_INEQUALITY = re.compile(rf"(?:{_END} ?(<|\\leq?) ?)?\b[a-z] ?(<|\\leq?|>|\\geq?)(?![a-z]){_END}")
_YES_NO = {"yes": True, "true": True, "no": False, "false": False}


def same_answer(gold_text: str, reply_text: str, key: AnswerKey) -> bool | None:
    gold, reply = read_value(gold_text), read_value(reply_text)
    if _squeezed(gold.whole) == _squeezed(reply.whole):
        return True
    if key.metric == "relaxed":
        return _published_relaxed(gold, reply, key)
    if is_date(gold.whole, reply.whole):
        return same_date(gold.whole, reply.whole)
    if IDENTIFIER.fullmatch(gold.whole) or (
        _PADDED.fullmatch(reply.whole) and gold.whole.isdecimal() and len(gold.whole) > 3
    ):
        return _same_identifier(gold.whole, reply.whole)
    if reply.number is not None and DECIMAL_COMMA.fullmatch(gold.body):
        gold = read_value(gold.whole.replace(".", "").replace(",", "."))
    elif gold.decimals and DECIMAL_COMMA.fullmatch(reply.body):
        reply = read_value(reply.whole.replace(".", "").replace(",", "."))
    if (
        (gold_range := _as_interval(gold.whole))
        and (reply_range := _as_interval(reply.whole))
        and not all(side.whole[0] in "([" for side in (gold, reply))
    ):
        same_ends = [
            ours == theirs or same_answer(ours, theirs, key)
            for ours, theirs in zip(gold_range[1], reply_range[1], strict=True)
        ]
        return gold_range[0] == reply_range[0] and (False if False in same_ends else all(same_ends) or None)
    if gold.words and reply.words and gold.words != reply.words:
        return None if gold.number == reply.number else False  # "5% increase" and "5% decrease"
    if _NAME.fullmatch(gold.body) and (_NAME.fullmatch(reply.body) or "-" in gold.body):
        return _same_text(gold, reply, key)
    if gold.number is not None and reply.number is not None:
        return not _different_unknowns(gold, reply) and _same_quantity(gold, reply, key)
    if is_prose(gold.body) or is_prose(reply.body) or _CAPITALS.search(gold.whole) or gold.whole.lower() in _YES_NO:
        return _same_text(gold, reply, key)
    if gold.unit and reply.unit and gold.unit != reply.unit:
        return False
    return _same_expression(gold, reply, key)


def _same_identifier(gold: str, reply: str) -> bool | None:
    """Its zeros count, and its punctuation does not."""
    words = [re.sub(r"\W", "", word).upper() for word in reply.split() if re.search(r"\d", word)]
    if re.sub(r"\W", "", gold) in (re.sub(r"\W", "", reply).upper(), "".join(words)):
        return True
    return False if len(words) == 1 and re.fullmatch(r"\W*\w+\W*", reply) else None


def _as_interval(text: str) -> tuple[str, tuple[str, str]] | None:
    """(its two brackets, its two ends), however it is written."""
    if match := _INTERVAL.fullmatch(text):
        return match[1] + match[4], (match[2].strip(), match[3].strip().removeprefix("+"))
    if not (match := _INEQUALITY.fullmatch(text)):
        return None
    low, low_sign, sign, end = match.groups()
    if sign == ">" or "g" in sign:
        return None if low else (("(" if sign == ">" else "[") + ")", (end.strip(), r"\infty"))
    return ("[" if low and low_sign != "<" else "(") + (")" if sign == "<" else "]"), (
        (low or r"-\infty").strip(),
        end.strip(),
    )


def _published_relaxed(gold: Value, reply: Value, key: AnswerKey) -> bool:
    """ChartQA's rule with its quirks, so that scores compare with published ones. The `chart` metric mends them."""
    if gold.number is None or reply.number is None:
        return gold.whole.casefold() == reply.whole.casefold()
    if reply.unit == "%" and not gold.unit:
        return _close(gold.number, reply.number / 100, gold, reply, key)
    return _same_quantity(gold, reply, key)


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _same_text(gold: Value, reply: Value, key: AnswerKey) -> bool | None:
    gold_words, reply_words = plain_words(gold.whole), plain_words(reply.whole)
    if gold_words in _YES_NO and reply_words in _YES_NO:
        return _YES_NO[gold_words] == _YES_NO[reply_words]
    if gold_words == reply_words or (reply.label and gold_words == plain_words(reply.body)):
        return True
    return False if key.metric == "chart" else None  # a judge may know a synonym


def _same_quantity(gold: Value, reply: Value, key: AnswerKey) -> bool:
    """A missing unit is forgiven and a conflicting one is not. 60% is both 60 and 0.6; 2 million is 2 and 2,000,000."""
    assert gold.number is not None and reply.number is not None
    factors: dict[str, Fraction | int] = {"%": Fraction(1, 100), **SCALES, **MULTIPLES}
    readings = [(gold.number, reply.number)] if not (gold.unit and reply.unit) or gold.unit == reply.unit else []
    if reply.unit in MULTIPLES and reply.unit != gold.unit and reply.unit not in key.question:
        readings = []
    if gold.unit != reply.unit and all(value.unit in factors or not value.unit for value in (gold, reply)):
        readings.append((gold.number, reply.number * factors.get(reply.unit, 1) / factors.get(gold.unit, 1)))
    return any(_close(expected, given, gold, reply, key) for expected, given in readings)


def _close(expected: Fraction, given: Fraction, gold: Value, reply: Value, key: AnswerKey) -> bool:
    error = abs(expected - given)
    if key.metric == "chart" and _YEAR.fullmatch(gold.whole) and _ASKS_WHEN.search(key.question or "year"):
        return error == 0
    if key.metric in ("relaxed", "chart"):
        return error <= abs(expected) / 20
    computed = (
        gold.number is None or reply.number is None or _figures(gold) >= 14 > len(str(int(expected)))
    )  # and so has a float's rounding error
    if abs(expected) >= _EXACT_IN_A_FLOAT and computed and key.tolerance is None:
        return False  # math-verify has compared them exactly
    if error <= (abs(expected) / 10**12 if computed else 0):
        return True
    if key.tolerance is not None:
        return error <= Fraction(str(key.tolerance))
    if key.precision is not None:
        return _rounded(expected, key.precision) == _rounded(given, key.precision)
    # One side may be the other rounded, if it keeps three figures. A reply never rounds a decimal gold.
    if gold.decimals and 3 <= _figures(gold) < 14:
        return _rounded(given, gold.decimals) == _rounded(expected, gold.decimals)
    if (gold.decimals is None or computed) and reply.decimals and reply.decimals >= 2 and _figures(reply) >= 3:
        return _rounded(given, reply.decimals) == _rounded(expected, reply.decimals)
    return False


def _rounded(number: Fraction, decimals: int) -> int:
    return math.floor(abs(number) * 10**decimals + Fraction(1, 2)) * (1 if number >= 0 else -1)


def _figures(value: Value) -> int:
    return len(re.sub(r"\D", "", value.body).lstrip("0"))


def _same_expression(gold: Value, reply: Value, key: AnswerKey) -> bool | None:
    if _squeezed(gold.body) == _squeezed(reply.body) and not _different_unknowns(gold, reply):
        return True
    if not reply.body or max(len(gold.whole), len(reply.whole)) > _MAX_EXPRESSION_CHARACTERS:
        return None
    # Two equations are compared as equations: y = 2x is 2x - y = 0.
    equations = "=" in gold.whole and "=" in reply.whole and (not gold.label or not reply.label)
    whole = equations or _different_unknowns(gold, reply)
    sides = [(value.whole if whole else value.body).replace("°", "") for value in (gold, reply)]
    expected, given = (arithmetic.evaluate(side) for side in sides)
    if expected is not None and given is not None and max(abs(expected), abs(given)) < _EXACT_IN_A_FLOAT:
        return _close(Fraction(str(expected)), Fraction(str(given)), gold, reply, key)
    if (expected is None or given is None) and arithmetic.plainly_differ(*sides):
        return False
    comparison = symbolic.compare(*sides)
    if comparison is None:
        return None
    if comparison.equal and key.tolerance is None:
        return True
    if comparison.gold_numbers is None or comparison.reply_numbers is None:
        return comparison.equal
    # How close is close enough depends on the benchmark.
    pairs = zip(comparison.gold_numbers, comparison.reply_numbers, strict=False)
    return len(comparison.gold_numbers) == len(comparison.reply_numbers) and all(
        _close(Fraction(str(expected)), Fraction(str(given)), gold, reply, key) for expected, given in pairs
    )


def _different_unknowns(gold: Value, reply: Value) -> bool:
    """The lines x = 3 and y = 3 differ, whereas "Area = 3" and "A = 3" do not."""
    return {gold.label, reply.label} == {"x", "y"}

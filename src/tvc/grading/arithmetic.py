"""Plain LaTeX worked out in floats. This settles most comparisons; math-verify's parser takes 20 ms for each."""

import math
import re
from random import Random

_TOKEN = re.compile(r"\d+(?:\.\d+)?|\\[a-z]+|\S")
# Forms that can be read two ways are left to math-verify: 2\frac{1}{2}, 1/2x, 2^10, "1 2", f(x), sin x.
_UNCLEAR = re.compile(
    r"\d ?\\frac|/ ?[\d.]+ ?[\\({a-zA-Z]|/ ?[\\({a-zA-Z]|(?:\^|\\sqrt) ?\d[\d.]|\d \d|\} ?\d"
    r"|(?<![\\a-z])(?:[a-zA-Z] ?\(|sin|cos|tan|ln|log|exp|dx|[iEI])"
)
_NOT_POLYNOMIAL = re.compile(r"/|\\(?!frac|pi)|\}\{(?!\d+\})|\^(?!\{?\d)")
_TUPLE = re.compile(r"[(\[][^(),\[\]]+(?:,[^(),\[\]]+)+[)\]]")
_CLOSERS = {"(": ")", "{": "}"}
_CONSTANTS = {"\\pi": math.pi, "e": math.e}
_FUNCTIONS = {"\\sin": math.sin, "\\cos": math.cos, "\\tan": math.tan, "\\ln": math.log}
_UNKNOWN = re.compile(r"[a-zA-Z]|\\(?:alpha|beta|theta|phi|omega|mu|rho|sigma)")


def evaluate(latex: str, trial: int | None = None) -> float | None:
    """The value, or None if it is not plain. With `trial`, each unknown takes a value that depends on it."""
    if _UNCLEAR.search(latex):
        return None
    tokens = ["", *reversed(_TOKEN.findall(latex))]
    if trial is not None:
        tokens = [_at_trial(token, trial) for token in tokens]
    try:
        value = _sum(tokens)
    except (ValueError, ArithmeticError, IndexError, RecursionError):
        return None
    return value if tokens == [""] and math.isfinite(value) else None


def plainly_differ(gold: str, reply: str) -> bool:
    """Whether two expressions, tuples or polynomial equations disagree where their unknowns are given values."""
    sides = [gold, reply]
    if any(_TUPLE.fullmatch(side) for side in sides):
        golds, replies = (side[1:-1].split(",") if _TUPLE.fullmatch(side) else [side] for side in sides)
        if any(evaluate(member, 0) is None for member in golds + replies):
            return False
        return len(golds) != len(replies) or any(map(plainly_differ, golds, replies))
    equations = all(side.count("=") == 1 and not _NOT_POLYNOMIAL.search(side) for side in sides)
    if equations:
        sides = ["{}-({})".format(*side.split("=")) for side in sides]
    a, b, c, d = (evaluate(side, trial) for trial in range(2) for side in sides)
    if a is None or b is None or c is None or d is None:
        return False
    left, right = (a * d, b * c) if equations else (a, b)  # an equation may be scaled
    return abs(left - right) > 1e-4 * max(abs(left), abs(right), 1)


def _at_trial(token: str, trial: int) -> str:
    is_unknown = token not in _CONSTANTS and _UNKNOWN.fullmatch(token)
    return str(Random(f"{token.lower()} {trial}").uniform(1, 2)) if is_unknown else token


def _sum(tokens: list[str]) -> float:
    total = 0.0 if tokens[-1] in ("+", "-") else _product(tokens)
    while tokens[-1] in ("+", "-"):
        total += (1 if tokens.pop() == "+" else -1) * _product(tokens)
    return total


def _product(tokens: list[str]) -> float:
    value = _power(tokens)
    while tokens[-1] not in ("", "+", "-", ")", "}"):
        operator = tokens.pop() if tokens[-1] in ("*", "/", "\\times", "\\cdot") else "*"
        value = value / _power(tokens) if operator == "/" else value * _power(tokens)
    return value


def _power(tokens: list[str]) -> float:
    base = _atom(tokens)
    if tokens[-1] != "^":
        return base
    tokens.pop()
    return math.pow(base, _atom(tokens))


def _atom(tokens: list[str]) -> float:
    token = tokens.pop()
    if token in _CLOSERS:
        value = _sum(tokens)
        if tokens.pop() != _CLOSERS[token]:
            raise ValueError(token)
        return value
    if token == "\\frac" and tokens[-1] == "{":
        return _atom(tokens) / _atom(tokens)
    if token == "\\sqrt":
        return math.sqrt(_atom(tokens))
    if token in _FUNCTIONS and tokens[-1] == "(":
        return _FUNCTIONS[token](_atom(tokens))
    return _CONSTANTS[token] if token in _CONSTANTS else float(token)

"""The process behind `symbolic.compare`: a JSON pair of LaTeX strings in, a JSON comparison out."""

import faulthandler
import json
import math
import sys
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from math_verify import verify

DEADLINE_S = 5
# Units are dealt with before. Here "3m" is a product.
_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """The whole string as one expression. math-verify's own `parse` would settle for a part of it."""
    return latex2sympy(text, normalization_config=_NORMALISATION)


def _numbers(expression: Any) -> list[float] | None:
    members = expression.args if isinstance(expression, sympy.FiniteSet) else [expression]
    try:
        numbers = sorted(float(member.doit()) for member in members)
    except (TypeError, AttributeError, OverflowError):
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def _compare(gold_text: str, reply_text: str) -> list[Any]:
    gold, reply = _parse(gold_text), _parse(reply_text)
    numbers = [_numbers(gold), _numbers(reply)]
    return [verify(gold, reply, timeout_seconds=None), *numbers]


def main() -> None:
    # The parser builds its tables, and SymPy imports half of itself, on first use.
    _compare(r"\frac{(x+1)^2}{2} = \sqrt{3}\pi y", r"(x+1)^2 = 2\sqrt{3}y\pi")
    _compare(r"(1.5, -\cos(2a))", r"|a - 1| + 2")
    print("ready", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(DEADLINE_S, exit=True)  # a watchdog thread that needs no interpreter
        try:
            result = _compare(*json.loads(line))
        except Exception:  # the parser raises bare exceptions at anything that is not LaTeX
            result = None
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

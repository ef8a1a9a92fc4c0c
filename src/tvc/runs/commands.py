"""Commands that a job suggests as the next."""

import shlex
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

_INCIDENTAL = ("limit", "max_batch", "speculate", "feature_cache")


def command_line(words: list[str], flags: Iterable[tuple[str, object]]) -> str:
    """Flags are named as options are."""
    given = (word for name, value in flags for word in (f"--{name.replace('_', '-')}", str(value)))
    return shlex.join(["tvc", *words, *given])


def changed_settings(*options: Any) -> dict[str, Any]:
    """The fields of these dataclasses that differ from their defaults, and on which a result depends."""
    every = ((field, getattr(each, field.name)) for each in options for field in fields(each))
    changed = {field.name: value for field, value in every if value != field.default and field.name not in _INCIDENTAL}
    return changed | ({"base_url": "URL"} if "base_url" in changed else {})  # the real one may hold a secret

"""Commands that a job suggests as the next."""

import shlex
from collections.abc import Iterable


def command_line(words: list[str], flags: Iterable[tuple[str, object]]) -> str:
    """Flags are named as options are. One without a value is left out."""
    given = (word for name, value in flags if value for word in (f"--{name.replace('_', '-')}", str(value)))
    return shlex.join(["tvc", *words, *given])

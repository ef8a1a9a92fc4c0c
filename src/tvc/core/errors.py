"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input. The message is one line that names the cause and the remedy."""


class ServerFailure(Exception):
    """Another machine failed us. The message is one line that names the cause and the remedy."""


class EncoderFailure(RuntimeError):
    """One image could not be encoded, as for lack of memory."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return InputError(f"Unknown {kind} {name[:80]!r}{hint}; choose from {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")

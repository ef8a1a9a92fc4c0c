"""Checks of the values that users give."""

import math
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin

from tvc.core.errors import InputError, unknown

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pdf")
MAX_TEXT_CHARACTERS = 2_000_000


def check_count(name: str, value: int | None, least: int, most: float = math.inf) -> None:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; give a whole number {allowed}.")


def check_number(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not (isinstance(value, int | float) and least <= value <= most):
        raise InputError(f"{name} is {value!r}; give a number from {least} to {most}.")


def check_choices(options: Any) -> None:
    """Each field of this dataclass whose type lists its values must hold one of them."""
    for name, allowed in _choices(options.__class__):
        if getattr(options, name) not in allowed:
            raise unknown(name, str(getattr(options, name)), filter(None, allowed))


@cache
def _choices(kind: Any) -> list[tuple[str, list[Any]]]:
    def values(annotation: Any) -> list[Any]:
        listed = get_args(annotation) if get_origin(annotation) in (Literal, Union) else ()
        return [value for each in listed for value in values(each) or [None if each is NoneType else each]]

    found = ((field.name, values(field.type)) for field in fields(kind))
    return [
        (name, allowed) for name, allowed in found if allowed and all(isinstance(each, str | None) for each in allowed)
    ]


def check_keywords(what: str, keywords: Iterable[str], kind: Any) -> None:
    """They must be fields of the dataclass `kind`."""
    names = [field.name for field in fields(kind)]
    for name in keywords:
        if name not in names:
            raise unknown(what, name, names)


def check_text(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"The {name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(
            f"The {name} has {len(text):,} characters but the limit is {MAX_TEXT_CHARACTERS:,}; shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The {name} is not valid Unicode at character {error.start}; use UTF-8.") from None


def is_box(box: Any) -> bool:
    """Left, top, right and bottom, in fractions of an image."""
    try:
        left, top, right, bottom = box
        return bool(0 <= left < right <= 1 and 0 <= top < bottom <= 1)
    except (TypeError, ValueError):
        return False

"""Checks of the values that users give."""

import math
from typing import Any

from tvc.core.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pdf")
MAX_TEXT_CHARACTERS = 2_000_000


def check_count(name: str, value: int | None, least: int, most: float = math.inf) -> None:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; give a whole number {allowed}.")


def check_number(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not (isinstance(value, int | float) and least <= value <= most):
        raise InputError(f"{name} is {value!r}; give a number from {least} to {most}.")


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

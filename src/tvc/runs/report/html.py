"""Pages that need no network and run no script. Everything put into them is escaped."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tvc.core.storage import replacing

_TEMPLATES = Environment(
    loader=PackageLoader("tvc.runs.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, folder: Path, name: str = "report.html", **values: Any) -> None:
    with replacing(folder / name) as file:
        file.write(_TEMPLATES.get_template(template).render(values).encode(errors="replace").decode())


def cut_at_looks[T](text: str, looks: Sequence[T], offsets: Iterable[int]) -> list[tuple[str, T | None]]:
    """Each segment of a response with the look that follows it. The last has none."""
    segments = (text[start:stop] for start, stop in pairwise([0, *offsets, len(text)]))
    return list(zip(segments, [*looks, None], strict=True))

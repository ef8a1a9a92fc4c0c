"""Progress, on standard error."""

import sys
from typing import Any

from tqdm import tqdm

_WITHOUT_ESTIMATE = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"


class _Bar(tqdm):
    unsteady = 0

    @property
    def format_dict(self) -> dict[str, Any]:
        is_early = self.total and self.n - self.initial < self.unsteady
        return {**super().format_dict, **({"bar_format": _WITHOUT_ESTIMATE} if is_early else {})}


def progress_bar(title: str, total: int | None = None, done: int = 0, unsteady: int = 0) -> tqdm:
    """Redrawn often on a terminal, and twice a minute in a log.

    No time is estimated from the first `unsteady` items: those of one batch end together, after a long wait.
    """
    interval_s = 0.2 if sys.stderr.isatty() else 30
    bar = _Bar(desc=title, total=total, initial=done, delay=1, mininterval=interval_s, maxinterval=60, smoothing=0)
    bar.unsteady = unsteady
    return bar

"""Progress, on standard error."""

import sys

from tqdm import tqdm


def progress_bar(title: str, total: int | None = None, done: int = 0) -> tqdm:
    """Redrawn often on a terminal, and twice a minute in a log."""
    interval_s = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=title, total=total, initial=done, delay=1, mininterval=interval_s, maxinterval=60, smoothing=0)

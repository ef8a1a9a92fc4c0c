"""What an evaluation returns."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


class Evaluation(dict[str, Any]):
    """What `tvc eval --json` prints, and a way to its rows."""

    def __init__(self, summary: dict[str, Any], folder: Path) -> None:
        super().__init__(summary)
        self.folder = folder

    def table(self) -> "pandas.DataFrame":
        """A row for each problem, policy and sample, with the columns of your own that tvc does not read."""
        import pandas

        with (self.folder / "results.jsonl").open("rb") as file:
            rows = [json.loads(line) for line in file]
        return pandas.DataFrame([row.pop("columns", {}) | row for row in rows])

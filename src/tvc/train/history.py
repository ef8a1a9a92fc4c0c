"""The steps taken so far: in memory on every process, and in the run's folder as of the last checkpoint."""

from collections.abc import Callable
from pathlib import Path

from tvc.core.storage import Journal, Record, json_line, replacing
from tvc.runs.report.plots import FAINT, INK, new_plot
from tvc.train import checkpoints


def read_saves(journal: Journal) -> tuple[list[Record], list[int]]:
    """(a row for each step that is saved, the steps whose checkpoints are there)."""
    rows: dict[int, Record] = {}
    steps: set[int] = set()
    finished = False
    for _, record in journal:
        rows |= {row["step"]: row for row in record["rows"]}
        steps.add(record["step"])
        finished = record["finished"]
    there = sorted(step for step in steps if checkpoints.folder_of(journal.path.parent, step).exists())
    last = max(steps) if finished and (journal.path.parent / "config.json").exists() else max(there, default=-1)
    return [rows[step] for step in sorted(rows) if step <= last], there


class History:
    """Only the first process has the journal, and writes."""

    def __init__(
        self,
        folder: Path,
        rows: list[Record],
        saves: list[int],
        journal: Journal | None,
        track: Callable[[Record, int], object],
    ) -> None:
        self.folder, self.rows = folder, rows
        self._saves, self._journal, self._track = saves, journal, track
        self._committed = len(rows)

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    @property
    def saved_step(self) -> int:
        return max(self._saves, default=0)

    def add(self, row: Record) -> None:
        """A row of the last step adds to that step's."""
        earlier = self.rows.pop() if self.rows and self.step == row["step"] else {}
        self._committed = min(self._committed, len(self.rows))
        self.rows.append(earlier | row)
        self._track({name: value for name, value in row.items() if name != "step"}, row["step"])

    def commit(self, finished: bool = False) -> None:
        """The checkpoint of this step is whole or, if `finished`, the model is, and needs checkpoints no longer."""
        self._saves = [] if finished else [*self._saves, self.step]
        if self._journal:
            self._write_log()
            self._journal.append({"step": self.step, "finished": finished, "rows": self.rows[self._committed :]})
            checkpoints.prune(self.folder, self._saves)
        self._committed = len(self.rows)

    def curve(self, name: str) -> tuple[list[int], list[float]]:
        """(steps, values)."""
        rows = [row for row in self.rows if name in row]
        return [row["step"] for row in rows], [row[name] for row in rows]

    def _write_log(self) -> None:
        with replacing(self.folder / "log.jsonl") as file:
            file.writelines(map(json_line, self.rows))
        figure, axes = new_plot()
        validated = self.curve("validation_loss")
        axes.plot(*self.curve("loss"), ".-", markersize=2, color=FAINT if validated[0] else INK, label="training")
        if validated[0]:
            axes.plot(*validated, "o", color=INK, label="validation")
        axes.set(xlabel="Step", ylabel="Loss of a supervised token", ylim=0)
        axes.legend(frameon=False)
        with replacing(self.folder / "loss.png", binary=True) as file:
            figure.savefig(file, format="png", dpi=150)

"""Run folders: what a job has finished stays finished, whenever it is killed."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from tvc.core.errors import InputError
from tvc.core.storage import Journal, Record, replacing
from tvc.data.benchmarks import BENCHMARKS, CUSTOM

FORMAT_VERSION = 2  # a trace's segments say how they ended, and its looks list their views
SETTINGS_FILE = "settings.json"
WORK_FILES = {
    "eval": "traces.jsonl",
    "diagnose": "traces.jsonl",
    "distill": "replies.jsonl",
    "curate": "captions.jsonl",
    "zoom": "places.jsonl",
    "synth": "problems.jsonl",
    "train": "saves.jsonl",
}


def read_settings(folder: Path) -> Record:
    try:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        version = settings["format_version"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder} is not a run folder (no usable {SETTINGS_FILE}); name another.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version} but this tvc reads up to {FORMAT_VERSION}; upgrade tvc.")
    return _from_format_1(settings) if version == 1 else settings


def _from_format_1(settings: Record) -> Record:
    """A CPU always computed in float32. A metric was given if it is not the benchmark's, which no row could name."""
    if {"device": "cpu", "dtype": "auto"}.items() <= settings.get("fixed", {}).items():
        settings["fixed"]["dtype"] = "float32"
    benchmark, metric = BENCHMARKS.get(settings.get("benchmark", ""), CUSTOM), settings.get("metric")
    reading = {"metric": None if metric == benchmark.metric else metric, "benchmark": settings.get("benchmark")}
    return settings | {"reading": reading}


class RunFolder:
    """Held by one process at a time. `fixed` are the settings on which finished items depend."""

    def __init__(self, folder: str | os.PathLike[str], job: str, fixed: Record) -> None:
        self.path = Path(folder).expanduser()
        self._settings: Record = {"format_version": FORMAT_VERSION, "job": job, "fixed": fixed}
        self._work_file = self.path / WORK_FILES[job]
        self._held = ExitStack()

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_run = (self.path / SETTINGS_FILE).exists()
            if not is_run and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise InputError(f"{self.path} holds other files, which could be overwritten; name a new folder.")
            with ExitStack() as held:
                held.enter_context(FileLock(self.path / ".lock", timeout=0))
                self._check_or_start()
                self.work = Journal(self._work_file)
                self._held = held.pop_all()
        except Timeout:
            raise InputError(f"Another run is using {self.path}; wait for it, or name another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}; name another folder.") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def fix(self, settings: Record, may_change: bool = False) -> None:
        """Further fixed settings, known only once the folder is open."""
        if not may_change and self._work_file.stat().st_size:
            self._check(settings, read_settings(self.path)["fixed"])
        self._settings["fixed"] |= settings

    def describe(self, **details: Any) -> None:
        """Record the settings that may change from one invocation to the next."""
        self.write_json(SETTINGS_FILE, self._settings | details)

    def note(self, **facts: Any) -> None:
        """Add to what is recorded."""
        self._settings |= facts
        self.write_json(SETTINGS_FILE, read_settings(self.path) | facts)

    def write_json(self, name: str, content: Record) -> None:
        with replacing(self.path / name) as file:
            json.dump(content, file, indent=2)

    def _check_or_start(self) -> None:
        if not self._work_file.exists() or not self._work_file.stat().st_size:
            if (self.path / SETTINGS_FILE).exists():
                self._check({"job": self._settings["job"]}, read_settings(self.path))
            self.describe()  # nothing is finished yet, so any setting may still change
            return
        saved = read_settings(self.path)
        self._check({"job": self._settings["job"]}, saved)
        self._check(self._settings["fixed"], saved["fixed"])

    def _check(self, wanted: Any, saved: Record) -> None:
        changes = [
            f"{name} {saved.get(name)!r}, not {value!r}" for name, value in wanted.items() if saved.get(name) != value
        ]
        if changes:
            raise InputError(
                f"{self.path} was run with {'; '.join(changes)}; restore that, or name a new --out folder."
            )

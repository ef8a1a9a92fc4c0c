"""Asking math-verify, in a process of its own.

Its own time limit is a signal, which works only on the main thread and cannot interrupt a huge power.
"""

import json
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


class Comparison(NamedTuple):
    equal: bool
    # Each side's values, where it is a number or a collection of numbers.
    gold_numbers: list[float] | None
    reply_numbers: list[float] | None


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def ask(self, gold: str, reply: str) -> Comparison | None:
        with self._lock:
            process = self._process if self._process and self._process.poll() is None else self._start()
            self._process = None  # an interrupted one is out of step
            assert process.stdin and process.stdout
            print(json.dumps([gold, reply]), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:  # it ended itself at its deadline
                process.communicate()
                return None
            self._process = process
        result = json.loads(line)
        return Comparison(*result) if result else None

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        if not process.stdout or not process.stdout.readline():
            raise RuntimeError("math-verify does not start; reinstall it with: pip install math-verify")
        return process


_worker = _Worker()


@lru_cache(maxsize=4096)
def compare(gold: str, reply: str) -> Comparison | None:
    """None if either side is not mathematics, or if the comparison passes its deadline."""
    return _worker.ask(gold, reply)

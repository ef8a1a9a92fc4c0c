"""Processes that have the cores in turns. A shared machine's speed drifts by half, and so they all meet the same."""

import json
import math
import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress

_FIRST_TURN_S, _OTHER_TURN_S = 1.0, 1.5  # tvc goes first, and should end at about the same time as its peer
FIRST_SHARE = _FIRST_TURN_S / (_FIRST_TURN_S + _OTHER_TURN_S)  # of the time, in a race of two


class _Runner:
    def __init__(self, command, held):
        self._output = held.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = held.enter_context(subprocess.Popen(command, stdout=self._output, process_group=0))
        held.callback(self.tell, signal.SIGKILL)
        self._turns = []

    def tell(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def run_for(self, seconds):
        start = time.monotonic()
        self.tell(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.tell(signal.SIGSTOP)
        self._turns.append((start, time.monotonic()))
        if self.process.returncode:
            raise subprocess.CalledProcessError(self.process.returncode, self.process.args[:4])

    def outcome(self, warms_up):
        self._output.seek(0)
        *output, last = self._output.read().splitlines()
        report = json.loads(last)
        end = report["result"]["ended_at"] if warms_up else math.inf
        seconds = sum(max(0, min(stop, end) - start) for start, stop in self._turns)
        return report | {"seconds": seconds, "output": "\n".join(output)}


def take_turns(*commands, warm_up=False):
    """Each one's last line of JSON, with its other `output` and its `seconds`: from its start, or `on_the_clock`."""
    with ExitStack() as held:
        runners = []
        for command in commands:
            runners.append(runner := _Runner(command, held))
            if warm_up:
                os.waitid(os.P_PID, runner.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            runner.tell(signal.SIGSTOP)
        while running := [runner for runner in runners if runner.process.returncode is None]:
            for runner in running:
                turn = _FIRST_TURN_S if runner is runners[0] else _OTHER_TURN_S
                runner.run_for(turn if len(running) > 1 else None)
        return [runner.outcome(warm_up) for runner in runners]


@contextmanager
def on_the_clock():
    """In a process that has warmed up: waits for its first turn, and gives the dict that it must return."""
    os.killpg(0, signal.SIGSTOP)
    yield (result := {})
    result["ended_at"] = time.monotonic()

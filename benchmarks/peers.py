"""Every job beside its fastest runnable peer and the machine's floor. Run nothing else meanwhile.

vLLM joins in if $PEER_PYTHON is the command that starts the Python in which it is installed.
"""

from functools import partial
from typing import Literal

import asking
import chain
import cyclopts
import decode
import jobs
import machine
import serving
import tower
import training
from shared import print_rows

Job = Literal["decode", "speculation", "look", "tower", "ask", "eval", "diagnose", "distill", "train", "serve"]


def compare(*only: Job, charts: int = 16, first_seed: int = 100):
    """Time the named jobs, or all.

    Args:
        charts: The size of the jobs that take many problems.
        first_seed: Of the drawn charts.
    """
    data = {"charts": charts, "first_seed": first_seed}
    measures = {
        "decode": decode.rows,
        "speculation": chain.speculation,
        "look": chain.look,
        "tower": tower.rows,
        "ask": partial(asking.rows, first_seed),
        "eval": partial(jobs.evaluate, **data),
        "diagnose": partial(jobs.diagnose, **data),
        "distill": partial(jobs.distill, **data),
        "train": partial(training.rows, charts // 2),
        "serve": partial(serving.rows, first_seed),
    }

    def rows(name):
        limits = machine.probe_again()  # a shared machine's speed drifts
        print(f"{name}: {limits['flops'] / 1e9:.0f} GFLOPS, {limits['bandwidth'] / 1e9:.1f} GB/s.", flush=True)
        return measures[name]()

    print_rows(row for name in only or measures for row in rows(name))


if __name__ == "__main__":
    cyclopts.run(compare)

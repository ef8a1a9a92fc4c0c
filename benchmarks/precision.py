"""What a narrow precision costs: the same questions in each, paired with float32. It resumes.

A CPU without bfloat16's instructions spells them out, so this takes any CPU, and says nothing of speed.
"""

from pathlib import Path
from unittest.mock import patch

import cyclopts
import pandas as pd
from shared import SMOLVLM, print_table

import tvc
from tvc.engine import devices
from tvc.engine.cpu.host import has_narrow_instructions
from tvc.evaluate import evaluate
from tvc.grading.statistics import estimate_difference

_ASKING = {"prompt": "{question}\nGive a very brief answer.", "max_new_tokens": 32, "max_image_tokens": 64}


def _answers(dtype, problems, limit, out):
    """A table of the results of all `problems`."""
    with patch.object(devices, "has_narrow_instructions", lambda: dtype == "bfloat16" or has_narrow_instructions()):
        model = tvc.load(SMOLVLM, device="cpu", dtype=dtype)
        tables = [
            evaluate(model, each, out / f"{dtype}-{number}", policies=["none"], limit=limit, **_ASKING).table()
            for number, each in enumerate(problems)
        ]
    return pd.concat(tables, keys=range(len(tables)))


def main(*problems: Path, limit: int | None = None, out: Path = Path("runs/precision")):
    """Each of `problems` is a file or a folder, of which `limit` questions are asked on one tile."""
    exact, rows = _answers("float32", problems, limit, out), []
    clusters = list(zip(exact.index.get_level_values(0), exact.cluster, strict=True))
    for dtype in ("float32", "bfloat16", "int8"):
        own = _answers(dtype, problems, limit, out)
        change, (low, high) = estimate_difference((own.score - exact.score).tolist(), clusters)
        same = f"{(own.final_reply == exact.final_reply).mean():.1%}"
        rows.append((dtype, len(own), 100 * own.score.mean(), f"{change:+.1f} ({low:+.1f} to {high:+.1f})", same))
    print_table(["dtype", "questions", "score", "against float32 (95%)", "same reply"], rows)


if __name__ == "__main__":
    cyclopts.run(main)

"""Peak memory of `eval` against the number of problems, and of `diagnose` beside decoding at the same length."""

import sys
import tempfile
from pathlib import Path

from shared import SMOLVLM, draw_chart, print_table, run_contestant, run_tvc, serve_contestants, write_charts


def long_chain(observe):
    import random

    import tvc
    from tvc.core.trace import Segment
    from tvc.diagnose.reliance import measure
    from tvc.engine.coroutines import run
    from tvc.engine.protocol import Request

    model = tvc.load(SMOLVLM, device="cpu")
    renderer = model.renderer(tvc.Problem("Describe it.", draw_chart(0)[0]), tvc.Options(max_image_tokens=64))
    trace = tvc.Trace((Segment("", tuple(random.Random(0).choices(range(20, 49_000), k=8000))),))
    if observe:
        assert len(run(measure(model.engine, renderer, trace, [50]), model.engine.step).attention) == 8000
    else:  # decoding's memory peaks at its last tokens
        with model.engine.generate(Request(renderer.context(trace), 8)) as continuation:
            while not continuation.ended:
                model.engine.step()


def evaluations():
    """On a tiny model, so that only the job's own memory can grow."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
    from tiny_models import save_idefics3

    with tempfile.TemporaryDirectory() as scratch:
        model = save_idefics3(Path(scratch, "model"))
        data = write_charts(Path(scratch), 10_000, size=(100, 70))
        options = ["--model", model, "--max-image-tokens", 36, "--max-new-tokens", 16, "--policy", "none"]
        for count in (1000, 10_000):
            flags = [*options, "--policy", "paper", "--limit", count, "--out", Path(scratch, str(count))]
            yield f"eval, {count:,} problems", run_tvc("eval", data, *flags)["peak_mib"]


if __name__ == "__main__":
    serve_contestants(globals())
    chains = [
        (f"{name} at 8,000 tokens", run_contestant(__file__, "long_chain", observe=name != "decoding")["peak_mib"])
        for name in ("decoding", "measuring")
    ]
    print_table(["", "peak MiB"], [*evaluations(), *chains])

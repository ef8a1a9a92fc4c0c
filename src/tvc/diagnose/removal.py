"""The paper's progressive image removal: cut the chain at k/K, take the image away, and let the model finish."""

from itertools import takewhile

from tvc.engine.protocol import Engine
from tvc.jobs import Job, gather
from tvc.models.layout import Layout
from tvc.policy import Policy
from tvc.reasoner import Reasoner
from tvc.trace import Cue, Part, Stretch, Trace


def chain_tokens(trace: Trace) -> int:
    """The length of the reasoning. An answer that had to be cued is not part of it."""
    return Trace(tuple(takewhile(lambda part: not isinstance(part, Cue), trace.parts))).completion_tokens


def cut(trace: Trace, tokens: int) -> tuple[tuple[Part, ...], tuple[int, ...]]:
    """(whole parts, begun stretch) holding the first `tokens` tokens. A look at the cut itself has not happened."""
    for index, part in enumerate(trace.parts):
        if isinstance(part, Stretch):
            if tokens <= len(part.ids):
                return trace.parts[:index], part.ids[:tokens]
            tokens -= len(part.ids)
    raise ValueError("The cut lies beyond the trace.")


def finish_without_images(engine: Engine, layout: Layout, trace: Trace, cuts: int) -> Job[list[Trace]]:
    """Masking would not do, since later keys and values have read the image: each context is laid out afresh."""
    length = chain_tokens(trace)
    starts = (cut(trace, k * length // cuts) for k in range(cuts))
    return gather(Reasoner(engine, layout.without_images, Policy()).run(*start) for start in starts)

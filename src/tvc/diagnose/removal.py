"""The paper's progressive image removal: cut the chain at k/K, take the image away, and let the model finish."""

from tvc.core.trace import Part, Segment, Trace
from tvc.engine.coroutines import Coroutine, gather
from tvc.engine.protocol import Engine
from tvc.inference.reasoner import Reasoner
from tvc.models.renderer import Renderer
from tvc.policy import Policy


def cut(trace: Trace, tokens: int) -> tuple[tuple[Part, ...], tuple[int, ...]]:
    """(whole parts, begun segment) holding the first `tokens` tokens. A look at the cut itself has not happened."""
    for index, part in enumerate(trace.parts):
        if isinstance(part, Segment):
            if tokens <= len(part.ids):
                return trace.parts[:index], part.ids[:tokens]
            tokens -= len(part.ids)
    raise ValueError("The cut lies beyond the trace.")


def finish_without_images(engine: Engine, renderer: Renderer, trace: Trace, cuts: int) -> Coroutine[list[Trace]]:
    """Masking would not do, since later keys and values have read the image: each context is laid out afresh."""
    length = trace.chain_tokens
    starts = (cut(trace, k * length // cuts) for k in range(cuts))
    return gather(Reasoner(engine, renderer.without_images, Policy()).run(*start) for start in starts)

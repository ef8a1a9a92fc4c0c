"""Where in its images a model is reading. It needs no labels, and no list of heads for each model."""

import numpy as np
import torch
import torch.nn.functional as F

from tvc.core.context import Context
from tvc.core.trace import Segment, Trace
from tvc.engine.coroutines import Coroutine, gather
from tvc.engine.protocol import Engine, Probe, Request, observe
from tvc.models.family import Grid
from tvc.models.renderer import Renderer
from tvc.policy.selection import ATTENTION_TOKENS, HEAT_SIDE

READING_HEADS = 16
DRAFT_TOKENS = 8


def by_reading_heads(recent: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    """[heads, cells] twice -> [cells].

    Most heads park their attention on the same few cells whatever is written. The reading heads are those in which
    one cell gains the most over its usual share.
    """
    gains = (recent - usual).clamp(min=0)
    return gains[gains.amax(1).topk(min(READING_HEADS, len(gains))).indices].mean(0)


def find_reading(engine: Engine, renderer: Renderer, trace: Trace) -> Coroutine[list[np.ndarray] | None]:
    """A map of each image, for the last tokens written or else for a short draft. None if that would not fit."""
    context, last = renderer.context_with_first_views(trace), trace.parts[-1] if trace.parts else None
    tokens = min(ATTENTION_TOKENS, len(last.ids)) if isinstance(last, Segment) else 0
    if renderer.family.count_tokens(context) + DRAFT_TOKENS > engine.context_length:
        return None
    if not tokens:
        draft = yield from _draft(engine, context)
        context, tokens = (*context, draft), len(draft) + 1
    question = min(ATTENTION_TOKENS, len(renderer.prompt[-1]))  # type: ignore[arg-type]  # a prompt ends with text
    grids = [renderer.family.grid(view) for view in renderer.first_views]
    sizes = [grid.cells for grid in grids]
    recent, usual = yield from gather(
        [_attention(engine, context, tokens), _attention(engine, renderer.prompt, question)]
    )
    cells = by_reading_heads(recent[:, : sum(sizes)], usual).cpu()
    return [_smoothed(own, grid) for own, grid in zip(cells.split(sizes), grids, strict=True)]


def _draft(engine: Engine, context: Context) -> Coroutine[tuple[int, ...]]:
    with engine.generate(Request(context, DRAFT_TOKENS)) as continuation:
        yield from continuation.wait()
    return tuple(continuation.ids)


def _attention(engine: Engine, context: Context, tokens: int) -> Coroutine[torch.Tensor]:
    observation = yield from observe(engine, context, Probe(tokens, (range(tokens),), by_head=True))
    return observation.by_head[0] / tokens


def _smoothed(cells: torch.Tensor, grid: Grid) -> np.ndarray:
    """Highest in the middle of a cell, so that a crop is centred on it."""
    heat = torch.zeros(HEAT_SIDE, HEAT_SIDE)
    for each in grid.maps(cells):
        resized = F.interpolate(each[None, None], heat.shape, mode="bilinear", antialias=True)[0, 0]
        heat += resized * each.sum() / resized.sum().clamp(min=1e-30)
    return heat.numpy()

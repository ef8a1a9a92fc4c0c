"""Making a look: its bridge, and what of the image it shows."""

import torch

from tvc.core.context import View
from tvc.core.trace import Look, Segment, Trace
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Engine, Probe, observe
from tvc.inference.reading import find_reading
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.selection import ATTENTION_TOKENS, Cells
from tvc.policy.triggers import Trigger


def make_look(
    engine: Engine, renderer: Renderer, policy: Policy, trace: Trace, trigger: Trigger
) -> Coroutine[Look | None]:
    """None if the attention that its selector needs would not fit the context."""
    selector, views, cells = policy.selector, renderer.first_views, []
    attention = (yield from _recent_attention(engine, renderer, trace, views)) if selector.needs_attention else None
    heat = (yield from find_reading(engine, renderer, trace)) if selector.needs_heat else ()
    if attention == [] or heat is None:
        return None
    for index, view in enumerate(views if selector.needs_cells else ()):
        grid, features = renderer.family.grid(view), engine.cells(view)[:, : renderer.family.text_config.hidden_size]
        shape = (grid.tiles, grid.height, grid.width)
        cells.append(
            Cells(features.to(torch.float32, copy=True), shape, attention[index] if attention else None, trace.text)
        )
    return renderer.look(policy, trace, trigger, policy.views(renderer.scene(trace, cells=cells, heat=heat)))


def _recent_attention(
    engine: Engine, renderer: Renderer, trace: Trace, views: list[View]
) -> Coroutine[list[torch.Tensor]]:
    context = renderer.context_with_first_views(trace)
    if renderer.family.count_tokens(context) > engine.context_length:
        return []
    last = trace.parts[-1] if trace.parts else None
    tokens = max(1, min(ATTENTION_TOKENS, len(last.ids) if isinstance(last, Segment) else 0))
    observation = yield from observe(engine, context, Probe(tokens, (range(tokens),)))
    sizes = [renderer.family.grid(view).cells for view in views]
    return list(observation.cell_attention[0, : sum(sizes)].split(sizes))

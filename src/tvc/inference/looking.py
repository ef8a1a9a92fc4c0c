"""Making a look: its bridge, and what of the image it shows."""

import math
from dataclasses import replace

import torch

from tvc.core.context import View
from tvc.core.trace import Look, Segment, Trace
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Capabilities, Engine, Probe, observe
from tvc.inference.reading import find_reading
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.selection import ATTENTION_TOKENS, Cells
from tvc.policy.spec import PRESETS
from tvc.policy.triggers import Trigger

_FAR_OVER_BUDGET = 9  # times the pixels that the budget shows
_ROOM_FOR_IMAGES = 7 / 8  # of the context
_PIXELS_A_TILE = 512**2


def settle(capabilities: Capabilities, renderer: Renderer, policy: Policy) -> tuple[Renderer, Policy]:
    """The policy that this problem gets, and the renderer with its budget."""
    budget = policy.budget or renderer.options.max_image_tokens
    if policy.large == "zoom" and capabilities.observes:
        shown = _pixels(renderer, budget) if budget else math.inf
        # Where every page can be read whole, that was measured to be more accurate.
        overflows = (
            renderer.under(policy).prompt_image_tokens or 0
        ) > _ROOM_FOR_IMAGES * renderer.family.context_length
        if overflows or any(max(each.size) ** 2 >= _FAR_OVER_BUDGET * shown for each in renderer.pictures):
            policy = replace(
                PRESETS["zoom"], budget=policy.budget, contrast=policy.contrast, contrast_from=policy.contrast_from
            )
    return renderer.under(policy), policy


def is_shrunk(renderer: Renderer) -> bool:
    """Whether a picture is first shown at under half its width and height."""
    views = renderer.first_views
    return any(math.prod(view.picture.size) > 4 * _pixels(renderer, renderer.family.grid(view).cells) for view in views)


def _pixels(renderer: Renderer, tokens: int) -> float:
    return _PIXELS_A_TILE * tokens / renderer.family.tile_tokens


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

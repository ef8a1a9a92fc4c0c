"""Making a look: its bridge, and what of the image it shows."""

import operator
from dataclasses import replace

import torch

from tvc.core.context import View
from tvc.core.errors import InputError
from tvc.core.trace import Look, Segment, Trace
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Engine, Probe, observe
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.selection import ATTENTION_TOKENS, Cells, Compressor
from tvc.policy.triggers import Bridge, Trigger


def make_look(
    engine: Engine, renderer: Renderer, policy: Policy, trace: Trace, trigger: Trigger
) -> Coroutine[Look | None]:
    """None if the attention that its compressor needs would not fit the context."""
    select = policy.select if policy.show != "nothing" else None
    cells = (yield from _select_cells(engine, renderer, trace, select)) if select else None
    if cells == ():
        return None
    return Look(
        token_index=trace.completion_tokens,
        place=policy.place,
        pool=policy.pool,
        show=policy.show,
        bridge="" if isinstance(trigger, Bridge) else policy.bridge_text,
        trigger=str(trigger),
        select=str(select) if select else None,
        cells=cells,
        **renderer.what_is_shown(renderer.views(policy.show, policy.pool, cells)),
    )


def _select_cells(
    engine: Engine, renderer: Renderer, trace: Trace, compressor: Compressor
) -> Coroutine[tuple[tuple[int, ...], ...]]:
    """For each picture, the cells to show again, ascending."""
    views, family = renderer.views("image", pool=1), renderer.family
    attention = (yield from _recent_attention(engine, renderer, trace, views)) if compressor.needs_attention else None
    if attention == []:
        return ()
    kept = []
    for index, view in enumerate(views):
        grid, features = family.grid(view), engine.cells(view)[:, : family.text_config.hidden_size]
        shape = (grid.tiles, grid.height, grid.width)
        cells = Cells(features.to(torch.float32, copy=True), shape, attention[index] if attention else None, trace.text)
        kept.append(_checked(compressor, list(compressor.choose(cells)), grid.cells))
    return tuple(kept)


def _recent_attention(
    engine: Engine, renderer: Renderer, trace: Trace, views: list[View]
) -> Coroutine[list[torch.Tensor]]:
    """On the prompt's whole images, which are put back for this if a move has taken them away."""
    parts = tuple(
        replace(part, place="append") if isinstance(part, Look) and part.place == "move" else part
        for part in trace.parts
    )
    context = renderer.context(Trace(parts))
    if renderer.family.count_tokens(context) > engine.context_length:
        return []
    last = trace.parts[-1]
    tokens = max(1, min(ATTENTION_TOKENS, len(last.ids) if isinstance(last, Segment) else 0))
    observation = yield from observe(engine, context, Probe(tokens, (range(tokens),)))
    sizes = [renderer.family.grid(view).cells for view in views]
    return list(observation.cell_attention[0, : sum(sizes)].split(sizes))


def _checked(compressor: Compressor, chosen: list[int], cells: int) -> tuple[int, ...]:
    try:
        kept = sorted(set(map(operator.index, chosen)))
    except TypeError:
        kept = []
    if not kept or kept[0] < 0 or kept[-1] >= cells or len(kept) < len(chosen):
        raise InputError(
            f"{compressor} chose {chosen!r:.80}; return at least one cell from 0 to {cells - 1}, each once."
        )
    return tuple(kept)

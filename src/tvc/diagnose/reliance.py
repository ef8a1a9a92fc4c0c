"""How much each token of a response relied on the image. Neither measure needs a gold answer.

A token's figures are those of the position that predicted it, in the context in which it was written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tvc.core.context import Context, View
from tvc.core.trace import Segment, Trace
from tvc.diagnose.heat import HEAT_SIDE, spread
from tvc.engine.coroutines import Coroutine, gather
from tvc.engine.protocol import Engine, Observation, Probe, observe
from tvc.inference.reading import by_reading_heads
from tvc.models.renderer import Renderer

_LOGITS_AT_ONCE = 2 * 2**20


@dataclass
class Reliance:
    attention: np.ndarray  # [tokens, layers] share of attention on the image
    image_share: np.ndarray  # [tokens] share of the context that is image: what even attention would give
    dependence: np.ndarray  # [tokens] Hellinger distance between the predictions with and without the image
    heat: np.ndarray  # [moments, pictures, side, side] where the attention fell


def windows_at(moments: Sequence[int], tokens: int) -> list[range]:
    """For each moment, in percent of the response, the tokens within five percent of it; at least one."""
    starts = [min(tokens - 1, max(0, (moment - 5) * tokens // 100)) for moment in moments]
    stops = [min(tokens, (moment + 5) * tokens // 100) for moment in moments]
    return [range(start, max(start + 1, stop)) for start, stop in zip(starts, stops, strict=True)]


def measure(engine: Engine, renderer: Renderer, trace: Trace, moments: Sequence[int]) -> Coroutine[Reliance]:
    """Two prefills, with and without the images. Segments share them, unless a move changed the context."""
    windows, first = windows_at(moments, trace.completion_tokens), 0
    attention, image_share, dependence = [], [], []
    heat = np.zeros((len(moments), len(renderer.pictures), HEAT_SIDE, HEAT_SIDE))
    for index, part in enumerate(trace.parts):
        if not isinstance(part, Segment) or not part.ids:
            continue
        count = len(part.ids)
        written = replace(trace, parts=(*trace.parts[:index], Segment("", part.ids[:-1])))
        context, bare = renderer.context(written), renderer.without_images.context(written)
        own_windows = tuple(range(window.start - first, window.stop - first) for window in windows)
        seeing, blind = yield from gather(
            [
                observe(engine, context, Probe(count, (*own_windows, range(count)), by_head=True)),
                observe(engine, bare, Probe(count)),
            ]
        )
        attention.append(seeing.image_shares.cpu().numpy())
        lengths = renderer.family.count_tokens(context) + np.arange(1 - count, 1)
        image_share.append(seeing.cell_attention.shape[1] / lengths)
        dependence.append(_hellinger(engine, seeing.states, blind.states, renderer.family.text_config.vocab_size))
        _add_heat(heat, _where_read(seeing, own_windows, count), context, renderer)
        first += count
    heat /= np.array([len(window) for window in windows]).reshape(-1, 1, 1, 1)
    return Reliance(np.concatenate(attention), np.concatenate(image_share), np.concatenate(dependence), heat)


def _where_read(seeing: Observation, windows: Sequence[range], tokens: int) -> torch.Tensor:
    """[windows, cells]: each window's attention on the image, placed by what its reading heads add to the segment's."""
    maps = seeing.cell_attention[:-1].clone()
    for own, by_head, window in zip(maps, seeing.by_head, windows, strict=False):
        if len(own) and 0 < (inside := len(range(max(0, window.start), min(tokens, window.stop)))) < tokens:
            cells = by_reading_heads(by_head / inside, seeing.by_head[-1] / tokens)
            own.copy_(cells * own.sum() / cells.sum().clamp(min=1e-30))
    return maps.cpu()


def _hellinger(engine: Engine, first: torch.Tensor, second: torch.Tensor, vocabulary: int) -> np.ndarray:
    """|sqrt(p) - sqrt(q)| / sqrt(2): 0 for equal predictions, 1 for disjoint ones."""
    step, distances = max(1, _LOGITS_AT_ONCE // vocabulary), np.empty(len(first))
    for start in range(0, len(first), step):
        rows = slice(start, start + step)
        p, q = (engine.logits(states[rows]).float().softmax(-1).sqrt_() for states in (first, second))
        distances[rows] = p.sub_(q).norm(dim=-1).cpu().numpy() * 0.5**0.5
    return distances


def _add_heat(heat: np.ndarray, cell_attention: torch.Tensor, context: Context, renderer: Renderer) -> None:
    """Every view adds to the map of its image, within its box."""
    views = [part for part in context if isinstance(part, View)]
    grids = [renderer.family.grid(view) for view in views]
    for view, grid, cells in zip(views, grids, cell_attention.split([grid.cells for grid in grids], 1), strict=True):
        if not view.source.blank:
            heat[:, view.source.image] += spread(cells, grid, view.source.box)

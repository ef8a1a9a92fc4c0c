"""Fitting a policy to what an engine can do, and to the images of one problem."""

import math
from dataclasses import replace

from tvc.core.errors import InputError
from tvc.core.trace import NEW_REPLY
from tvc.engine.protocol import Capabilities
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.spec import PRESETS

_FAR_OVER_BUDGET = 9  # times the pixels that the budget shows


_ROOM_FOR_IMAGES = 7 / 8  # of the context


_PIXELS_A_TILE = 512**2


def check_policy(engine: Capabilities, policy: Policy) -> None:
    if policy.contrast and not engine.observes:
        raise InputError("contrast needs the model's logits for two contexts; run the model locally.")
    if policy.budget and engine.only_messages:
        raise InputError("This server does not say how it counts an image's tokens; leave out the budget.")
    if not policy.can_look:
        return
    if policy.offers_tool:
        engine.check_continues("when=tool")
    if policy.place not in NEW_REPLY:
        engine.check_continues(f"place={policy.place} (unlike place=turn)")
    for trigger in policy.when:
        if trigger.signals and not engine.observes:
            raise InputError(f"when={trigger} watches the model from inside; run it locally, or use another trigger.")
        if trigger.counts_tokens or trigger.needs_draft:
            engine.check_continues(f"Counting tokens for when={trigger}")
    if policy.selector.needs_cells and not engine.observes:
        raise InputError(f"select={policy.select} needs the image's features; run the model locally, or use pool.")
    if policy.selector.needs_heat and not engine.observes:
        raise InputError(f"select={policy.select} watches the model from inside; run it locally, or use fixed crops.")


def fit_policy(capabilities: Capabilities, renderer: Renderer, policy: Policy) -> tuple[Renderer, Policy]:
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

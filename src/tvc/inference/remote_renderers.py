"""Renderers for a server, which encodes the images itself. Features cannot travel, so a smaller image does."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from PIL import Image

from tvc.core.context import Context, LookView, Message, View
from tvc.core.errors import InputError
from tvc.core.images import Picture, load_picture
from tvc.core.thinking import read_thinking
from tvc.core.trace import Look, Trace
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.triggers import Trigger


class ShrinkingRenderer(Renderer):
    @property
    def image_margin(self) -> str:
        return ""  # the server's processor adds it

    def view(self, wanted: LookView) -> View:
        view = super().view(wanted)
        if view not in self._shrunk:
            picture = view.picture
            size = _scaled(picture.size, -(-self._longest_side(picture, view.max_tokens) // view.pool))
            small = (
                picture
                if size == picture.size
                else load_picture(picture.pixels().resize(size, Image.Resampling.LANCZOS))
            )
            self._shrunk[view] = View(small, source=wanted)
        return self._shrunk[view]

    def look(self, policy: Policy, trace: Trace, trigger: Trigger, views: Sequence[LookView]) -> Look:
        sizes = tuple(self.view(view).picture.size for view in views)
        return replace(super().look(policy, trace, trigger, views), sent_sizes=sizes)

    @cached_property
    def _shrunk(self) -> dict[View, View]:
        return {}

    def _longest_side(self, picture: Picture, budget: int | None) -> int:
        """The most pixels with which the server's processor stays within the budget."""
        if not budget:
            return max(picture.size)

        def is_over(side: int) -> bool:
            return self.family.native_grid(_scaled(picture.size, side), None).cells > budget

        side = (
            max(picture.size)
            if not is_over(max(picture.size))
            else bisect_left(range(1, max(picture.size)), True, key=is_over)
        )
        if not side or is_over(side):
            raise InputError(
                f"At no size would the server give this image {budget} tokens or fewer; raise --max-image-tokens."
            )
        return side


class MessagesRenderer(ShrinkingRenderer):
    """For a chat API, which keeps its tokenizer and its template to itself. There is no family, and no context."""

    opens_thinking = False
    tile_tokens = prompt_image_tokens = None

    def context(self, trace: Trace) -> Context:
        return ()

    def count_tokens(self, trace: Trace) -> int:
        return 0

    def check_fits(self, limit: int) -> None:
        """Only the server can tell."""

    def messages(self, trace: Trace) -> tuple[Message, ...]:
        turns, shown, parts = self.asked_afresh(trace)
        views, messages = iter(shown), []
        for turn in turns:
            first, *rest = turn.around_images()
            messages.append(Message(turn.role, (first, *(part for text in rest for part in (next(views), text)))))
        for part in parts:
            if isinstance(part, Look):
                messages.append(Message("user", (part.bridge, *map(self.view, part.views))))
            else:  # templates drop earlier thinking, so one that a look interrupted is sent as plain text
                reasoning, content, _ = read_thinking(part.text)
                messages.append(Message("assistant", ((content or reasoning).strip(),)))
        return tuple(messages)

    def _count_cells(self, view: View) -> None:
        return None


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height

"""Renderers for a server, each for what its kind can be sent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from PIL import Image

from tvc.core.context import Context, LookView, Message, View
from tvc.core.errors import InputError
from tvc.core.images import Picture, load_picture, scaled
from tvc.core.thinking import read_thinking
from tvc.core.trace import Look, Trace
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.triggers import Trigger


class ShrinkingRenderer(Renderer):
    """A smaller image meets a budget, and stands in for pooling."""

    @property
    def image_margin(self) -> str:
        return ""  # the server's processor adds it

    def view(self, wanted: LookView) -> View:
        view = super().view(wanted)
        if view not in self._sent:
            self._sent[view] = view if self._is_understood(view) else self._shrunk(view)
        return self._sent[view]

    def look(self, policy: Policy, trace: Trace, trigger: Trigger, views: Sequence[LookView]) -> Look:
        look, sent = super().look(policy, trace, trigger, views), list(map(self.view, views))
        are_features = any(view.pool > 1 for view in sent)
        return look if are_features else replace(look, sent_sizes=tuple(view.picture.size for view in sent))

    @cached_property
    def _sent(self) -> dict[View, View]:
        return {}

    def _is_understood(self, view: View) -> bool:
        return False

    def _shrunk(self, view: View) -> View:
        picture = view.picture
        if view.max_tokens:
            picture = _resized(picture, self._size_within(view), Image.Resampling.BICUBIC)  # as the processors do
        size = scaled(picture.size, -(-max(picture.size) // view.pool))
        return View(_resized(picture, size, Image.Resampling.LANCZOS), source=view.source)

    def _size_within(self, view: View) -> tuple[int, int]:
        assert view.max_tokens
        if size := self.family.size_within(view.picture.size, view.max_tokens):
            return size
        raise InputError(
            f"At no size would the server give this image {view.max_tokens} tokens or fewer; raise --max-image-tokens."
        )


class VllmRenderer(ShrinkingRenderer):
    """vLLM's processor takes settings with each request."""

    def _is_understood(self, view: View) -> bool:
        return self.family.processor_settings(view) is not None

    def _shrunk(self, view: View) -> View:
        if not self._is_understood(replace(view, pool=1)):
            return super()._shrunk(view)
        return replace(super()._shrunk(replace(view, max_tokens=None)), max_tokens=view.max_tokens)


class FeaturesRenderer(VllmRenderer):
    """For a vLLM that takes features, so that pooling is the real thing."""

    def _is_understood(self, view: View) -> bool:
        return self.family.plan(view)[1] > 1 or super()._is_understood(view)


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
        views = iter(shown)
        messages = [Message(turn.role, tuple(turn.parts(views))) for turn in turns]
        for part in parts:
            if isinstance(part, Look):
                messages.append(Message("user", (part.bridge, *map(self.view, part.views))))
            else:  # templates drop earlier thinking, so one that a look interrupted is sent as plain text
                reasoning, content, _ = read_thinking(part.text)
                messages.append(Message("assistant", ((content or reasoning).strip(),)))
        return tuple(messages)

    def _count_cells(self, view: View) -> None:
        return None


def _resized(picture: Picture, size: tuple[int, int], resample: Image.Resampling) -> Picture:
    return picture if size == picture.size else load_picture(picture.pixels().resize(size, resample))

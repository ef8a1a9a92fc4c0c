"""Layouts for a server, which encodes the images itself. Features cannot travel, so a smaller image does."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from tvc.core.context import View
from tvc.core.errors import InputError
from tvc.core.images import Picture, load_picture
from tvc.core.trace import Show
from tvc.models.renderer import Renderer


class ShrinkingRenderer(Renderer):
    @property
    def image_margin(self) -> str:
        return ""  # the server's processor adds it

    def views(self, show: Show, pool: int, cells: Sequence[tuple[int, ...]] | None = None) -> list[View]:
        if (show, pool) not in self._shrunk:
            self._shrunk[show, pool] = [View(self._shrink(view.picture, pool)) for view in super().views(show, pool)]
        return self._shrunk[show, pool]

    def what_is_shown(self, views: list[View]) -> dict[str, Any]:
        return super().what_is_shown(views) | {"sent_sizes": tuple(view.picture.size for view in views)}

    @cached_property
    def _shrunk(self) -> dict[tuple[Show, int], list[View]]:
        return {}

    def _shrink(self, picture: Picture, pool: int) -> Picture:
        size = _scaled(picture.size, -(-self._longest_side(picture) // pool))
        return (
            picture if size == picture.size else load_picture(picture.pixels().resize(size, Image.Resampling.LANCZOS))
        )

    def _longest_side(self, picture: Picture) -> int:
        """The most pixels with which the server's processor stays within the budget."""
        if not (budget := self.options.max_image_tokens):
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
    continues_replies = False

    def what_is_shown(self, views: list[View]) -> dict[str, Any]:
        return {"image_tokens": None if views else 0, "sent_sizes": tuple(view.picture.size for view in views)}


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height

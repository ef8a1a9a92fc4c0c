"""Laying a problem and its trace out as a context. A look-back is just another context."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from tvc.core.context import Context, Tokens, View
from tvc.core.errors import InputError
from tvc.core.images import Picture
from tvc.core.problem import Problem, Turn
from tvc.core.prompts import word
from tvc.core.trace import Cue, Look, Segment, Show, Trace
from tvc.models.family import Family
from tvc.options import Options


class Renderer:
    """The contexts of one problem. The chat template only ever sees the question; a thought stays token ids."""

    continues_replies = True

    def __init__(
        self,
        family: Family,
        question: str,
        pictures: tuple[Picture, ...],
        options: Options,
        history: tuple[Turn, ...] = (),
        image_offsets: tuple[int, ...] = (),
    ) -> None:
        self.family = family
        self.options = options
        self.question = question
        self.pictures = pictures
        self.history = history
        self.wording = word(question, options.prompt)
        shift = self.wording.message.find(question)  # an image within the question stays there, if the question does
        offsets = tuple(offset and offset + shift for offset in image_offsets) if shift >= 0 else ()
        own_images = len(pictures) - sum(turn.images for turn in history)
        turns = [*history, Turn("user", self.wording.message, own_images, offsets)]
        if options.system is not None and turns[0].role != "system":
            turns.insert(0, Turn("system", options.system))
        characters = sum(len(turn.text) for turn in turns)
        if characters > (most := family.context_length) and characters > most * family.chat.longest_token:
            raise InputError(
                f"The prompt has {characters:,} characters but the context holds {most:,} tokens; shorten it."
            )
        self.opens_thinking = family.chat.opens_thinking
        self.prompt = self._splice(family.chat.opening(turns), self.views("image", pool=1))
        self.prompt_tokens = family.count_tokens(self.prompt)

    @classmethod
    def of(cls, family: Family, problem: Problem, options: Options) -> Self:
        return cls(family, problem.question, problem.pictures(), options, problem.history, problem.image_offsets)

    @property
    def image_margin(self) -> str:
        return self.family.image_margin

    def context(self, trace: Trace) -> Context:
        """The prompt and then the trace. A move deletes every copy of the images that stands before it."""
        moves = [index for index, part in enumerate(trace.parts) if isinstance(part, Look) and part.place == "move"]
        first_shown = max(moves, default=0)
        context = list(self.without_images.prompt if moves else self.prompt)
        for index, part in enumerate(trace.parts):
            if isinstance(part, Segment):
                context.append(part.ids or self.family.chat.encode(self.family.chat.escape(part.text)))
            elif isinstance(part, Cue):
                context.append(self.cue_ids(part.text))
            else:
                context += self._look(
                    part, self.views(part.show, part.pool, part.cells) if index >= first_shown else []
                )
        return tuple(context)

    def views(self, show: Show, pool: int, cells: Sequence[tuple[int, ...]] | None = None) -> list[View]:
        pictures = () if show == "nothing" else self._blanks if show == "blank" else self.pictures
        budget = self.options.max_image_tokens
        return [View(picture, budget, pool, cells[index] if cells else None) for index, picture in enumerate(pictures)]

    def what_is_shown(self, views: list[View]) -> dict[str, Any]:
        """Fields of a `Look`."""
        return {"image_tokens": sum(self.family.grid(view).cells for view in views)}

    def cue_ids(self, text: str) -> Tokens:
        """The answer cue repeats the user's question, so it is text. Any other cue is our own markup."""
        chat = self.family.chat
        return chat.encode(chat.escape(text) if text == self.wording.answer_cue else text)

    def check_fits(self, limit: int) -> None:
        needed = self.prompt_tokens + len(self.cue_ids(self.wording.answer_cue or ""))
        if needed >= limit:
            remedy = "shorten the question" + (" or lower --max-image-tokens" if self.pictures else "")
            raise InputError(f"The prompt needs {needed:,} tokens but the context holds {limit:,}; {remedy}.")

    @cached_property
    def without_images(self) -> "Renderer":
        """The same question, asked with no image. In its contexts a look keeps only its bridge."""
        history = tuple(replace(turn, images=0) for turn in self.history)
        return type(self)(self.family, self.question, (), self.options, history)

    @cached_property
    def _blanks(self) -> tuple[Picture, ...]:
        return tuple(picture.blank() for picture in self.pictures)

    def _look(self, look: Look, views: list[View]) -> Context:
        chat = self.family.chat
        if look.place == "turn":
            return self._splice(chat.next_turn(look.bridge, len(views)), views)
        return self._splice(chat.escape(look.text) + self.family.image_markup * len(views), views)

    def _splice(self, markup: str, views: list[View]) -> Context:
        marker, margin = self.family.image_markup, self.image_margin
        first, *rest = map(self.family.chat.encode, markup.replace(marker, margin + marker + margin).split(marker))
        if len(rest) != len(views):
            raise InputError(
                f"The chat template of {self.family.checkpoint.name!r} marks {len(rest)} images where there are "
                f"{len(views)}; restore the model's own template."
            )
        return (first, *(segment for pair in zip(views, rest, strict=True) for segment in pair if segment))

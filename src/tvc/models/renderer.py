"""Laying a problem and its trace out as a context. A look-back is just another context."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tvc.core.calls import ZOOM_TOOL
from tvc.core.context import Context, LookView, Message, Tokens, View
from tvc.core.errors import InputError
from tvc.core.images import Box, Picture
from tvc.core.problem import Problem, Turn
from tvc.core.prompts import Wording, answer_cue, word
from tvc.core.trace import Cue, Look, Part, Segment, Trace, total_if_known
from tvc.models.family import Family
from tvc.options import Options
from tvc.policy import Policy
from tvc.policy.selection import Scene
from tvc.policy.triggers import Trigger


class Renderer:
    """The contexts of one problem. The chat template only ever sees the question; a thought stays token ids."""

    def __init__(
        self,
        family: Family,
        problem: Problem,
        options: Options,
        wording: Wording | None = None,
        offers_tool: bool = False,
    ) -> None:
        self._tools = [ZOOM_TOOL] * offers_tool
        self.problem = problem = problem.loaded()
        self.family, self.options, self.pictures = family, options, problem.pictures()
        self.sizes = [picture.size for picture in self.pictures]
        describes_nothing = options.prompt == "describe" and not self.pictures
        self.wording = wording or word(problem.question, None if describes_nothing else options.prompt)
        self.turns = problem.turns(self.wording.message, options.system)
        self._shown: dict[tuple[int, Box, bool], Picture] = {}  # features last as long as their picture does
        self._budgeted: dict[tuple[int | None, bool], Renderer] = {}

    def under(self, policy: Policy) -> "Renderer":
        """With the policy's budget for each image, and its tool."""
        budget = policy.budget or self.options.max_image_tokens
        budget = self.tile_tokens if not budget and policy.can_look and policy.selector.starts_coarse else budget
        if (key := (budget, policy.offers_tool)) == (self.options.max_image_tokens, bool(self._tools)):
            return self
        if key not in self._budgeted:
            options = replace(self.options, max_image_tokens=budget)
            self._budgeted[key] = type(self)(self.family, self.problem, options, self.wording, policy.offers_tool)
        return self._budgeted[key]

    @property
    def tile_tokens(self) -> int | None:
        return self.family.tile_tokens

    @cached_property
    def first_views(self) -> list[View]:
        return [self.view(LookView(image)) for image in range(len(self.pictures))]

    @property
    def prompt_image_tokens(self) -> int | None:
        return sum(self.family.grid(view).cells for view in self.first_views)

    def scene(self, trace: Trace, **measured: Any) -> Scene:
        problem = self.problem
        return Scene(
            self.sizes,
            trace.text,
            question=problem.question,
            boxes=problem.boxes,
            tile_tokens=self.tile_tokens,
            looks=len(trace.looks),
            **measured,
        )

    def asked_afresh(self, trace: Trace) -> tuple[list[Turn], list[View], tuple[Part, ...]]:
        """The turns, their views and the reply so far. A look in the prompt follows the question's last image."""
        looks = {
            index: part for index, part in enumerate(trace.parts) if isinstance(part, Look) and part.place == "prompt"
        }
        more = [self.view(view) for look in looks.values() for view in look.views if self.pictures]
        *earlier, last = self.turns
        last = replace(
            last, images=last.images + len(more), image_offsets=last.image_offsets + last.image_offsets[-1:] * len(more)
        )
        return [*earlier, last], self.first_views + more, trace.parts[max(looks, default=-1) + 1 :]

    @cached_property
    def prompt(self) -> Context:
        characters, most = sum(len(turn.text) for turn in self.turns), self.family.context_length
        if characters > most and characters > most * self.family.chat.longest_token:
            raise InputError(
                f"The prompt has {characters:,} characters but the context holds {most:,} tokens; shorten it."
            )
        return self._splice(self.family.chat.opening(self.turns, self._tools), self.first_views)

    @cached_property
    def prompt_tokens(self) -> int:
        return self.count_tokens(Trace())

    @property
    def opens_thinking(self) -> bool:
        return self.family.chat.opens_thinking

    @property
    def image_margin(self) -> str:
        return self.family.image_margin

    def context(self, trace: Trace) -> Context:
        """The prompt and then the trace. A move deletes every copy of the images that stands before it."""
        turns, views, parts = self.asked_afresh(trace)
        moves = [index for index, part in enumerate(parts) if isinstance(part, Look) and part.place == "move"]
        first_shown = max(moves, default=0)
        prompt = (
            self.prompt
            if len(views) == len(self.pictures)
            else self._splice(self.family.chat.opening(turns, self._tools), views)
        )
        context = list(self.without_images.prompt if moves else prompt)
        for index, part in enumerate(parts):
            if isinstance(part, Segment):
                context.append(part.ids or self.family.chat.encode(self.family.chat.escape(part.text)))
            elif isinstance(part, Cue):
                context.append(self.cue_ids(part.text))
            else:
                shown = part.views if self.pictures and index >= first_shown else ()
                context += self._look(part, list(map(self.view, shown)))
        return tuple(context)

    def context_with_first_views(self, trace: Trace) -> Context:
        """To measure attention on the prompt's images, they are put back if a move has taken them away."""
        moved = (
            replace(part, place="append") if isinstance(part, Look) and part.place == "move" else part
            for part in trace.parts
        )
        return self.context(Trace(tuple(moved)))

    def messages(self, trace: Trace) -> tuple[Message, ...]:
        """For a server that takes these in place of a context."""
        return ()

    def count_tokens(self, trace: Trace) -> int:
        return self.family.count_tokens(self.context(trace))

    def view(self, wanted: LookView) -> View:
        if (key := (wanted.image, wanted.box, wanted.blank)) not in self._shown:
            picture = self.pictures[wanted.image].crop(wanted.box)
            self._shown[key] = picture.blank() if wanted.blank else picture
        return View(self._shown[key], wanted.budget or self.options.max_image_tokens, wanted.pool, wanted.cells, wanted)

    def look(self, policy: Policy, trace: Trace, trigger: Trigger, views: Sequence[LookView]) -> Look:
        """The look that shows `views` at the end of the trace."""
        counts = [self._count_cells(self.view(view)) for view in views]
        opening = policy.call_opening if trigger.is_models_call else None
        call = "".join(trace.text.rpartition(opening)[1:]) if opening and opening in trace.text else ""
        return Look(
            call=call,
            cue=answer_cue(self.problem.question) if policy.after == "question" else "",
            token_index=trace.completion_tokens,
            place=policy.place,
            pool=policy.pool,
            show=policy.show,
            bridge="" if trigger.is_models_call or policy.place == "prompt" else policy.bridge_text,
            trigger=str(trigger),
            image_tokens=total_if_known(counts),
            select=str(policy.select) if policy.selector is policy.select else None,
            cells=tuple(view.cells for view in views if view.cells) or None,
            views=tuple(replace(view, tokens=count) for view, count in zip(views, counts, strict=True)),
        )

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
        history = [replace(turn, images=0) for turn in self.problem.history]
        return type(self)(
            self.family,
            Problem(self.problem.question if self.problem.question.strip() else "?", None, history),
            self.options,
            self.wording,
            bool(self._tools),
        )

    def _count_cells(self, view: View) -> int | None:
        return self.family.grid(view).cells

    def _look(self, look: Look, views: list[View]) -> Context:
        chat = self.family.chat
        if look.place == "turn":
            markup, images = chat.next_turn(look.bridge, len(views)), self.family.image_markup * len(views)
            if look.trigger == "tool" and views:
                markup = markup.replace(images, f"<tool_response>\n{images}\n</tool_response>")
            return self._splice(markup, views)
        return self._splice(
            chat.escape(look.text) + self.family.image_markup * len(views) + chat.escape(look.cue), views
        )

    def _splice(self, markup: str, views: list[View]) -> Context:
        marker, margin = self.family.image_markup, self.image_margin
        first, *rest = map(self.family.chat.encode, markup.replace(marker, margin + marker + margin).split(marker))
        if len(rest) != len(views):
            raise InputError(
                f"The chat template of {self.family.checkpoint.name!r} marks {len(rest)} images where there are "
                f"{len(views)}; restore the model's own template."
            )
        return (first, *(segment for pair in zip(views, rest, strict=True) for segment in pair if segment))

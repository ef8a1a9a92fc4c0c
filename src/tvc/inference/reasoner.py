"""The look-back loop: the paper's Periodic Visual Calibration, and its variants."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from tvc.core.trace import Cue, FinishReason, Look, Part, Trace
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Continuation, Engine
from tvc.inference.budget import Budget
from tvc.inference.looking import make_look
from tvc.inference.output import OutputProcessor, TokenLimits
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.look_scheduler import LookScheduler
from tvc.policy.triggers import Trigger

Event = str | Look | Cue


def _ignore(event: Event) -> None:
    pass


class Reasoner:
    """One response to one problem under one policy."""

    def __init__(
        self,
        engine: Engine,
        renderer: Renderer,
        policy: Policy,
        sample: int = 0,
        emit: Callable[[Event], None] = _ignore,
    ) -> None:
        self._engine, self._renderer, self._emit = engine, renderer, emit
        self._policy = replace(policy, select=deepcopy(policy.select))  # a user's own may keep state
        self._look_scheduler = LookScheduler(policy, renderer.opens_thinking)
        self._reader = OutputProcessor(renderer, self._look_scheduler, emit)
        self._budget = Budget(renderer, self._reader, engine.context_length, sample)
        if not renderer.pictures:
            self._look_scheduler.give_up("there is no image to look at")

    def run(self, earlier: tuple[Part, ...] = (), begun: tuple[int, ...] = ()) -> Coroutine[Trace]:
        """To finish a response that was cut, give its whole parts and the tokens of the segment that it had begun."""
        trace = Trace(earlier, self._renderer.prompt_tokens, opens_thinking=self._renderer.opens_thinking)
        self._reader.catch_up(earlier)
        while True:
            # Reason until a trigger fires. After a look that moves the image, this is the paper's cache reset.
            trace, ending = yield from self._write(trace, begun)
            begun = ()
            if isinstance(ending, Trigger):  # write the bridge, compress the image and show it again
                trace = yield from self._look(trace, ending)
            elif cued := self._cue(trace, ending):  # close the reasoning and call for the answer
                trace = cued
            else:  # reasoning that had to be cut is reported as such, even though an answer followed
                reason = ending if trace.finish_reason == "stop" else trace.finish_reason
                return replace(trace, finish_reason=reason, no_look_reason=self._look_scheduler.why_no_look())

    def halt(self) -> None:
        """End the response with the token that is being emitted."""
        self._reader.halted = True

    def _write(self, trace: Trace, begun: tuple[int, ...]) -> Coroutine[tuple[Trace, Trigger | FinishReason]]:
        room = self._budget.room(trace)
        with self._engine.generate(self._budget.request(trace, begun), self._look_scheduler.signals) as continuation:
            if self._look_scheduler.needs_draft and not trace.parts:
                yield from self._draft(continuation, room)
            segment, ending = yield from self._reader.read(continuation, room, begun)
        if continuation.usage and not trace.parts:
            trace = replace(trace, prompt_tokens=continuation.usage.get("prompt_tokens") or 0)
        return trace.then(segment), ending

    def _draft(self, continuation: Continuation, room: TokenLimits) -> Coroutine[None]:
        """Learn the reasoning's length. Its tokens are then read a second time, which costs nothing."""
        reader = OutputProcessor(self._renderer, LookScheduler(Policy()), _ignore)
        draft, _ = yield from reader.read(continuation, room)
        self._look_scheduler.progress.draft_tokens = reader.thinking_tokens or len(draft.ids)

    def _look(self, trace: Trace, trigger: Trigger) -> Coroutine[Trace]:
        look = yield from make_look(self._engine, self._renderer, self._policy, trace, trigger)
        if not look or self._reader.limit(self._budget.room(trace.then(look))) < 1:
            self._look_scheduler.give_up(
                f"{trigger} fired at token {trace.completion_tokens}, but there was no room to go on"
            )
            return trace
        self._look_scheduler.looked()
        if look.place == "turn":
            self._reader.start_turn()
        self._emit(look)
        return trace.then(look)

    def _cue(self, trace: Trace, ending: FinishReason) -> Trace | None:
        if not self._reader.needs_cue(ending):
            return None
        cues = [Cue(trace.completion_tokens, text, ending) for text in self._reader.cues]
        cued = replace(trace, parts=(*trace.parts, *cues), finish_reason=ending)
        if self._budget.room(cued).in_all < 1:
            return None
        self._reader.cued()
        for cue in cues:
            self._emit(cue)
        return cued

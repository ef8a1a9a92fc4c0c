"""The look-back loop: the paper's Periodic Visual Calibration, and its variants."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from tvc.core.reply import ReplyState
from tvc.core.trace import Cue, FinishReason, Look, Part, Trace, follow
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Continuation, Engine
from tvc.inference.budget import Budget
from tvc.inference.fitting import fit_policy
from tvc.inference.looking import make_look
from tvc.inference.output import OutputProcessor, TokenLimits, opens_thinking
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.look_scheduler import LookScheduler
from tvc.policy.triggers import Trigger

_JSON_CUE = "\nThe answer as JSON: "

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
        renderer, policy = fit_policy(engine.capabilities, renderer, policy)
        self._engine, self._renderer, self._emit = engine, renderer, emit
        self._policy = replace(policy, select=deepcopy(policy.select))  # a user's own may keep state
        self._chat = None if engine.capabilities.only_messages else renderer.family.chat
        self._state = self._new_state()
        self._looks = LookScheduler(policy, self._state)
        self._output = OutputProcessor(self._chat, self._state, self._looks, emit)
        self._budget = Budget(renderer, self._state, engine, sample, policy)
        self.has_restarted = False  # by the last look, so that all before it was a draft
        if not renderer.pictures:
            self._looks.give_up("there is no image to look at")

    def run(self, earlier: tuple[Part, ...] = (), begun: tuple[int, ...] = ()) -> Coroutine[Trace]:
        """To finish a response that was cut, give its whole parts and the tokens of the segment that it had begun."""
        renderer = self._renderer
        trace = Trace(
            earlier,
            renderer.prompt_tokens,
            opens_thinking=renderer.opens_thinking,
            prompt_image_tokens=renderer.prompt_image_tokens,
        )
        for part in earlier:
            follow(self._state, part)
        if trigger := self._looks.at_start():
            trace = yield from self._look(trace, trigger)
        while True:
            # Reason until a trigger fires. After a look that moves the image, this is the paper's cache reset.
            if not (written := (yield from self._write(trace, begun))):
                continue
            (trace, ending, trigger), begun = written, ()
            if trigger:  # write the bridge, compress the image and show it again
                trace = yield from self._look(trace, trigger)
            elif cued := self._cue(trace, ending):  # close the reasoning and call for the answer
                trace = cued
            else:  # reasoning that had to be cut is reported as such, even though an answer followed
                reason = ending if trace.finish_reason == "stop" else trace.finish_reason
                # Copies, since features are kept for as long as the pictures themselves are.
                pictures = tuple(map(replace, renderer.pictures)) if trace.looks else ()
                return replace(trace, finish_reason=reason, no_look_reason=self._looks.why_no_look(), pictures=pictures)

    @property
    def may_restart(self) -> bool:
        """Whether what is being written could yet turn out to be a draft."""
        return self._looks.may_restart

    @property
    def will_be_cued(self) -> bool:
        """Whether what is being written only leads up to a cued answer."""
        return self._state.answer_cue is not None and not self._state.cued

    def halt(self) -> None:
        """End the response with the token that is being emitted."""
        self._state.finish()

    def _new_state(self) -> ReplyState:
        """A schema holds only the answer. A reply that thinks or may look is first written freely, and then cued."""
        renderer, policy = self._renderer, self._policy
        reasons_first = renderer.options.json_schema and (
            renderer.opens_thinking
            or policy.offers_tool
            or any(
                renderer.family.trained if trigger.is_models_call else not trigger.before_reply
                for trigger in policy.when * policy.can_look
            )
        )
        return ReplyState(
            renderer.opens_thinking, renderer.wording.answer_cue or (_JSON_CUE if reasons_first else None)
        )

    def _write(self, trace: Trace, begun: tuple[int, ...]) -> Coroutine[tuple[Trace, Any, Trigger | None] | None]:
        """None if the reply turns out to think, and so must be asked for again with other settings."""
        if self._engine.is_known_to_think:
            self._budget.settle_thinking(True)
        limits = self._budget.limits(trace)
        with self._engine.generate(self._budget.request(trace, begun), self._looks.signals) as continuation:
            if self._budget.awaits_thinking:
                opening = [*trace.token_ids, *begun]
                thinks = yield from opens_thinking(
                    self._chat, Continuation(opening, "stop") if opening else continuation
                )
                self._budget.settle_thinking(thinks)
                if thinks:
                    self._engine.is_known_to_think = not self._chat
                    return None
            if self._looks.needs_draft and not trace.completion_tokens:
                yield from self._draft(continuation, limits)
            segment, trigger = yield from self._output.read(continuation, limits, begun)
        if continuation.usage and not trace.completion_tokens:
            trace = replace(trace, prompt_tokens=continuation.usage.get("prompt_tokens") or 0)
        return trace.then(segment), segment.ended, trigger

    def _draft(self, continuation: Continuation, limits: TokenLimits) -> Coroutine[None]:
        """Learn the reasoning's length. Its tokens are then read a second time, which costs nothing."""
        state = self._new_state()
        output = OutputProcessor(self._chat, state, LookScheduler(Policy(), state), _ignore)
        draft, _ = yield from output.read(continuation, limits)
        self._looks.progress.draft_tokens = state.thinking_tokens or len(draft.ids)

    def _look(self, trace: Trace, trigger: Trigger) -> Coroutine[Trace]:
        look = yield from make_look(self._engine, self._renderer, self._policy, trace, trigger)
        if look:
            follow(state := deepcopy(self._state), look)
        if not look or self._budget.limits(trace.then(look)).left(state) < 1:
            self._looks.give_up(f"{trigger} fired at token {trace.completion_tokens}, but there was no room to go on")
            return trace
        self._looks.looked()
        self.has_restarted = trace.is_restarted_by(look)
        return self._insert(trace, look)

    def _cue(self, trace: Trace, ending: FinishReason) -> Trace | None:
        """A description always leads to the cue; a thinking span only where it had to be cut."""
        state = self._state
        if not (self._chat and state.awaits_cue and (state.answer_cue or ending != "stop")):
            return None
        cues = [Cue(trace.completion_tokens, text, ending) for text in state.cues]
        if self._budget.limits(replace(trace, parts=(*trace.parts, *cues))).in_all < 1:
            return None
        return replace(self._insert(trace, *cues), finish_reason=ending)

    def _insert(self, trace: Trace, *parts: Look | Cue) -> Trace:
        for part in parts:
            follow(self._state, part)
            self._emit(part)
        return replace(trace, parts=(*trace.parts, *parts))

"""Turning a policy's triggers into the exact token at which a look falls."""

from collections.abc import Sequence
from copy import deepcopy

from tvc.core.answers import ANSWER_MARKER
from tvc.core.context import SHARE_TOKENS, Signal
from tvc.core.reply import ReplyState
from tvc.core.sentences import between_sentences, ends_sentence, open_block
from tvc.core.trace import NEW_REPLY
from tvc.policy.spec import Policy
from tvc.policy.triggers import REFLECTION_MARKER, Progress, Trigger

MAX_WAIT_TOKENS = 32
# A stated answer can be a passing one. If the model writes on for this long, it is reasoning again.
_STATED_ANSWER_TOKENS = 128


class LookScheduler:
    """Follows one response. A due look waits for the end of a sentence and stays out of the final answer."""

    def __init__(self, policy: Policy, state: ReplyState) -> None:
        self._policy, self._state = policy, state
        self._triggers = deepcopy(policy.when) if policy.can_look else ()  # a user's own may keep state
        self._judges_sentences = any(trigger.judges_sentences for trigger in self._triggers)
        self.progress = Progress(bridge=policy.bridge_text)
        self._due: Trigger | None = None
        self._spent: Trigger | None = None  # only the first whole reply gets its look
        self._due_at = 0
        self._answer_at: int | None = None  # where in `progress.text` the answer was last announced
        self._answer_token = 0
        self._block = ""  # the opening of a formula or of code that the last look fell inside
        self._sentence_start = 0  # in `progress.text`
        self._gave_up: str | None = None

    @property
    def needs_draft(self) -> bool:
        return any(trigger.needs_draft for trigger in self._triggers)

    @property
    def signals(self) -> frozenset[Signal]:
        """What the engine must measure."""
        return frozenset(signal for trigger in self._triggers for signal in trigger.signals)

    @property
    def may_restart(self) -> bool:
        anywhere = self._policy.place in NEW_REPLY
        return any(
            not each.before_reply and (anywhere or not (each.waits_for_sentence or each.is_models_call))
            for each in self._triggers
        )

    def at_start(self) -> Trigger | None:
        return next((trigger for trigger in self._triggers if trigger.before_reply), None)

    def before(self, piece: str) -> Trigger | None:
        """The trigger whose look falls just before a token that would add `piece`."""
        if self._judges_sentences and self.progress.piece and ends_sentence(self._block + self.progress.text, piece):
            self._judge_sentence()
        if self._due is None or self._in_final_answer():
            return None
        waited = self.progress.token_index - self._due_at
        # An empty piece is part of a character: never cut inside one.
        if self.progress.piece and (
            waited >= MAX_WAIT_TOKENS or between_sentences(self._block + self.progress.text, piece)
        ):
            return self._due
        return None

    def after(self, piece: str, margins: Sequence[float] = (), image_shares: Sequence[float] = ()) -> Trigger | None:
        """Record a kept token. Returns the trigger whose look follows it at once.

        The signals are those of the segment, and may run ahead of this token.
        """
        if not self._triggers:
            return None
        progress = self.progress
        progress.margins += margins[progress.since_look : progress.since_look + 1]
        progress.image_shares += image_shares[len(progress.image_shares) : (progress.since_look + 1) // SHARE_TOKENS]
        progress.token_index += 1
        progress.since_look += 1
        progress.text += piece
        progress.piece = piece
        newest = len(progress.text) - len(piece)
        for marker in ANSWER_MARKER.finditer(progress.text, max(0, newest - 48)):
            if marker.end() >= newest:
                self._answer_at, self._answer_token = marker.end(), progress.token_index
        return self._poll()

    def at_end(self) -> Trigger | None:
        """The trigger whose look follows the finished reply."""
        self.progress.piece, self.progress.ended = "", True
        self._spent = self._poll()
        self.progress.ended = False
        return self._spent

    def looked(self) -> None:
        progress = self.progress
        self._block = "" if self._policy.place in NEW_REPLY else open_block(self._block + progress.text)
        progress.looks += 1
        progress.since_look, progress.text, progress.piece = 0, "", ""
        progress.margins, progress.image_shares, self._sentence_start = [], [], 0
        self._due = self._answer_at = None
        may_go_on = progress.looks < self._policy.max_looks
        self._triggers = tuple(each for each in self._triggers if may_go_on and each is not self._spent)

    def give_up(self, reason: str) -> None:
        self._triggers, self._due, self._gave_up = (), None, reason

    def why_no_look(self) -> str | None:
        if self.progress.looks:
            return None
        if not self._policy.can_look:
            return "the policy takes no looks"
        if self._gave_up:
            return self._gave_up
        if all(trigger.is_models_call for trigger in self._policy.when):
            return "the model did not call for its image; another policy would make it look"
        written = self.progress.token_index
        ended = f"the reply ended after {written} token{'' if written == 1 else 's'}"
        if self._due is None:
            return f"{ended}, before {' or '.join(map(str, self._policy.when))} fired"
        obstacle = "in its final answer" if self._in_final_answer() else "before another sentence began"
        return f"{self._due} fired at token {self._due_at}, but {ended}, {obstacle}"

    def _judge_sentence(self) -> None:
        if self.progress.text[self._sentence_start :].isspace():  # the blank lines after a sentence end it again
            return
        self._sentence_start = len(self.progress.text)
        for trigger in self._triggers:
            if (
                trigger.judges_sentences
                and not self._due
                and not self._in_final_answer()
                and trigger.fires(self.progress)
            ):
                self._due, self._due_at = trigger, self.progress.token_index
        self.progress.margins = []

    def _poll(self) -> Trigger | None:
        for trigger in self._triggers:
            if trigger.judges_sentences or (trigger.waits_for_sentence and (self._due or self.progress.ended)):
                continue
            if trigger.fires(self.progress):
                if not trigger.waits_for_sentence:
                    return trigger
                self._due, self._due_at = trigger, self.progress.token_index
        return None

    def _in_final_answer(self) -> bool:
        text = self.progress.text
        if self._state.phase == "answering":
            return True
        if self._answer_at is None:
            return False
        box = text.rfind("\\boxed")
        if box >= 0 and text.count("{", box) > text.count("}", box):
            return True
        if REFLECTION_MARKER.search(text, self._answer_at):
            return False
        return self.progress.token_index - self._answer_token < _STATED_ANSWER_TOKENS

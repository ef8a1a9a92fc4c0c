"""A reply while it is written: whether it is reasoning, answering or done, and which of its text counts."""

from typing import Literal

from tvc.core.thinking import CLOSE_THINKING, THINK_CLOSE, ThinkingSplitter

_ANSWER_OPENINGS = ("<answer>", THINK_CLOSE)  # some models close a span that nothing opened


class ReplyState:
    def __init__(self, opens_thinking: bool = False, answer_cue: str | None = None) -> None:
        """With an `answer_cue` the model first describes the image, and is then asked for its answer."""
        self.phase: Literal["reasoning", "answering", "done"] = "reasoning"
        self.answer_cue, self.cued = answer_cue, False
        self.span_tokens = 0  # since the thinking span opened or, outside one, since the turn began
        self.thinking_tokens: int | None = None  # up to the end of the first span
        self._splitter, self._tokens, self._last_said = ThinkingSplitter(opens_thinking), 0, ""

    @property
    def thinking(self) -> bool:
        return self._splitter.thinking

    @property
    def awaits_cue(self) -> bool:
        """Whether it is in a description or a thinking span, which can be cut short for an answer."""
        return self.phase != "done" and not self.cued and (self.thinking or self.answer_cue is not None)

    @property
    def cues(self) -> list[str]:
        """What would now call for the answer."""
        closing = [CLOSE_THINKING] if self.thinking or not self.answer_cue else []
        return [*closing, self.answer_cue] if self.answer_cue else closing

    def write(self, text: str, tokens: int = 1) -> tuple[str, str]:
        """Take in the model's own text. Returns (more reasoning, more content)."""
        was_thinking = self.thinking
        reasoning, said = self._splitter.feed(text)
        self._tokens, self.span_tokens = self._tokens + tokens, self.span_tokens + tokens
        self._last_said = self._last_said[-7:] + said
        if self.phase == "done" or self.cued:
            return reasoning, said
        if self.thinking and not was_thinking:
            self.phase, self.span_tokens, self._last_said = "reasoning", tokens, ""
        elif was_thinking and not self.thinking:
            self.phase, self.thinking_tokens = "answering", self.thinking_tokens or self._tokens
        elif any(opening in self._last_said for opening in _ANSWER_OPENINGS):
            self.phase = "answering"
        return reasoning, said

    def insert(self, text: str, cues: bool = False, ends_turn: bool = False) -> tuple[str, str]:
        """Take in a bridge or a cue."""
        reasoning, said = self._splitter.feed(text)
        if cues:
            self.phase, self.cued = "answering", True
        if not ends_turn:
            return reasoning, said
        held = self._splitter.end_turn()
        self.phase, self.cued, self.span_tokens, self._last_said = "reasoning", False, 0, ""
        return reasoning + held[0], said + held[1]

    def finish(self) -> tuple[str, str]:
        """What was held back."""
        self.phase = "done"
        return self._splitter.end_turn()


class FinalReply:
    """Of all that a model says, the last answer alone. It can be taken piece by piece while it is written."""

    def __init__(self) -> None:
        self.untaken = ""
        self._last_taken = self._draft = ""
        self._after_look = False

    def write(self, said: str) -> None:
        if self._after_look and said:  # the image stood between: "5." and "5" are not 5.5
            before, self._after_look = self.untaken[-1:] or self._last_taken, False
            if before.strip() and said[0].strip():
                said = ("\n" if before in ".!?。" else " ") + said
        self.untaken += said

    def look(self, call: str, restarts: bool) -> str:
        """Returns what turns out to be no part of the reply: the model's call and, if a new reply begins, a draft."""
        said, kept = self.untaken, self.untaken.removesuffix(call)
        kept = kept.rstrip() if call else kept
        self.untaken, self._after_look = "" if restarts else kept, not restarts
        if restarts and kept.strip():
            self._draft = kept.strip()
        return said[len(self.untaken) :]

    def cue(self) -> str:
        """Returns what only led up to the answer."""
        said, self.untaken, self._draft, self._after_look = self.untaken, "", "", False
        return said

    def take(self, characters: int) -> str:
        """Only for text that no look or cue can set aside."""
        characters *= self._has_begun
        taken, self.untaken = self.untaken[:characters], self.untaken[characters:]
        self._last_taken = taken[-1:] or self._last_taken
        return taken

    def finish(self) -> str:
        """The rest. A reply that is empty leaves the one before it."""
        return self.untaken if self._has_begun else self._draft or self.untaken

    @property
    def _has_begun(self) -> bool:
        return bool(self._last_taken or self.untaken.strip())

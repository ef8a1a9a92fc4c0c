"""Where a reply stands: reasoning, answering or done. Whatever needs to know asks this."""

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

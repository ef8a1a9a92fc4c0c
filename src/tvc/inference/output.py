"""Reading a continuation token by token, until something ends the segment."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvc.core.loops import is_looping
from tvc.core.reply import ReplyState
from tvc.core.thinking import THINK_OPEN
from tvc.core.trace import FinishReason, Segment
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Continuation
from tvc.models.chat import Chat
from tvc.policy.look_scheduler import LookScheduler
from tvc.policy.triggers import Trigger

_PIECES_A_TOKEN = 2


class TokenLimits(NamedTuple):
    """How many more tokens a segment may have."""

    in_all: int
    in_reasoning: int  # less: an answer, and the cue for it, must still fit
    in_span: int  # of one thinking span, or of a description

    def left(self, state: ReplyState, written: int = 0) -> int:
        if not state.awaits_cue:
            return self.in_all - written
        return min(self.in_reasoning - written, self.in_span - state.span_tokens)


class OutputProcessor:
    """Follows one response across its segments. Without a `chat`, it reads a server's pieces of text."""

    def __init__(self, chat: Chat | None, state: ReplyState, looks: LookScheduler, emit: Callable[[str], None]) -> None:
        self._chat, self._state, self._looks, self._emit = chat, state, looks, emit
        self._since_cue: list[Any] = []

    def read(
        self, continuation: Continuation, limits: TokenLimits, begun: Sequence[int] = ()
    ) -> Coroutine[tuple[Segment, Trigger | None]]:
        """The tokens to keep, and the trigger whose look follows them. `begun` stand before the new ones."""
        chat, state = self._chat, self._state
        arrived: list[Any] = continuation.ids if chat else continuation.pieces
        decode: Callable[[Any], str] = chat.decoder() if chat else str
        if not chat:  # pieces are not tokens, so a server has the last word if it keeps to the limit
            limits = TokenLimits(*[limits.in_all * _PIECES_A_TOKEN] * 3)
        if state.cued:
            self._since_cue = []
        kept, text, trigger = 0, "", None
        ending: Any = None
        while not (ending or trigger):
            ended = continuation.ended  # read first: another thread's step may add a last token
            if limits.left(state, kept) < 1:
                ending = "length"
            elif kept < len(begun) + len(arrived):
                token = begun[kept] if kept < len(begun) else arrived[kept - len(begun)]
                piece = decode(token)
                if trigger := None if state.cued else self._looks.before(piece):
                    break
                if self._starts_another_question(text, piece):
                    ending = "stop"
                    break
                kept, text = kept + 1, text + piece
                self._emit(piece)
                ending, trigger = self._after(token, piece, continuation)
            elif ended:
                ending, trigger = ended, None if state.cued else self._looks.at_end()
            elif continuation.failure:
                raise continuation.failure
            else:
                yield
        if not chat:
            whole = continuation.usage if continuation.ended and kept == len(arrived) else None
            return Segment(text, (), (whole or {}).get("completion_tokens") or kept, ending or "look"), trigger
        ids = (*begun, *arrived)[:kept]
        unfinished_character = chat.decode(ids)[len(text) :]
        self._emit(unfinished_character)
        return Segment(
            text + unfinished_character,
            ids,
            ended=ending or "look",
            logprobs=tuple(continuation.logprobs[: max(0, kept - len(begun))]),
        ), trigger

    def _starts_another_question(self, text: str, piece: str) -> bool:
        """Cued with a question, a small model goes on to invent more of them."""
        asked = self._state.cued and self._state.answer_cue and piece.startswith("\n")
        return bool(asked and text.strip() and not text.rstrip().endswith(":"))

    def _after(self, token: Any, piece: str, continuation: Continuation) -> tuple[FinishReason | None, Trigger | None]:
        if self._state.phase == "done":
            return "stop", None
        self._state.write(piece)
        self._since_cue.append(token)
        join: Any = self._chat.decode if self._chat else "".join
        if is_looping(self._since_cue, join):
            return "loop", None
        return None, None if self._state.cued else self._looks.after(
            piece, continuation.margins, continuation.image_shares
        )


def opens_thinking(chat: Chat | None, continuation: Continuation) -> Coroutine[bool]:
    """Waits for as many tokens as it takes to tell."""
    while True:
        is_over = continuation.ended or continuation.failure
        arrived: list[Any] = (continuation.ids if chat else continuation.pieces)[: len(THINK_OPEN)]
        text = (chat.decode(arrived) if chat else "".join(arrived)).lstrip()
        if is_over or text.startswith(THINK_OPEN) or not THINK_OPEN.startswith(text) or len(arrived) == len(THINK_OPEN):
            return text.startswith(THINK_OPEN)
        yield

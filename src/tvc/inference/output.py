"""Reading a continuation token by token, until something ends the segment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvc.core.answers import THINK_CLOSE
from tvc.core.loops import is_looping
from tvc.core.thinking import ThinkingSplitter
from tvc.core.trace import FinishReason, Part, Segment, split_thinking
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Continuation
from tvc.models.renderer import Renderer
from tvc.policy.look_scheduler import LookScheduler
from tvc.policy.triggers import Trigger

_CLOSE_THINKING = f"\n{THINK_CLOSE}\n\n"
_ROOM_AFTER_DESCRIPTION = 64
_ROOM_AFTER_THINKING = 1024
_PIECES_A_TOKEN = 2


class TokenLimits(NamedTuple):
    """How many more tokens may be written."""

    in_all: int
    in_reasoning: int  # less: an answer, and the cue for it, must still fit


class OutputProcessor:
    """Follows one response across its segments."""

    def __init__(self, renderer: Renderer, look_scheduler: LookScheduler, emit: Callable[[str], None]) -> None:
        self._chat = renderer.family.chat
        self._look_scheduler = look_scheduler
        self._emit = emit
        self._describes = renderer.wording.answer_cue is not None
        self._splitter = ThinkingSplitter(renderer.opens_thinking)
        self._answer_cue = renderer.wording.answer_cue
        self.thinking_tokens: int | None = None  # once a thinking span has closed
        self.answer_tokens = _ROOM_AFTER_DESCRIPTION if self._describes else _ROOM_AFTER_THINKING
        self._ids: list[int] = []
        self._cued = self.halted = False
        self._can_cue = renderer.continues_replies

    def catch_up(self, earlier: Sequence[Part]) -> None:
        for part in earlier:
            split_thinking(self._splitter, part)

    def start_turn(self) -> None:
        self._splitter.end_turn()

    @property
    def _thinking(self) -> bool:
        return self._splitter.thinking and not self._cued

    @property
    def cues(self) -> list[str]:
        """What would now call for the answer."""
        closing = [_CLOSE_THINKING] if self._thinking or not self._answer_cue else []
        return [*closing, self._answer_cue] if self._answer_cue else closing

    @property
    def _reasoning(self) -> bool:
        return not self._cued and (self._describes or self._thinking)

    def limit(self, room: TokenLimits) -> int:
        return room.in_reasoning if self._reasoning and self._can_cue else room.in_all

    def needs_cue(self, ending: FinishReason) -> bool:
        """A description always leads to the cue; a thinking span only where it had to be cut."""
        return self._reasoning and self._can_cue and not self.halted and (self._describes or ending != "stop")

    def cued(self) -> None:
        self._cued, self._ids = True, []

    def read(
        self, continuation: Continuation, room: TokenLimits, begun: Sequence[int] = ()
    ) -> Coroutine[tuple[Segment, Trigger | FinishReason]]:
        """The tokens to keep, and the trigger or the reason that ended them. `begun` stand before the new ones."""
        decode = self._chat.decoder()
        kept, text = 0, ""
        ending: Trigger | FinishReason | None = None
        while ending is None:
            ended = continuation.ended  # read first: another thread's step may add a last token
            # Pieces of text are not tokens, so a server that sends those has the last word if it keeps to the limit.
            if kept >= self.limit(room) * (1 if self._can_cue else _PIECES_A_TOKEN):
                ending = "length"
            elif kept < len(begun) + len(continuation.ids):
                token = begun[kept] if kept < len(begun) else continuation.ids[kept - len(begun)]
                piece = decode(token)
                if ending := self._ending_before(text, piece):
                    break
                kept, text = kept + 1, text + piece
                self._emit(piece)
                ending = "stop" if self.halted else self._ending_after(token, piece, continuation)
            elif ended:
                ending = (None if self._cued else self._look_scheduler.at_end()) or ended
            elif continuation.failure:
                raise continuation.failure
            else:
                yield
        ids = [*begun, *continuation.ids][:kept]
        if not self._can_cue:
            whole = continuation.usage if continuation.ended and kept == len(continuation.ids) else None
            return Segment(text, (), (whole or {}).get("completion_tokens") or kept), ending
        unfinished_character = self._chat.decode(ids)[len(text) :]
        self._emit(unfinished_character)
        return Segment(text + unfinished_character, tuple(ids)), ending

    def _ending_before(self, text: str, piece: str) -> Trigger | FinishReason | None:
        if not self._cued:
            return self._look_scheduler.before(piece)
        # Cued with a question, a small model goes on to invent more of them.
        answered = self._describes and piece.startswith("\n") and text.strip() and not text.rstrip().endswith(":")
        return "stop" if answered else None

    def _ending_after(self, token: int, piece: str, continuation: Continuation) -> Trigger | FinishReason | None:
        self._ids.append(token)
        was_thinking = self._thinking
        self._splitter.feed(piece)
        if was_thinking and not self._thinking and self.thinking_tokens is None:
            self.thinking_tokens = len(self._ids)
        trigger = (
            None if self._cued else self._look_scheduler.after(piece, continuation.margins, continuation.image_shares)
        )
        return "loop" if is_looping(self._ids, self._chat.decode) else trigger

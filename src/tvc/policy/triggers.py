"""Triggers: each says when a look is due."""

import re
from dataclasses import dataclass

from tvc.errors import InputError, unknown

REFLECTION_MARKER = re.compile(
    r"(?:^|[.!?。！？\n])[\s*_#>-]*(?:(?:but|oh|no|okay|ok),? )?"
    r"(?:(?:wait|hmm+|alternatively|actually|hold on|on second thought"
    r"|let(?: me| us|'s|’s) (?:re-?(?:check|examine|consider|read|think|evaluate)|double[- ]check|check|verify)"
    r")(?=\W)|等等|等一下|不对|让我再)",
    re.IGNORECASE,
)
# A model that has just looked often opens with another "Wait".
REFLECTION_COOLDOWN_TOKENS = 64


@dataclass
class Progress:
    """What a trigger sees, after each token and once more when the reply ends."""

    bridge: str
    token_index: int = 0
    looks: int = 0
    since_look: int = 0  # tokens since the last look, or since the start
    text: str = ""  # written since the last look
    piece: str = ""  # the end of `text` that the newest token added
    ended: bool = False
    draft_tokens: int = 0  # length of the reply without any look, for triggers that need a draft


class Trigger:
    needs_draft = False
    waits_for_sentence = True

    def fires(self, progress: Progress) -> bool:
        raise NotImplementedError

    def __str__(self) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Midpoint(Trigger):
    """The paper's r = 0.5 L. L is only known from a finished draft."""

    needs_draft = True

    def fires(self, progress: Progress) -> bool:
        return progress.token_index == max(1, progress.draft_tokens // 2) and progress.since_look > 0


@dataclass(frozen=True)
class Every(Trigger):
    tokens: int

    def fires(self, progress: Progress) -> bool:
        return progress.since_look >= self.tokens

    def __str__(self) -> str:
        return f"every:{self.tokens}"


@dataclass(frozen=True)
class Reflection(Trigger):
    """A sentence opens with a marker such as "Wait"."""

    def fires(self, progress: Progress) -> bool:
        if progress.looks and progress.since_look < REFLECTION_COOLDOWN_TOKENS:
            return False
        newest = len(progress.text) - len(progress.piece)
        markers = REFLECTION_MARKER.finditer(progress.text, max(0, newest - 40))
        return any(marker.end() >= newest for marker in markers)


@dataclass(frozen=True)
class Bridge(Trigger):
    """The model asks for the image by writing the bridge, as it was trained to."""

    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        reach = len(progress.bridge) + len(progress.piece) - 1
        return bool(progress.piece) and progress.bridge in progress.text[-reach:]


@dataclass(frozen=True)
class Answer(Trigger):
    """The first whole reply has ended, as in the paper's case study."""

    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        return progress.ended


_PLAIN: dict[str, Trigger] = {str(trigger): trigger for trigger in (Midpoint(), Reflection(), Bridge(), Answer())}


def parse_trigger(text: str) -> Trigger:
    name, colon, argument = (part.strip() for part in text.lower().partition(":"))
    if name == "every":
        if not re.fullmatch(r"[0-9]{1,9}", argument) or int(argument) < 1:
            raise InputError(f"Trigger {text[:80]!r} needs a positive number of tokens, as in every:256.")
        return Every(int(argument))
    if name not in _PLAIN or colon:
        raise unknown("trigger", text, [*_PLAIN, "every:N"])
    return _PLAIN[name]

"""Triggers: each says when a look is due."""

import re
from dataclasses import dataclass, field
from statistics import fmean

from tvc.core.calls import TOOL_CALL_END, place_at_end
from tvc.core.context import Signal

REFLECTION_MARKER = re.compile(
    r"(?:^|[.!?。！？\n])[\s*_#>-]{0,40}+(?:(?:but|oh|no|okay|ok),? )?"
    r"(?:(?:wait|hmm+|alternatively|actually|hold on|on second thought"
    r"|let(?: me| us|'s|’s) (?:re-?(?:check|examine|consider|read|think|evaluate)|double[- ]check|check|verify)"
    r")(?=\W)|等等|等一下|不对|让我再)",
    re.IGNORECASE,
)
# A model that has just looked often opens with another "Wait", or hesitates.
COOLDOWN_TOKENS = 64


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
    margins: list[float] = field(default_factory=list)  # for each token of this sentence, with the signal `margin`
    image_shares: list[float] = field(default_factory=list)  # since the last look, with the signal `attention`

    @property
    def cooling_down(self) -> bool:
        return self.looks > 0 and self.since_look < COOLDOWN_TOKENS


class Trigger:
    needs_draft = False
    waits_for_sentence = True
    judges_sentences = False  # asked only when a sentence has ended, and not after each token
    counts_tokens = False
    before_reply = False
    is_models_call = False  # the model has written the bridge, so the look adds none
    signals: tuple[Signal, ...] = ()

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
class Start(Trigger):
    """Before the reply's first token."""

    before_reply = True
    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        return False


@dataclass(frozen=True)
class Every(Trigger):
    tokens: int
    counts_tokens = True

    def fires(self, progress: Progress) -> bool:
        return progress.since_look >= self.tokens

    def __str__(self) -> str:
        return f"every:{self.tokens}"


@dataclass(frozen=True)
class Reflection(Trigger):
    """A sentence opens with a marker such as "Wait"."""

    def fires(self, progress: Progress) -> bool:
        if progress.cooling_down:
            return False
        newest = len(progress.text) - len(progress.piece)
        markers = REFLECTION_MARKER.finditer(progress.text, max(0, newest - 40))
        return any(marker.end() >= newest for marker in markers)


@dataclass(frozen=True)
class Bridge(Trigger):
    """The model asks for the image by writing the bridge, as it was trained to."""

    is_models_call = True
    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        reach = len(progress.bridge) + len(progress.piece) - 1
        return bool(progress.piece) and progress.bridge in progress.text[-reach:]


@dataclass(frozen=True)
class Box(Trigger):
    """The model writes the bridge, and then the page and the box that it wants."""

    is_models_call = True
    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        return "]" in progress.piece and bool(place_at_end(progress.text))


@dataclass(frozen=True)
class Tool(Trigger):
    """The model calls the zoom tool, which the prompt offers it."""

    is_models_call = True
    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        return ">" in progress.piece and progress.text.rstrip().endswith(TOOL_CALL_END)


@dataclass(frozen=True)
class Answer(Trigger):
    """The first whole reply has ended, as in the paper's case study."""

    waits_for_sentence = False

    def fires(self, progress: Progress) -> bool:
        return progress.ended


@dataclass(frozen=True)
class Margin(Trigger):
    """A sentence of low confidence, as in DaP-ICoT (arXiv 2603.21754)."""

    below: float
    judges_sentences = True
    signals = ("margin",)

    def fires(self, progress: Progress) -> bool:
        return not progress.cooling_down and fmean(progress.margins) < self.below

    def __str__(self) -> str:
        return f"margin:{self.below!r}"


@dataclass(frozen=True)
class Attention(Trigger):
    """Attention on the image has faded. A look changes what there is to attend to, so it sets a new early level."""

    below: float
    signals = ("attention",)

    def fires(self, progress: Progress) -> bool:
        shares = progress.image_shares
        return len(shares) > 1 and shares[-1] < self.below * shares[0]

    def __str__(self) -> str:
        return f"attention:{self.below!r}"

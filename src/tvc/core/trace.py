"""What a model reasoned: segments of its own text, and what was put between them."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from tvc.core.answers import THINK_CLOSE, THINK_OPEN, extract_answer
from tvc.core.thinking import ThinkingSplitter

Place = Literal["move", "append", "turn"]
Show = Literal["image", "nothing", "blank"]
FinishReason = Literal["stop", "length", "loop"]


@dataclass(frozen=True)
class Segment:
    """Text that the model wrote without interruption. The ids are kept because re-encoding can change them."""

    text: str
    ids: tuple[int, ...]
    counted: int = 0  # its tokens, where a server wrote it and gave no ids


@dataclass(frozen=True)
class Look:
    """One look back at the image, after `token_index` tokens of the response."""

    token_index: int
    place: Place
    pool: int
    show: Show
    bridge: str  # empty where the model wrote the bridge itself
    trigger: str
    image_tokens: int | None  # None where a server does not say
    select: str | None = None  # the compressor, if one took the place of pooling
    cells: tuple[tuple[int, ...], ...] | None = None  # those that it kept of each image
    sent_sizes: tuple[tuple[int, int], ...] | None = None  # of the images sent to a server, which cannot pool

    @property
    def text(self) -> str:
        lead_in = f"\n{self.bridge}" if self.bridge else ""
        return lead_in + "\n" if self.place == "turn" else lead_in

    @property
    def restarts_reply(self) -> bool:
        return self.place == "turn" or self.trigger == "answer"

    def describe(self) -> str:
        how = f" selected by {self.select}" if self.select else f" pooled {self.pool}x{self.pool}" * (self.pool > 1)
        if self.sent_sizes:
            how = " sent at " + ", ".join(f"{width}x{height}" for width, height in self.sent_sizes) + " pixels"
        tokens = f", {self.image_tokens} tokens" if self.image_tokens else ""
        shown = "nothing shown" if self.show == "nothing" else f"{self.show}{how}{tokens}"
        return f"look at token {self.token_index} ({self.trigger}, {self.place}): {shown}"


@dataclass(frozen=True)
class Cue:
    """Text put in to close the reasoning and call for the answer. `reason` is why the reasoning ended."""

    token_index: int
    text: str
    reason: FinishReason


Part = Segment | Look | Cue
_KINDS = {"stretch": Segment, "look": Look, "cue": Cue}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def split_thinking(splitter: ThinkingSplitter, event: str | Part) -> list[tuple[str, str]]:
    """(reasoning, content) pieces. After a look in a user's turn, a new reply begins."""
    pieces = [splitter.feed(event if isinstance(event, str) else event.text)]
    return [*pieces, splitter.end_turn()] if isinstance(event, Look) and event.place == "turn" else pieces


@dataclass(frozen=True)
class Trace:
    parts: tuple[Part, ...] = ()
    prompt_tokens: int = 0
    finish_reason: FinishReason = "stop"
    no_look_reason: str | None = None
    opens_thinking: bool = False  # whether the prompt ends with an open think tag

    def then(self, part: Part) -> "Trace":
        return replace(self, parts=(*self.parts, part))

    @property
    def text(self) -> str:
        """All that the model wrote, with the bridges and cues."""
        return "".join(part.text for part in self.parts)

    @property
    def token_ids(self) -> list[int]:
        return [token for part in self.parts if isinstance(part, Segment) for token in part.ids]

    @property
    def completion_tokens(self) -> int:
        return sum(len(part.ids) or part.counted for part in self.parts if isinstance(part, Segment))

    @property
    def looks(self) -> list[Look]:
        return [part for part in self.parts if isinstance(part, Look)]

    @property
    def reply(self) -> str:
        """The model's last reply, without bridges. One that adds nothing leaves the previous reply standing."""
        standing = current = ""
        for part in self.parts:
            if isinstance(part, Segment):
                current += part.text
            elif isinstance(part, Cue):
                standing = current = ""
            elif part.restarts_reply:
                standing, current = current.strip() or standing, ""
            else:  # the image stood between: "5." and "5" are not 5.5
                current += "\n" if current.rstrip().endswith((".", "!", "?", "。")) else " "
        never_closed = self.opens_thinking and THINK_CLOSE not in self.text
        return THINK_OPEN * never_closed + (current.strip() or standing)

    @property
    def reasoning(self) -> str:
        """The text within the thinking span, if there is one."""
        return self._split()[0]

    @property
    def content(self) -> str:
        """The text outside the thinking span."""
        return self._split()[1]

    def _split(self) -> list[str]:
        splitter = ThinkingSplitter(self.opens_thinking)
        pieces = [piece for part in self.parts for piece in split_thinking(splitter, part)]
        return ["".join(side) for side in zip(*pieces, splitter.end_turn(), strict=True)]

    @property
    def finished(self) -> bool:
        """Whether the reply came to an end of its own, or to a cued answer."""
        return self.finish_reason == "stop" or any(isinstance(part, Cue) for part in self.parts)

    @property
    def answer(self) -> str:
        """The answer that the reply marks as final or, where it marks none, the whole reply."""
        return extract_answer(self.reply)

    def to_dict(self) -> dict[str, Any]:
        ends = accumulate(len(part.text) for part in self.parts)
        placed = [(part, {**vars(part), "text_offset": end}) for part, end in zip(self.parts, ends, strict=True)]
        reasoning, content = self._split()
        return {
            "text": self.text,
            "reasoning": reasoning,
            "content": content,
            "answer": self.answer,
            "finish_reason": self.finish_reason,
            "looks": [fields for part, fields in placed if isinstance(part, Look)],
            "no_look_reason": self.no_look_reason,
            "cues": [fields for part, fields in placed if isinstance(part, Cue)],
            "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens},
        }

    def to_record(self) -> dict[str, Any]:
        """The stored form, which loses nothing."""
        return vars(self) | {"parts": [{"kind": _NAMES[type(part)], **vars(part)} for part in self.parts]}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trace":
        def part(kind: str, **fields: Any) -> Part:
            if "ids" in fields:
                fields["ids"] = tuple(fields["ids"])
            for name in ("cells", "sent_sizes"):
                if fields.get(name) is not None:
                    fields[name] = tuple(map(tuple, fields[name]))
            return _KINDS[kind](**fields)

        return replace(cls(**record), parts=tuple(part(**fields) for fields in record["parts"]))

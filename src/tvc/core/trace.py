"""What a model reasoned: segments of its own text, and what was put between them."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from tvc.core.answers import extract_answer
from tvc.core.context import LookView
from tvc.core.reply import ReplyState
from tvc.core.thinking import with_thinking

Place = Literal["move", "append", "turn"]
Show = Literal["image", "nothing", "blank"]
FinishReason = Literal["stop", "length", "loop"]


@dataclass(frozen=True)
class Segment:
    """Text that the model wrote without interruption. The ids are kept because re-encoding can change them."""

    text: str
    ids: tuple[int, ...]
    counted: int = 0  # its tokens, where a server wrote it and gave no ids
    ended: FinishReason | Literal["look"] = "stop"  # `look` where one interrupted it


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
    views: tuple[LookView, ...] = ()  # a trace of format 1 lists none

    @property
    def text(self) -> str:
        lead_in = f"\n{self.bridge}" if self.bridge else ""
        return lead_in + "\n" if self.place == "turn" else lead_in

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Look":
        return cls(**_frozen(record) | {"views": tuple(LookView(**_frozen(view)) for view in record.get("views", ()))})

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
_KINDS = {Segment: "stretch", Look: "look", Cue: "cue"}  # as they are stored


def follow(state: ReplyState, event: str | Part) -> tuple[str, str]:
    """Bring the state past a token's text or a whole part. Returns (more reasoning, more content)."""
    if isinstance(event, str | Segment):
        return state.write(event) if isinstance(event, str) else state.write(event.text, len(event.ids))
    return state.insert(event.text, cues=isinstance(event, Cue), ends_turn=getattr(event, "place", "") == "turn")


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
        """The last answer alone, without thinking, drafts or bridges. One that is empty leaves the one before."""
        state, standing, current = ReplyState(self.opens_thinking), "", ""
        for before, part in zip([None, *self.parts], self.parts, strict=False):
            _, said = follow(state, part)
            if isinstance(part, Segment):
                current += said
            elif isinstance(part, Cue):
                standing = current = ""
            elif part.place == "turn" or (isinstance(before, Segment) and before.ended != "look"):
                standing, current = current.strip() or standing, ""
            else:  # the image stood between: "5." and "5" are not 5.5
                current += "\n" if current.rstrip().endswith((".", "!", "?", "。")) else " "
        # A model may state its answer before it closes its thinking, and add nothing.
        only_thought = "" if state.thinking else with_thinking(self.reasoning, "")
        return (current + state.finish()[1]).strip() or standing or only_thought

    @property
    def reasoning(self) -> str:
        """The text within the thinking span, if there is one."""
        return self._split()[0]

    @property
    def content(self) -> str:
        """The text outside the thinking span."""
        return self._split()[1]

    def _split(self) -> list[str]:
        state = ReplyState(self.opens_thinking)
        return [
            "".join(side) for side in zip(*(follow(state, part) for part in self.parts), state.finish(), strict=True)
        ]

    @property
    def finished(self) -> bool:
        """Whether the answer is whole, even if the reasoning before it had to be cut."""
        return all(part.ended == "stop" for part in self.parts[-1:] if isinstance(part, Segment))

    @property
    def answer(self) -> str:
        """The answer that the reply marks as final or, where it marks none, the whole reply."""
        return extract_answer(self.reply)

    def to_dict(self) -> dict[str, Any]:
        ends = accumulate(len(part.text) for part in self.parts)
        placed = [
            (part, {**asdict(part), "text_offset": end})
            for part, end in zip(self.parts, ends, strict=True)
            if not isinstance(part, Segment)
        ]
        reasoning, content = self._split()
        return {
            "text": self.text,
            "reasoning": reasoning,
            "content": content,
            "answer": self.answer,
            "finish_reason": self.finish_reason,
            "finished": self.finished,
            "looks": json.loads(json.dumps([fields for part, fields in placed if isinstance(part, Look)])),
            "no_look_reason": self.no_look_reason,
            "cues": [fields for part, fields in placed if isinstance(part, Cue)],
            "usage": {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens},
        }

    def to_record(self) -> dict[str, Any]:
        """The stored form, which loses nothing."""
        return vars(self) | {
            "parts": [
                {"kind": _KINDS[type(part)], **(asdict(part) if isinstance(part, Look) else vars(part))}
                for part in self.parts
            ]
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trace":
        def part(index: int, kind: str, **fields: Any) -> Part:
            if kind == "stretch":
                return Segment(**{"ended": _ending_in_format_1(record, index)} | _frozen(fields))
            return Look.from_record(fields) if kind == "look" else Cue(**fields)

        return replace(
            cls(**record), parts=tuple(part(index, **fields) for index, fields in enumerate(record["parts"]))
        )


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _frozen(each) for name, each in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _ending_in_format_1(record: dict[str, Any], index: int) -> str:
    """Format 1 did not store how a segment ended. What follows it tells, except for an answer after a cut."""
    parts = record["parts"]
    if following := parts[index + 1 : index + 2]:
        return following[0].get("reason") or ("stop" if following[0].get("trigger") == "answer" else "look")
    return "stop" if any(part.get("reason", "stop") != "stop" for part in parts) else record["finish_reason"]

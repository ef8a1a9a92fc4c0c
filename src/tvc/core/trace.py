"""What a model reasoned: segments of its own text, and what was put between them."""

import json
from dataclasses import asdict, dataclass, field, replace
from html import escape
from itertools import accumulate, takewhile
from typing import Any, Literal

from tvc.core.answers import extract_answer
from tvc.core.context import LookView
from tvc.core.images import Picture
from tvc.core.reply import FinalReply, ReplyState
from tvc.core.thinking import with_thinking
from tvc.core.thumbnails import image_uri, with_boxes

Place = Literal["move", "append", "turn", "prompt"]
NEW_REPLY = ("turn", "prompt")  # the places after which one begins
Show = Literal["image", "nothing", "blank"]
FinishReason = Literal["stop", "length", "loop"]


# A token's log-probability before any penalty, temperature or constraint, and the likeliest (id, log-probability).
Logprobs = tuple[float, tuple[tuple[int, float], ...]]


@dataclass(frozen=True)
class Segment:
    """Text that the model wrote without interruption. The ids are kept because re-encoding can change them."""

    text: str
    ids: tuple[int, ...]
    counted: int = 0  # its tokens, where a server wrote it and gave no ids
    ended: FinishReason | Literal["look"] = "stop"  # `look` where one interrupted it
    logprobs: tuple[Logprobs, ...] = ()  # if they were asked for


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
    call: str = ""  # the end of the text before it, with which the model asked for it
    cue: str = ""  # follows the images, and asks the question again

    @property
    def text(self) -> str:
        lead_in = f"\n{self.bridge}" if self.bridge else ""
        return lead_in + "\n" if self.place == "turn" or (self.place == "prompt" and self.token_index) else lead_in

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Look":
        return cls(**_frozen(record) | {"views": tuple(LookView(**_frozen(view)) for view in record.get("views", ()))})

    def describe(self) -> str:
        how = f" selected by {self.select}" if self.select else f" pooled {self.pool}x{self.pool}" * (self.pool > 1)
        if crops := [view for view in self.views if view.is_crop]:
            how = " " + "; ".join(f"{view.image} at {'/'.join(f'{edge:.2f}' for edge in view.box)}" for view in crops)
        if self.sent_sizes:
            how = " sent at " + ", ".join(f"{width}x{height}" for width, height in self.sent_sizes) + " pixels"
        tokens = f", {self.image_tokens} tokens" if self.image_tokens else ""
        shown = "nothing shown" if self.show == "nothing" else f"{self.show}{how}{tokens}"
        asked = ", then the question" * bool(self.cue)
        return f"look at token {self.token_index} ({self.trigger}, {self.place}): {shown}{asked}"


@dataclass(frozen=True)
class Cue:
    """Text put in to close the reasoning and call for the answer. `reason` is why the reasoning ended."""

    token_index: int
    text: str
    reason: FinishReason


Part = Segment | Look | Cue
_KINDS = {Segment: "stretch", Look: "look", Cue: "cue"}  # as they are stored


def total_if_known(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def follow(state: ReplyState, event: str | Part) -> tuple[str, str]:
    """Bring the state past a token's text or a whole part. Returns (more reasoning, more content)."""
    if isinstance(event, str | Segment):
        return state.write(event) if isinstance(event, str) else state.write(event.text, len(event.ids))
    return state.insert(event.text, cues=isinstance(event, Cue), ends_turn=getattr(event, "place", "") in NEW_REPLY)


@dataclass(frozen=True, repr=False)
class Trace:
    parts: tuple[Part, ...] = ()
    prompt_tokens: int = 0
    finish_reason: FinishReason = "stop"
    no_look_reason: str | None = None
    opens_thinking: bool = False  # whether the prompt ends with an open think tag
    prompt_image_tokens: int | None = None  # None where a server does not say
    pictures: tuple[Picture, ...] = field(default=(), compare=False, repr=False)  # to show its looks; never stored

    def __str__(self) -> str:
        """The response, with a line in brackets for each look."""
        return "".join(
            f"{part.text.rstrip()}\n[{part.describe()}]\n" if isinstance(part, Look) else part.text
            for part in self.parts
        ).strip()

    def __repr__(self) -> str:
        return f"<Trace of {self.completion_tokens} tokens and {len(self.looks)} looks: {self.reply!r:.80}>"

    def _repr_html_(self) -> str:
        """For a notebook."""
        pieces = (self._look_html(part) if isinstance(part, Look) else escape(part.text) for part in self.parts)
        return f'<div style="white-space: pre-wrap">{"".join(pieces).strip()}</div>'

    def _look_html(self, look: Look) -> str:
        images = "".join(
            f'<img alt="What was shown" src="{image_uri(each)}">' for each in with_boxes(self.pictures, look.views)
        )
        return f"<blockquote><i>{escape(look.text.strip())}</i> {escape(look.describe())}<br>{images}</blockquote>"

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
    def chain_tokens(self) -> int:
        """The length of the reasoning. An answer that had to be cued is not part of it."""
        return Trace(tuple(takewhile(lambda part: not isinstance(part, Cue), self.parts))).completion_tokens

    @property
    def logprobs(self) -> list[float]:
        """One for each of `token_ids`, if the option `logprobs` was given."""
        return [own for part in self.parts if isinstance(part, Segment) for own, _ in part.logprobs]

    @property
    def image_tokens(self) -> int | None:
        """In the prompt and in all looks."""
        return total_if_known([self.prompt_image_tokens, *(look.image_tokens for look in self.looks)])

    @property
    def looks(self) -> list[Look]:
        return [part for part in self.parts if isinstance(part, Look)]

    def is_restarted_by(self, look: Look) -> bool:
        """Whether a new reply begins after this look, if it comes next."""
        return look.place in NEW_REPLY or any(
            isinstance(last, Segment) and last.ended != "look" for last in self.parts[-1:]
        )

    @property
    def reply(self) -> str:
        """The last answer alone, without thinking, drafts or bridges. One that is empty leaves the one before."""
        state, final = ReplyState(self.opens_thinking), FinalReply()
        for index, part in enumerate(self.parts):
            _, said = follow(state, part)
            if isinstance(part, Segment):
                final.write(said)
            elif isinstance(part, Cue):
                final.cue()
            else:
                final.look(part.call, Trace(self.parts[index - 1 : index]).is_restarted_by(part))
        # A model may state its answer before it closes its thinking, and add nothing.
        only_thought = "" if state.thinking else with_thinking(self.reasoning, "")
        final.write(state.finish()[1])
        return final.finish().strip() or only_thought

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
            "final_reply": self.reply,
            **({"logprobs": self.logprobs} if self.logprobs else {}),
            "looks": json.loads(json.dumps([fields for part, fields in placed if isinstance(part, Look)])),
            "no_look_reason": self.no_look_reason,
            "cues": [fields for part, fields in placed if isinstance(part, Cue)],
            "usage": {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "image_tokens": self.image_tokens,
            },
        }

    def to_record(self) -> dict[str, Any]:
        """The stored form, which loses nothing."""
        return {name: value for name, value in vars(self).items() if name != "pictures"} | {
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

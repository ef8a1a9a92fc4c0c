"""One reply as a client receives it: reasoning apart from content, and ended at a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import starmap

from tvc.core.calls import may_become_place
from tvc.core.reply import ReplyState
from tvc.core.storage import Record
from tvc.core.thinking import read_thinking
from tvc.core.trace import NEW_REPLY, Look, Segment, Trace, follow
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Engine
from tvc.inference.reasoner import Event, Reasoner
from tvc.models.renderer import Renderer
from tvc.policy import Policy
from tvc.policy.triggers import Box


class StopFinder:
    """Passes text on, up to the first stop string. What may become one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""

    def feed(self, piece: str) -> str:
        if self.found is not None or not self._stops:
            return piece if self.found is None else ""
        text = self._held + piece
        if ends := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.found = min(ends)
            self._held = ""
            return text[:at]
        open_at = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        settled = next(open_at, len(text))
        self._held = text[settled:]
        return text[:settled]

    def take_out(self, piece: str) -> tuple[str, str]:
        """Like `feed`, but the text goes on after a stop string. Returns (the text, the stop string if one ended)."""
        text, passed = self._held + piece, self.feed(piece)
        found, self.found = self.found or "", None
        return passed + (self.feed(text[len(passed) + len(found) :]) if found else ""), found

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Choice:
    """`send` gets each chunk's choice, on the engine's thread.

    Content is what a person should read. Thinking, descriptions, bridges, cues and drafts are reasoning.
    """

    def __init__(self, index: int, renderer: Renderer, stops: Sequence[str], send: Callable[[Record], None]) -> None:
        self._index, self._renderer, self._send = index, renderer, send
        self._state, self._stops = ReplyState(renderer.opens_thinking), StopFinder(stops)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._held = ""  # until it is known to be no draft
        self._last_said = ""
        self._may_be_draft = self._after_look = False
        self._place: str | None = None  # what has followed a bridge, while it may be a page and a box
        self.trace = Trace()

    def write(self, engine: Engine, policy: Policy) -> Coroutine[None]:
        self._reasoner = Reasoner(engine, self._renderer, policy, self._index, self._hear)
        self._names_place, self._look_restarts = Box() in policy.when, policy.place in NEW_REPLY
        self._calls = StopFinder([policy.bridge_text] if any(each.is_models_call for each in policy.when) else [])
        self.trace = yield from self._reasoner.run()
        reasoning, content = self._state.finish()
        content = self._held + (self._place or "") + self._calls.flush() + content
        if self._may_be_draft and not "".join([*self._content, content]).strip():  # the draft stands
            content = read_thinking(self.trace.reply).content
        self._say(reasoning, self._stops.feed(content) + self._stops.flush())
        self._send(self._ending() | {"delta": {}})

    def whole(self) -> Record:
        message = {"role": "assistant", "content": "".join(self._content)}
        return self._ending() | {"message": message | _as_reasoning("".join(self._reasoning))}

    def _hear(self, event: Event) -> None:
        reasoning, said = follow(self._state, event)
        if not isinstance(event, str):
            restarts = not isinstance(event, Look) or self._reasoner.has_restarted
            self._held, place, self._place = self._held + self._calls.flush(), self._place or "", None
            self._say(self._held * restarts + place + reasoning + said, "")
            self._held, self._after_look = "" if restarts else self._held, not restarts
        elif self._reasoner.will_be_cued:
            self._say(reasoning + said, "")
        else:
            said, bridge = self._calls.take_out(said)
            if bridge and self._look_restarts:  # all before it was a draft
                reasoning, self._held, said = reasoning + self._held + said, "", ""
            reasoning += bridge
            if self._place is not None:
                self._place, said = (
                    (self._place + said, "") if may_become_place(self._place + said) else (None, self._place + said)
                )
            elif bridge and self._names_place:
                self._place = ""
            if self._after_look and said:  # the image stood between: "5." and "5" are not 5.5
                touches = self._last_said.strip() and said[0].strip()
                said, self._after_look = f" {said}" if touches else said, False
            self._last_said = said[-1:] or self._last_said
            self._held += said
            self._may_be_draft |= (holds := self._reasoner.may_restart)
            self._say(reasoning, "" if holds else self._stops.feed(self._held))
            self._held = self._held if holds else ""
        if self._stops.found is not None:
            self._reasoner.halt()
        if isinstance(event, Look):
            self._send({"index": self._index, "delta": {}, "finish_reason": None, "look": asdict(event)})

    def _logprobs(self) -> Record | None:
        """Of every token that the model wrote, reasoning included."""
        if self._renderer.options.logprobs is None:
            return None
        decode = self._renderer.family.chat.tokenizer.decode

        def entry(token: int, logprob: float) -> Record:
            return {
                "token": (text := decode(token)),
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        segments = [part for part in self.trace.parts if isinstance(part, Segment)]
        pairs = (pair for part in segments for pair in zip(part.ids, part.logprobs, strict=True))
        return {
            "content": [entry(token, own) | {"top_logprobs": list(starmap(entry, top))} for token, (own, top) in pairs]
        }

    def _say(self, reasoning: str, content: str) -> None:
        if reasoning or content:
            self._reasoning.append(reasoning)
            self._content.append(content)
            delta = _as_reasoning(reasoning) | ({"content": content} if content else {})
            self._send({"index": self._index, "delta": delta, "finish_reason": None})

    def _ending(self) -> Record:
        told, stop = self.trace.to_dict(), self._stops.found
        return {
            "index": self._index,
            "finish_reason": "stop" if stop or self.trace.finished else "length",
            "stop_reason": stop or ("loop" if self.trace.finish_reason == "loop" else None),
            "logprobs": self._logprobs(),
            "looks": told["looks"],
            "no_look_reason": told["no_look_reason"],
        }


def _as_reasoning(text: str) -> Record:
    """Clients know the field by one name or the other."""
    return {"reasoning": text, "reasoning_content": text} if text else {}

"""One reply as a client receives it: reasoning apart from content, and ended at a stop string."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import starmap

from tvc.core.calls import start_of_call
from tvc.core.reply import FinalReply, ReplyState
from tvc.core.storage import Record
from tvc.core.trace import Cue, Look, Segment, Trace, follow
from tvc.engine.coroutines import Coroutine
from tvc.engine.protocol import Engine
from tvc.inference.reasoner import Event, Reasoner
from tvc.models.renderer import Renderer
from tvc.policy import Policy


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

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Choice:
    """`send` gets each chunk's choice, on the engine's thread.

    Content is what a person should read. Thinking, descriptions, bridges, cues and drafts are reasoning.
    """

    def __init__(self, index: int, renderer: Renderer, stops: Sequence[str], send: Callable[[Record], None]) -> None:
        self._index, self._renderer, self._send = index, renderer, send
        self._state, self._final, self._stops = ReplyState(renderer.opens_thinking), FinalReply(), StopFinder(stops)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self.trace = Trace()

    def write(self, engine: Engine, policy: Policy) -> Coroutine[None]:
        self._reasoner = Reasoner(engine, self._renderer, policy, self._index, self._hear)
        self._call_opening = policy.call_opening
        self.trace = yield from self._reasoner.run()
        reasoning, said = self._state.finish()
        self._final.write(said)
        self._say(reasoning, self._stops.feed(self._final.finish()) + self._stops.flush())
        self._send(self._ending() | {"delta": {}})

    def whole(self) -> Record:
        message = {"role": "assistant", "content": "".join(self._content)}
        return self._ending() | {"message": message | _as_reasoning("".join(self._reasoning))}

    def _hear(self, event: Event) -> None:
        reasoner, final = self._reasoner, self._final
        reasoning, said = follow(self._state, event)
        if isinstance(event, Look):
            self._say(final.look(event.call, reasoner.has_restarted) + reasoning + said, "")
            self._send({"index": self._index, "delta": {}, "finish_reason": None, "look": asdict(event)})
        elif isinstance(event, Cue):
            self._say(final.cue() + reasoning + said, "")
        elif reasoner.will_be_cued:
            self._say(reasoning + said, "")
        else:
            final.write(said)
            self._say(reasoning, self._stops.feed(final.take(self._settled(said))))
        if self._stops.found is not None:
            reasoner.halt()

    def _settled(self, newest: str) -> int:
        """How much of the reply's unsent text is sure to be neither a draft nor a call."""
        if self._reasoner.may_restart:
            return 0
        text = self._final.untaken
        return start_of_call(text, self._call_opening, newest) if self._call_opening else len(text)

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

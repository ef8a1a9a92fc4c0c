"""How many more tokens a response may write, and the request for them."""

import hashlib

from tvc.engine.protocol import Request, Sampling
from tvc.models.layout import Layout
from tvc.options import DEFAULT_MAX_NEW_TOKENS
from tvc.reader import Reader, Room
from tvc.trace import Stretch, Trace


class Budget:
    def __init__(self, layout: Layout, reader: Reader, context_length: int, sample: int) -> None:
        layout.check_fits(context_length)
        self._layout, self._reader, self._context_length, self._sample = layout, reader, context_length, sample
        self._tokens = layout.options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    def room(self, trace: Trace) -> Room:
        layout = self._layout
        in_budget = self._tokens - trace.completion_tokens
        in_context = self._context_length - layout.family.count_tokens(layout.context(trace))
        whole = min(self._tokens, self._context_length - layout.prompt_tokens)
        reserve = min(self._reader.answer_tokens, -(-whole // 4))
        cue_tokens = sum(len(layout.cue_ids(text)) for text in self._reader.cues)
        in_thinking = (layout.options.max_thinking_tokens or self._tokens) - trace.completion_tokens
        return Room(min(in_budget, in_context), min(in_thinking, min(in_budget, in_context - cue_tokens) - reserve))

    def request(self, trace: Trace, begun: tuple[int, ...]) -> Request:
        trace = trace.then(Stretch("", begun)) if begun else trace
        return Request(self._layout.context(trace), self.room(trace).in_all, self._sampling(trace))

    def _sampling(self, trace: Trace) -> Sampling:
        layout, options = self._layout, self._layout.options
        if not options.temperature:  # without a seed, questions that open alike share one continuation
            return Sampling(repetition_penalty=options.repetition_penalty)
        # Each problem draws its own numbers, and new ones after a look, which a discarded draw helped to place.
        pictures = [picture.digest for picture in layout.pictures]
        identity = repr((options.seed, self._sample, layout.question, pictures, len(trace.looks), *layout.history))
        return Sampling(
            temperature=options.temperature,
            top_p=1.0 if options.top_p is None else options.top_p,
            top_k=options.top_k or 0,
            repetition_penalty=options.repetition_penalty,
            seed=int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]),
            first_index=trace.completion_tokens,
        )

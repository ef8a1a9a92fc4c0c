"""How many more tokens a response may write, and the request for them."""

import hashlib

from tvc.core.trace import Segment, Trace
from tvc.engine.protocol import Request, Sampling
from tvc.inference.output import OutputProcessor, TokenLimits
from tvc.models.renderer import Renderer
from tvc.options import DEFAULT_MAX_NEW_TOKENS


class Budget:
    def __init__(self, renderer: Renderer, reader: OutputProcessor, context_length: int, sample: int) -> None:
        renderer.check_fits(context_length)
        self._renderer, self._reader, self._context_length, self._sample = renderer, reader, context_length, sample
        self._tokens = renderer.options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    def room(self, trace: Trace) -> TokenLimits:
        renderer = self._renderer
        in_budget = self._tokens - trace.completion_tokens
        in_context = self._context_length - renderer.family.count_tokens(renderer.context(trace))
        whole = min(self._tokens, self._context_length - renderer.prompt_tokens)
        reserve = min(self._reader.answer_tokens, -(-whole // 4))
        cue_tokens = sum(len(renderer.cue_ids(text)) for text in self._reader.cues)
        in_thinking = (renderer.options.max_thinking_tokens or self._tokens) - trace.completion_tokens
        return TokenLimits(
            min(in_budget, in_context), min(in_thinking, min(in_budget, in_context - cue_tokens) - reserve)
        )

    def request(self, trace: Trace, begun: tuple[int, ...]) -> Request:
        trace = trace.then(Segment("", begun)) if begun else trace
        return Request(self._renderer.context(trace), self.room(trace).in_all, self._sampling(trace))

    def _sampling(self, trace: Trace) -> Sampling:
        renderer, options = self._renderer, self._renderer.options
        if not options.temperature:  # without a seed, questions that open alike share one continuation
            return Sampling(repetition_penalty=options.repetition_penalty)
        # Each problem draws its own numbers, and new ones after a look, which a discarded draw helped to place.
        pictures = [picture.digest for picture in renderer.pictures]
        identity = repr((options.seed, self._sample, renderer.question, pictures, len(trace.looks), *renderer.history))
        return Sampling(
            temperature=options.temperature,
            top_p=1.0 if options.top_p is None else options.top_p,
            top_k=options.top_k or 0,
            repetition_penalty=options.repetition_penalty,
            seed=int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]),
            first_index=trace.completion_tokens,
        )

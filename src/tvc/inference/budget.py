"""How many more tokens a response may write, and the request for them."""

import hashlib
from dataclasses import replace

from tvc.core.reply import ReplyState
from tvc.core.trace import Segment, Trace
from tvc.engine.protocol import Contrast, Engine, Request, Sampling
from tvc.inference.output import TokenLimits
from tvc.models.renderer import Renderer
from tvc.options import DEFAULT_MAX_NEW_TOKENS
from tvc.policy import Policy

_TOKENS_AFTER_DESCRIPTION = 64
_TOKENS_AFTER_THINKING = 1024


class Budget:
    def __init__(self, renderer: Renderer, state: ReplyState, engine: Engine, sample: int, policy: Policy) -> None:
        renderer.check_fits(engine.context_length)
        self._renderer, self._state, self._engine, self._sample = renderer, state, engine, sample
        self._contrast, self._contrast_from = policy.contrast if renderer.pictures else 0, policy.contrast_from
        self._options = renderer.options

    @property
    def awaits_thinking(self) -> bool:
        """Whether the settings still depend on how the reply opens."""
        return self._options.if_thinking is not None

    def settle_thinking(self, thinks: bool) -> None:
        self._options = self._options.thinking_by_itself() if thinks else replace(self._options, if_thinking=None)

    @property
    def _tokens(self) -> int:
        return self._options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    def limits(self, trace: Trace) -> TokenLimits:
        renderer, in_budget = self._renderer, self._tokens - trace.completion_tokens
        if self._engine.capabilities.only_messages:
            return TokenLimits(in_budget, in_budget, self._tokens)
        in_context = self._engine.context_length - renderer.count_tokens(trace)
        whole = min(self._tokens, self._engine.context_length - renderer.prompt_tokens)
        reserve = min(
            _TOKENS_AFTER_DESCRIPTION
            if self._state.answer_cue and not renderer.options.json_schema
            else _TOKENS_AFTER_THINKING,
            -(-whole // 4),
        )
        cue_tokens = sum(len(renderer.cue_ids(text)) for text in self._state.cues)
        in_span = renderer.options.max_thinking_tokens or self._tokens
        return TokenLimits(min(in_budget, in_context), min(in_budget, in_context - cue_tokens) - reserve, in_span)

    def request(self, trace: Trace, begun: tuple[int, ...]) -> Request:
        renderer, trace = self._renderer, trace.then(Segment("", begun)) if begun else trace
        context, messages = renderer.context(trace), renderer.messages(trace)
        # A model that has just seen an image's markup in mid-reply goes on to write some.
        banned = (
            renderer.family.markup_ids
            if context and renderer.pictures and any(look.place != "prompt" for look in trace.looks)
            else ()
        )
        delay = max(0, self._contrast_from - trace.completion_tokens)
        contrast = Contrast(renderer.without_images.context(trace), self._contrast, delay) if self._contrast else None
        options = self._options
        penalties = (options.presence_penalty or 0.0, options.frequency_penalty or 0.0)
        sampling = replace(
            self._sampling(trace),
            banned=banned,
            presence_penalty=penalties[0],
            frequency_penalty=penalties[1],
            written=tuple(trace.token_ids) if any(penalties) else (),
            json_schema=None if self._state.awaits_cue else options.json_schema,
            logprobs=options.logprobs,
        )
        return Request(context, self.limits(trace).in_all, sampling, messages=messages, contrast=contrast)

    def _sampling(self, trace: Trace) -> Sampling:
        renderer, options = self._renderer, self._options
        if not options.temperature:  # without a seed, questions that open alike share one continuation
            return Sampling(repetition_penalty=options.repetition_penalty)
        # Each problem draws its own numbers, and new ones after a look, which a discarded draw helped to place.
        problem, pictures = renderer.problem, [picture.digest for picture in renderer.pictures]
        identity = repr((options.seed, self._sample, problem.question, pictures, len(trace.looks), *problem.history))
        return Sampling(
            temperature=options.temperature,
            top_p=1.0 if options.top_p is None else options.top_p,
            top_k=options.top_k or 0,
            repetition_penalty=options.repetition_penalty,
            seed=int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]),
            first_index=trace.completion_tokens,
        )

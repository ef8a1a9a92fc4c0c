"""The Python API's front door."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property
from typing import Any, overload

from tvc.core.errors import InputError
from tvc.core.messages import Messages, is_conversation, read_messages
from tvc.core.problem import Images, Problem
from tvc.core.trace import Trace
from tvc.engine.coroutines import Coroutine, gather, run
from tvc.engine.devices import choose_device, default_models, settle_dtype
from tvc.engine.protocol import Capabilities, Engine
from tvc.engine.starting import start_engine
from tvc.inference.fitting import check_policy, fit_policy
from tvc.inference.reasoner import Event, Reasoner
from tvc.models.checkpoint import Checkpoint, find_checkpoint
from tvc.models.family import Family, open_family
from tvc.models.renderer import Renderer
from tvc.options import PROMPT_NAMES, THINKING_MAX_NEW_TOKENS, ModelOptions, Options
from tvc.policy import Policy, parse_policies, parse_policy


class Model:
    """A vision-language model that can look back. Threads may share one.

    Every method takes `policy` and the fields of `tvc.Options` as keywords.
    """

    capabilities = Capabilities()  # its engine's, known before that has started
    _renderer_class: Any = Renderer

    def __init__(self, options: ModelOptions, checkpoint: Checkpoint | None = None) -> None:
        """Reads all but the weights, so that a bad prompt is refused before they are loaded."""
        self.options = options
        self.device = choose_device(options.device)
        checkpoint = checkpoint or find_checkpoint(options.model or default_models(self.device)[0])
        self._take_on(open_family(checkpoint, options.thinking))
        self.name = str(checkpoint.adapter or checkpoint.name)
        self.family.enlarges &= not self._spares_tiles(self.device.type)
        if options.min_image_tokens:
            if self.family.least_tokens is None:
                raise InputError("This model's images have a size of their own; leave out --min-image-tokens.")
            self.family.least_tokens = options.min_image_tokens

    @cached_property
    def engine(self) -> Engine:
        return start_engine(self.family, self.device, self.options)

    @overload
    def ask(
        self,
        images: Images | Messages,
        question: str | None = None,
        *,
        policy: str | Policy = ...,
        samples: None = ...,
        **options: Any,
    ) -> Trace: ...

    @overload
    def ask(
        self,
        images: Images | Messages,
        question: str | None = None,
        *,
        policy: str | Policy = ...,
        samples: int,
        **options: Any,
    ) -> list[Trace]: ...

    def ask(
        self,
        images: Images | Messages,
        question: str | None = None,
        *,
        policy: str | Policy = "auto",
        samples: int | None = None,
        **options: Any,
    ) -> Trace | list[Trace]:
        """Answer a question about one image, several, or `None`; or OpenAI-style messages, given alone.

        With `samples`, returns a list of that many.
        """
        count = 1 if samples is None else samples
        traces = self.ask_many([_as_problem((images, question))], policy=policy, samples=count, **options)
        return traces[0] if samples is None else traces

    def ask_many(
        self,
        problems: Iterable[Problem | tuple[Images, str] | Messages],
        *,
        policy: str | Policy = "auto",
        samples: int = 1,
        **options: Any,
    ) -> list[Trace]:
        """Answer problems in one batch: `samples` traces for each, in order. All are checked before any runs."""
        chosen, settings = self.policy(policy), self.settle(options)
        settings.check_samples(samples)
        problems = list(problems)
        renderers: deque[Renderer] = deque()
        for index, problem in enumerate(problems):
            try:
                renderers.append(self.renderer(_as_problem(problem), settings, chosen))
            except InputError as error:
                raise (InputError(f"Problem {index}: {error}") if len(problems) > 1 else error) from None

        def jobs() -> Iterator[Coroutine[Trace]]:
            while renderers:  # let go of each, and with it of its images' features
                renderer = renderers.popleft()
                yield from (Reasoner(self.engine, renderer, chosen, sample).run() for sample in range(samples))

        return run(gather(jobs(), self.engine.max_batch), self.engine.step)

    def stream(
        self, images: Images | Messages, question: str | None = None, *, policy: str | Policy = "auto", **options: Any
    ) -> Iterator[Event | Trace]:
        """Yields text as it is written, each `Look` and `Cue` where it happens, and last the whole `Trace`."""
        chosen = self.policy(policy)
        renderer = self.renderer(_as_problem((images, question)), self.settle(options), chosen)
        events: deque[Event | Trace] = deque()
        reasoner = Reasoner(self.engine, renderer, chosen, emit=events.append)

        def job() -> Coroutine[None]:
            events.append((yield from reasoner.run()))
            yield

        def drain() -> Iterator[Event | Trace]:
            with closing(job()) as waits:
                for _ in waits:
                    while events:
                        if event := events.popleft():
                            yield event
                    self.engine.step()

        return drain()

    @property
    def identity(self) -> dict[str, Any]:
        """All about the model on which a trace depends."""
        return self.identity_on(self.device.type)

    def identity_on(self, device: str) -> dict[str, Any]:
        most = self.family.context_length
        return {
            "model": self.family.checkpoint.identity(),
            "device": device,
            "dtype": settle_dtype(self.family, device, self.options.dtype_name),
            "context_length": min(most, self.options.cache_tokens or most),
            "thinking": None if self.options.thinking == "auto" else self.options.thinking,
            "enlarge": "off" if self._spares_tiles(device) else None,
            "min_image_tokens": self.options.min_image_tokens,
        }

    def as_it_was(self, server: str) -> "Model":
        """For a run that was begun on such a server."""
        return self

    @property
    def context_length(self) -> int | None:
        """None where a server does not say."""
        return self.engine.context_length

    def usual_look(self, prompt: str | None = None) -> str:
        """A policy under which this model does look back, to compare with `none`."""
        if self.trained and not self.trained.plain:
            return "auto"
        writes_a_chain = self.opens_thinking or self.trained or prompt in PROMPT_NAMES
        return "periodic" if writes_a_chain or not self.capabilities.observes else "zoom"

    def with_thinking(self, wanted: bool) -> "Model":
        """The same weights and engine, with the chat template's switch set."""
        if wanted == self.opens_thinking and (wanted or self.capabilities.only_messages):
            return self
        self.capabilities.check_continues("Switching thinking")
        _ = self.engine
        switched = copy(self)
        switched.family = copy(self.family)
        switched.family.chat, switched.opens_thinking = self.family.chat.switched("on" if wanted else "off"), wanted
        return switched

    def warm_up(self) -> None:
        """Load the weights and the kernels, which would otherwise hold up the first question."""
        self.ask(None, "?", policy="none", max_new_tokens=2)

    def policy(self, spec: str | Policy, trusted: bool = True) -> Policy:
        """The policy as it applies to this model. Only a `trusted` string may name classes to import."""
        return self.check(parse_policy(spec, self.auto, trusted))

    def policies(self, specs: Sequence[str | Policy]) -> dict[str, Policy]:
        return {name: self.check(policy) for name, policy in parse_policies(specs, self.auto).items()}

    def check(self, policy: Policy) -> Policy:
        """Raises unless the engine can honour the policy."""
        check_policy(self.capabilities, policy)
        return policy

    def settle(self, keywords: dict[str, Any]) -> Options:
        """The options, with this model's own defaults where none is given."""
        options, defaults = Options.from_keywords(keywords), self.trained.asking if self.trained else {}
        thinking = {"max_new_tokens": THINKING_MAX_NEW_TOKENS}
        thinking |= self._thinking_sampling() if options.temperature is None else {}
        if self.opens_thinking:
            defaults |= thinking
        elif left_open := {name: value for name, value in thinking.items() if getattr(options, name) is None}:
            defaults["if_thinking"] = json.dumps(left_open)
        if options.prompt == "describe" or options.max_thinking_tokens:
            self.capabilities.check_continues("Cueing an answer (--prompt describe, --max-thinking-tokens)")
        if (options.json_schema or options.logprobs is not None) and not self.capabilities.observes:
            raise InputError("A JSON schema and logprobs need the model's logits; run the model locally.")
        if options.max_image_tokens and self.capabilities.only_messages:
            raise InputError("This server does not say how it counts an image's tokens; leave out --max-image-tokens.")
        return options.with_defaults(**defaults)

    def renderer(self, problem: Problem, options: Options, policy: Policy | None = None) -> Renderer:
        """With a `policy`, the problem is known to fit under it."""
        renderer = self._renderer_class(vars(self).get("family"), problem, options)
        if policy:
            fit_policy(self.capabilities, renderer, policy)[0].check_fits(
                self.engine.context_length if "engine" in vars(self) else self.family.context_length
            )
        return renderer

    def _take_on(self, family: Family) -> None:
        self.family, self.trained, self.opens_thinking = family, family.trained, family.chat.opens_thinking
        self.auto = family.trained.policy if family.trained else None

    def _thinking_sampling(self) -> dict[str, Any]:
        return {"temperature": 0.6} if self.capabilities.only_messages else self.family.published_sampling()

    def _spares_tiles(self, device: str) -> bool:
        """A CPU pays seconds for each tile, and enlarging was not seen to help. A trained model keeps what it knows."""
        frugal = self.options.enlarge == "auto" and device == "cpu" and not self.family.trained
        return type(self.family).enlarges and (frugal or self.options.enlarge == "off")


def _as_problem(problem: Any) -> Problem:
    if isinstance(problem, Problem):
        return problem
    if is_conversation(messages := problem[0] if isinstance(problem, tuple) and problem[1:] == (None,) else problem):
        return read_messages(messages)
    if not isinstance(problem, tuple | list) or len(problem) != 2:
        raise InputError(f"A problem is a tvc.Problem or a pair (images, question), not {type(problem).__name__}.")
    if problem[1] is None:
        raise InputError("The question is missing; give it after the images, or give a list of messages alone.")
    return Problem(problem[1], problem[0])

"""What every engine does: continue a context until told to stop. It knows nothing of look-backs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch

from tvc.core.context import Context, Message, Signal, Tokens, View
from tvc.core.errors import InputError
from tvc.core.trace import Logprobs
from tvc.engine.coroutines import Coroutine


@dataclass(frozen=True)
class Sampling:
    """The draw for a token depends only on `seed` and the token's index, never on what shares its batch."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int = 0
    first_index: int = 0
    banned: Tokens = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    written: Tokens = ()  # earlier in the reply, for those two
    json_schema: str | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each


@dataclass(frozen=True)
class Probe:
    """Asks what the model does at the last `tokens` tokens of a context, in place of continuing it."""

    tokens: int
    windows: tuple[range, ...] = ()  # of those tokens; for each, the attention on every image cell is summed
    by_head: bool = False


@dataclass(frozen=True)
class Contrast:
    """A second context that is continued with the same tokens. What it predicts too counts for less."""

    context: Context
    weight: float
    delay: int = 0  # tokens that are first chosen as usual


@dataclass(frozen=True)
class Request:
    context: Context
    max_tokens: int
    sampling: Sampling = Sampling()
    probe: Probe | None = None
    messages: tuple[Message, ...] = ()  # in place of a context, for an engine that cannot continue one
    contrast: Contrast | None = None


@dataclass
class Observation:
    """A probe's result. Attention is averaged over heads, and cells stand in the order of the context."""

    states: torch.Tensor  # [tokens, D], from which `Engine.logits` gives the predictions
    image_shares: torch.Tensor  # [tokens, layers] attention on all image cells together
    cell_attention: torch.Tensor  # [windows, cells], averaged over layers
    by_head: torch.Tensor  # [windows, layers * heads, cells], if the probe asks


@dataclass(eq=False)
class Continuation:
    """The tokens so far, without the end token. Each step of the engine may add to them."""

    ids: list[int] = field(default_factory=list)
    ended: Literal["stop", "length"] | None = None
    failure: Exception | None = None  # why it cannot go on; other continuations still can
    pieces: list[str] = field(default_factory=list)  # in place of ids, in reply to messages
    usage: dict[str, int] | None = None  # as a server counted them
    observation: Observation | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # one a token, with the signal `margin`
    image_shares: list[float] = field(default_factory=list)  # one a block of tokens, with the signal `attention`

    def wait(self) -> Coroutine[None]:
        while not self.ended:
            if self.failure:
                raise self.failure
            yield


@dataclass(frozen=True)
class Capabilities:
    observes: bool = True  # answers probes, measures signals and gives an image's features
    only_messages: str | None = None  # why it takes whole messages and no context, if so

    def check_continues(self, purpose: str) -> None:
        if self.only_messages:
            raise InputError(f"{purpose} needs a server that continues a reply, but {self.only_messages}.")


class Engine(Protocol):
    capabilities: Capabilities
    context_length: int
    max_batch: int
    is_known_to_think: bool  # a chat API has replied so, and need not be tried again

    def generate(self, request: Request, signals: frozenset[Signal] = ...) -> AbstractContextManager[Continuation]:
        """Continue a context for as long as the `with` block lasts. Equal requests share one continuation."""

    def step(self) -> None:
        """Advance the open continuations."""

    def cells(self, view: View) -> torch.Tensor:
        """[cells, D] features of an image, if it observes."""

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, vocabulary] predictions from some of an observation's states."""

    def keep_private(self) -> None:
        """From now on requests are other people's, so none leaves a file behind or gives its text away."""

    def gauges(self) -> dict[str, tuple[str, Callable[[], float]]]:
        """For monitoring: each figure's meaning, and how to read it."""


def observe(engine: Engine, context: Context, probe: Probe) -> Coroutine[Observation]:
    with engine.generate(Request(context, 0, probe=probe)) as continuation:
        yield from continuation.wait()
    assert continuation.observation
    return continuation.observation

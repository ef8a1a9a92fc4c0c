"""Between the event loop and the engine's thread: checking a request, queueing it, and hearing its chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

from tvc.core.errors import InputError
from tvc.core.problem import Problem
from tvc.core.storage import Record
from tvc.core.trace import total_if_known
from tvc.engine.coroutines import Coroutine, gather
from tvc.engine.dispatcher import Dispatcher
from tvc.engine.protocol import Engine
from tvc.inference.model import Model
from tvc.models.renderer import Renderer
from tvc.options import yielding_to
from tvc.policy import Policy
from tvc.serve.choice import Choice
from tvc.serve.faults import Fault, queue_full
from tvc.serve.metrics import Metrics
from tvc.serve.options import ServeOptions

_READERS = 16  # threads that decode images; large ones wait their turn, and leave the rest free


@dataclass(frozen=True)
class Order:
    renderer: Renderer
    policy: Policy
    count: int = 1
    stops: Sequence[str] = ()


class Service:
    def __init__(self, model: Model, plan: ServeOptions, defaults: dict[str, Any]) -> None:
        """`defaults` are keywords of `Options`, for requests that do not set them."""
        self.model, self.name = model, plan.name or model.name
        self._policy, self.defaults = model.policy(plan.policy), defaults
        model.settle(defaults)
        self.dispatcher = Dispatcher(self._start_engine)
        self.capacity = self.dispatcher.engine.max_batch + plan.max_queue
        self.metrics = Metrics(self.dispatcher)
        # For all choices after a request's first, together. The rest of the batch stays open to other requests.
        self.shared_places = self.dispatcher.engine.max_batch * 3 // 4
        self._replies: WeakSet[Reply] = WeakSet()
        self.readers = ThreadPoolExecutor(_READERS)

    def order(
        self,
        problem: Problem,
        policy: str | None,
        options: dict[str, Any],
        count: int = 1,
        stops: Sequence[str] = (),
        thinking: bool | None = None,
    ) -> Order:
        """Raises `InputError` for all that can be known to be wrong. It may be slow, so call it on `readers`."""
        chosen = self._policy if policy is None else self.model.policy(policy, trusted=False)
        if (wanted := options.get("max_new_tokens", 0)) > (most := self.dispatcher.engine.context_length):
            raise InputError(
                f"The request asks for {wanted:,} tokens but the context holds {most:,}; lower max_tokens."
            )
        if count > self.capacity:
            raise InputError(f"n is {count} but the server holds {self.capacity} sequences at once; lower it.")
        model = self.model if thinking is None else self.model.with_thinking(thinking)
        settings = model.settle(
            self.defaults | {"if_thinking": yielding_to(options, self.defaults.get("if_thinking"))} | options
        )
        may_sample = settings.temperature or settings.thinking_by_itself().temperature
        if may_sample and "seed" not in options and not settings.seed:  # without a seed, a new draw
            settings = replace(settings, seed=secrets.randbits(63))
        return Order(model.renderer(problem, settings, chosen), chosen, count, stops)

    def start(self, order: Order, streams: bool) -> "Reply":
        if self.dispatcher.running + self.dispatcher.waiting + order.count > self.capacity:
            raise queue_full()
        self._replies.add(reply := Reply(self, order, streams))
        return reply

    def abandon_replies(self) -> None:
        for reply in self._replies:
            reply.close()

    def close(self) -> None:
        self.dispatcher.close()
        self.readers.shutdown(cancel_futures=True)

    def _start_engine(self) -> Engine:
        self.model.engine.keep_private()
        self.model.warm_up()
        return self.model.engine


class Reply:
    """A request in the engine's hands. It must be closed, which stops it if it has not ended."""

    def __init__(self, service: Service, order: Order, streams: bool) -> None:
        self._service, self._metrics, self._streams = service, service.metrics, streams
        self._writing = 0
        self._loop, self._asked_at = asyncio.get_running_loop(), time.perf_counter()
        self._chunks: asyncio.Queue[Record | None] = asyncio.Queue()
        self._begun = False
        self.choices = [Choice(index, order.renderer, order.stops, self._send) for index in range(order.count)]
        self._result = service.dispatcher.submit(self._write(service.dispatcher.engine, order), order.count)
        self._result.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._chunks.put_nowait, None))

    async def chunks(self) -> AsyncGenerator[Record]:
        """Ends when all choices have, or raises what ended them. Unless it `streams`, there are none."""
        while chunk := await self._chunks.get():
            yield chunk
        if self._result.cancelled():
            raise Fault(503, "The server is shutting down, and this reply was not finished.", "shutting_down")
        self._result.result()

    def usage(self) -> Record:
        prompt = self.choices[0].trace.prompt_tokens
        completion = sum(choice.trace.completion_tokens for choice in self.choices)
        images = [choice.trace.image_tokens for choice in self.choices]
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {"image_tokens": total_if_known(images)}

    def close(self) -> None:
        self._result.cancel()

    def _write(self, engine: Engine, order: Order) -> Coroutine[None]:
        yield from gather(self._in_turn(choice.write(engine, order.policy)) for choice in self.choices)
        for kind in ("prompt", "completion"):
            self._metrics.tokens.labels(kind).inc(self.usage()[f"{kind}_tokens"])
        self._metrics.looks.inc(sum(len(choice.trace.looks) for choice in self.choices))

    def _in_turn(self, writing: Coroutine[None]) -> Coroutine[None]:
        while self._writing and not self._service.shared_places:
            yield
        self._service.shared_places -= self._writing > 0
        self._writing += 1
        try:
            yield from writing
        finally:
            self._writing -= 1
            self._service.shared_places += self._writing > 0

    def _send(self, chunk: Record) -> None:
        if not self._begun:
            self._begun = True
            self._metrics.first_token.observe(time.perf_counter() - self._asked_at)
        if self._streams:
            self._loop.call_soon_threadsafe(self._chunks.put_nowait, chunk)

"""The local engine: each step schedules, runs one forward pass, and records new tokens for each sequence."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, count, repeat
from typing import Any

import torch

from tvc.core.context import Signal, View
from tvc.core.errors import EncoderFailure, InputError, first_line
from tvc.engine.batch import Batch, build_batch, count_outputs, take_rows, upload
from tvc.engine.contrast import pair_up
from tvc.engine.cuda.ahead import PassAhead
from tvc.engine.cuda.graphs import GraphedDecode, Output
from tvc.engine.decoder import FusedDecoder, attention_shape
from tvc.engine.feature_store import FeatureStore
from tvc.engine.features import FeatureCache
from tvc.engine.generation import Generation
from tvc.engine.kernels import Kernels
from tvc.engine.observer import Observer
from tvc.engine.pages import PAGE_TOKENS, PagePool, pages_for
from tvc.engine.protocol import Capabilities, Continuation, Request
from tvc.engine.sampler import NOT_FINITE, sample
from tvc.engine.scheduler import Chunk, Scheduler
from tvc.engine.signals import ShareMeter, record_logprobs, record_margins
from tvc.engine.speculator import Speculator
from tvc.engine.transformers_decoder import TransformersDecoder
from tvc.models.family import Family
from tvc.models.language import fits_fused_decoder

_HOST_IDLE_TOKENS = 4096
_ENCODING_S = 0.2  # between two passes of the language model, so that replies keep flowing
_TRANSFORMERS_MAX_BATCH = 64  # each sequence may hold a recurrent state, outside the cache


@dataclass
class Work:
    """What the engine has really computed, after all reuse."""

    steps: int = 0
    tokens: int = 0
    sampled: int = 0
    drafted: int = 0
    accepted: int = 0  # drafted tokens that were right; only these count in `tokens`


class LocalEngine:
    capabilities = Capabilities()
    is_known_to_think = False

    def __init__(
        self,
        family: Family,
        model: Any,
        kernels: Kernels,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        speculate: bool = True,
        disk: FeatureStore | None = None,
    ) -> None:
        self._family = family
        self._device = kernels.device
        self._on_device = kernels.active
        self._shape = shape = attention_shape(family.text_config)
        is_fused = fits_fused_decoder(family.text_config) and kernels.gpus <= 1 and kernels.has_kernels
        self._decoder: FusedDecoder | TransformersDecoder = (
            FusedDecoder(model, family.rope_axes(shape.head_dim // 2), kernels)
            if is_fused
            else TransformersDecoder(family, model, kernels)
        )
        vision = family.vision(model)
        kernels.adopt(torch.nn.ModuleList(vision))
        self.features = FeatureCache(family, vision, self._device.type == "cuda", disk)
        self._unencoded: dict[Generation, Iterator[None]] = {}  # they join the scheduler once their images are ready

        self.max_batch = max_batch or (
            kernels.max_batch if is_fused else min(kernels.max_batch, _TRANSFORMERS_MAX_BATCH)
        )
        token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * kernels.dtype.itemsize
        wanted = min(
            self.max_batch * family.context_length, cache_tokens or kernels.spare_bytes(family.config) // token_bytes
        )
        pages = pages_for(wanted)
        self.context_length = min(family.context_length, pages * PAGE_TOKENS)
        self._cache = self._decoder.paged_cache(shape, pages + 1)  # one more, for a fixed-shape step's padding
        self._shares = ShareMeter(family.text_config, shape, self._cache)
        pool = PagePool(pages, idle_allowance=pages if self._device.type == "cuda" else pages_for(_HOST_IDLE_TOKENS))
        self.scheduler = Scheduler[Generation](pool, self.max_batch, max(kernels.max_step_tokens, self.max_batch))
        self._graphs = self._ahead = None
        most_rows = min(kernels.max_proposal_rows, self.max_batch if kernels.fixed_shape_decode else sys.maxsize)
        self._speculator = Speculator(self.scheduler, kernels.free_rows, most_rows if is_fused and speculate else 0)
        if is_fused and kernels.fixed_shape_decode:
            self._graphs = GraphedDecode(self._forward, self._device, self.max_batch, self.context_length, pages)
            self._ahead = PassAhead(self.scheduler, self._graphs, self.features)

        banned = [token for token in family.placeholder_ids if token < family.text_config.vocab_size]
        self._banned = torch.tensor(banned, dtype=torch.int64, device=self._device)
        self._open: dict[Request, list[Generation]] = {}
        self._owners: Iterator[int] = repeat(0)
        self._lock = threading.RLock()
        self.work = Work()
        self.decoder_name = "fused" if is_fused else "transformers"

    @contextmanager
    def generate(self, request: Request, signals: frozenset[Signal] = frozenset()) -> Iterator[Continuation]:
        with self._lock:
            # A signal must be measured from the first token on.
            alike = (
                each for each in self._open.get(request, ()) if signals <= each.signals or not each.continuation.ids
            )
            generation = next(alike, None) or self._start(request)
            generation.signals |= signals
            generation.readers += 1
        try:
            yield generation.continuation
        finally:
            with self._lock:
                generation.readers -= 1
                if not generation.readers:
                    self._remove(generation)
                    self._unencoded.pop(generation, None)
                    self._open[request].remove(generation)
                    if not self._open[request]:
                        del self._open[request]

    def step(self) -> None:
        with self._lock, torch.inference_mode(), self._on_device():
            try:
                self._step()
            except BaseException:
                self.scheduler.restart()
                self._unencoded = {each: self._encode(each) for each in self._unencoded}
                raise

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        with self._lock, torch.inference_mode(), self._on_device():
            return self._decoder.logits(states)

    def cells(self, view: View) -> torch.Tensor:
        with self._lock, torch.inference_mode(), self._on_device():
            return self.features.cells(view)

    def keep_private(self) -> None:
        self.features.disk = None
        # From its own speed, a client could otherwise spell out another's text a token at a time.
        self.scheduler.copies_pages, self._owners = False, count(1)

    def gauges(self) -> dict[str, tuple[str, Callable[[], float]]]:
        pool, work = self.scheduler.pool, self.work
        return {
            "cache_pages": ("Pages of the KV cache.", lambda: pool.size),
            "cache_pages_in_use": ("Pages that a sequence holds.", lambda: pool.size - pool.available),
            "engine_steps": ("Forward passes so far.", lambda: work.steps),
            "tokens_drafted": ("Tokens guessed ahead so far.", lambda: work.drafted),
            "tokens_accepted": ("Those of them that were right.", lambda: work.accepted),
        }

    def _start(self, request: Request) -> Generation:
        generation = Generation(request, self._family, next(self._owners))
        needed = len(generation.ids) + request.max_tokens
        if needed > self.context_length:
            raise InputError(
                f"The request needs {needed:,} tokens but the context holds {self.context_length:,}; ask for fewer."
            )
        if request.max_tokens <= 0 and not request.probe:
            generation.continuation.ended = "length"
        elif all(self.features.has(view) for view, _ in generation.views):
            self._add(generation)
        else:
            self._unencoded[generation] = self._encode(generation)
        self._open.setdefault(request, []).append(generation)
        return generation

    def _add(self, generation: Generation) -> None:
        for sequence in generation.with_twin:
            self.scheduler.add(sequence)

    def _remove(self, generation: Generation) -> None:
        for sequence in generation.with_twin:
            self.scheduler.remove(sequence)

    def _step(self) -> None:
        self._encode_images()
        if self._ahead and (finished := self._ahead.finish()):
            self.work.steps += 1
            self.work.tokens += len(finished[1])
            self._sample(*finished)
        elif chunks := self.scheduler.schedule():
            if self.scheduler.copies:
                self._cache.copy_pages(*upload(torch.tensor(self.scheduler.copies), self._device).T)
            self._sample(*self._pass(chunks))

    def _pass(self, chunks: list[Chunk[Generation]]) -> tuple[torch.Tensor, list[Generation]]:
        """The logits, and the sequences that are ready for a token."""
        chunks = sorted(self._speculator.extend(chunks), key=lambda chunk: chunk.stop - chunk.start > 1)
        batch = build_batch(chunks, self.features)
        ready = [each.sequence for each in chunks if count_outputs(each) and not each.sequence.request.probe]
        if any(chunk.sequence.request.probe for chunk in chunks):
            logits, queries = self._observe(chunks, batch.to(self._device))
        elif self._graphs and self._graphs.takes(batch):
            logits, queries = self._graphs.run(batch)
        else:
            logits, queries = self._forward(batch.to(self._device))
        if any(generation.signals for generation in ready):
            self._shares.record(chunks, batch, queries)
        drafted = sum(len(generation.proposal) for generation in ready)
        self.work.steps += 1
        self.work.tokens += len(batch.token_ids) - drafted
        self.work.drafted += drafted
        return logits, ready

    def _sample(self, logits: torch.Tensor, ready: list[Generation]) -> None:
        """A token for each sequence, and then another for each whose proposal held that very token, and so on."""
        plain, paired = logits, any(generation.twin for generation in ready)
        if paired:
            plain, logits, ready = pair_up(logits, ready, self.scheduler, self._banned)
        rows = list(accumulate((1 + len(generation.proposal) for generation in ready[:-1]), initial=0))
        while ready:
            own = take_rows(logits, rows)
            uncontrasted = take_rows(plain, rows) if paired else own
            record_margins(uncontrasted, ready)
            chances = {
                each: uncontrasted[at].float().log_softmax(0)
                for at, each in enumerate(ready)
                if each.request.sampling.logprobs is not None
            }
            sampled, agreed = sample(own, ready, self._banned), []
            if self._ahead and own is logits and not paired and not self._speculator.has_guesses(ready):
                tokens = self._ahead.start(ready, sampled)
            else:
                tokens = sampled.tolist()
            for generation, row, token in zip(ready, rows, tokens, strict=True):
                if generation in chances:
                    record_logprobs(chances[generation], generation, token)
                if self._record(generation, token) and self._speculator.accept(generation):
                    agreed.append((generation, row + 1))
                else:
                    self.scheduler.trim(generation)
            self.work.sampled += len(ready)
            self.work.accepted += len(agreed)
            self.work.tokens += len(agreed)
            ready, rows = [generation for generation, _ in agreed], [row for _, row in agreed]

    def _encode_images(self) -> None:
        deadline = time.monotonic() + _ENCODING_S
        while self._unencoded:
            generation, encoding = next(iter(self._unencoded.items()))
            if next(encoding, True):
                del self._unencoded[generation]
            if time.monotonic() >= deadline:
                return

    def _encode(self, generation: Generation) -> Iterator[None]:
        """An image that cannot be encoded, as for lack of memory, fails only its own request."""
        try:
            missing = [view for view, _ in generation.views if not self.features.has(view)]
            for view in missing:
                if view is not missing[0]:
                    yield
                yield from self.features.encode(view, (view for each in self._unencoded for view, _ in each.views))
        except torch.AcceleratorError:  # the device is lost, for every request
            raise
        except Exception as error:
            failure = EncoderFailure(f"An image could not be encoded ({first_line(error)}); scale it down.")
            generation.continuation.failure = error if isinstance(error, InputError) else failure
        else:
            self._add(generation)

    def _forward(self, batch: Batch, observer: Observer | None = None) -> Output:
        """The logits of the sequences that are no probes, and the queries for the signal `attention`."""
        queries = []

        def watch(layer: int, fused: Any, window: int | None) -> None:
            if layer in self._shares.layers:
                queries.append(fused)
            if observer:
                observer.watch(layer, fused, window)

        states = self._decoder.forward(batch, self._cache, watch)
        return self._decoder.logits(observer.keep_states(states) if observer else states), queries

    def _observe(self, chunks: list[Chunk[Generation]], batch: Batch) -> Output:
        output = self._forward(batch, Observer(chunks, batch, self._cache, self._shape))
        for sequence, _, stop in chunks:
            if sequence.request.probe and stop == len(sequence.ids):
                sequence.continuation.ended = "length"
                self.scheduler.remove(sequence)
        return output

    def _record(self, generation: Generation, token: int) -> bool:
        """Whether the sequence goes on."""
        continuation = generation.continuation
        if generation.constraint and generation.constraint.failure:
            continuation.failure = generation.constraint.failure
        elif token == NOT_FINITE:
            remedy = "check its weights, or use --dtype float32"
            continuation.failure = FloatingPointError(f"The model's logits are not finite; {remedy}.")
        elif token in self._family.stop_ids:
            continuation.ended = "stop"
        else:
            generation.append(token)
            self._speculator.learn(generation)
            if len(continuation.ids) >= generation.request.max_tokens:
                continuation.ended = "length"
        if continuation.ended or continuation.failure:
            self._remove(generation)
        return not (continuation.ended or continuation.failure)

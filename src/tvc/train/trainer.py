"""One optimiser step, and the validation loss, on however many processes `accelerate` finds."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import psutil
import torch
from accelerate import Accelerator

from tvc.models.family import Family
from tvc.train.batches import deal
from tvc.train.corpus import Corpus, Entry, Sample
from tvc.train.encoded import EncodedImages
from tvc.train.options import TrainOptions
from tvc.train.trainable import Pack, TrainableModel
from tvc.train.weights import place

_PASS_TOKENS = {"cpu": 512, "cuda": 8192}


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        family: Family,
        trainable: TrainableModel,
        images: EncodedImages,
        corpus: Corpus,
        plan: TrainOptions,
        dtype: torch.dtype,
    ) -> None:
        self._accelerator, self._family, self._plan = accelerator, family, plan
        self._images, self._corpus = images, corpus
        device, sharded = accelerator.device, plan.fsdp and accelerator.num_processes > 1
        self._pass_tokens = plan.pass_tokens or _PASS_TOKENS[device.type]
        self._autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        place(trainable.train(), device, dtype, sharded)
        self.trainable = trainable
        self._runner: Any = trainable if sharded else accelerator.prepare_model(trainable)
        self._weights = [weight for weight in trainable.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in self._weights if weight.ndim > 1], "weight_decay": plan.weight_decay},
            {"params": [weight for weight in self._weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        # Gradients and AdamW's two moments are still to come.
        to_come = 3 * sum(weight.nbytes for weight in self._weights) // (accelerator.num_processes if sharded else 1)
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        self._tokens_that_fit = (free - to_come) // 2 // _activation_bytes(family.text_config, dtype)

    def step(self, batch: Sequence[Sample], learning_rate: float, check: Callable[[], None]) -> tuple[float, float]:
        """(mean loss of the batch's supervised tokens, gradient norm). If either is not finite, no weight changes.

        `check` is called before each pass, and may abandon the step by raising.
        """
        accelerator, supervised = self._accelerator, _count_supervised(batch)
        passes, total = self._passes(batch), torch.zeros((), device=accelerator.device)
        try:
            for entries in passes:
                check()
                with nullcontext() if entries is passes[-1] else accelerator.no_sync(self._runner):
                    loss = self._loss(entries) / supervised
                    accelerator.backward(loss * accelerator.num_processes)  # gradients are averaged over processes
                total += loss.detach()
            norm = float(accelerator.clip_grad_norm_(self._weights, self._plan.max_grad_norm))
            mean = float(accelerator.reduce(total, "sum"))
            if math.isfinite(mean + norm):
                for group in self.optimizer.param_groups:
                    group["lr"] = learning_rate
                self.optimizer.step()
        finally:
            self.optimizer.zero_grad(set_to_none=False)  # allocating them anew would scatter the heap
        return mean, norm

    @torch.no_grad()
    def validate(self, samples: Sequence[Sample], check: Callable[[], None]) -> float:
        total = torch.zeros((), device=self._accelerator.device)
        self.trainable.eval()
        for entries in self._passes(samples):
            check()
            total += self._loss(entries)
        self.trainable.train()
        return float(self._accelerator.reduce(total, "sum")) / _count_supervised(samples)

    def _passes(self, samples: Sequence[Sample]) -> list[list[Entry]]:
        return deal(samples, self._accelerator.num_processes, self._pass_tokens)[self._accelerator.process_index]

    def _loss(self, entries: list[Entry]) -> torch.Tensor:
        wanted = self._plan.gradient_checkpointing
        tight = sum(entry.tokens for entry in entries) > self._tokens_that_fit
        pack = Pack(self._family, [self._corpus.read(entry) for entry in entries], self._images.get)
        with self._autocast:
            return self._runner(pack, wanted == "on" or (wanted == "auto" and tight))[0]


def _count_supervised(samples: Sequence[Sample]) -> int:
    return sum(entry.supervised for sample in samples for entry in sample)


def _activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """Roughly what the backward pass keeps for one token."""
    inner = (getattr(config, "moe_intermediate_size", 0) or 0) * getattr(config, "num_experts_per_tok", 0)
    in_layer = 16 * config.hidden_size + 4 * (inner or config.intermediate_size)
    return config.num_hidden_layers * in_layer * dtype.itemsize

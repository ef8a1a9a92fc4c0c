"""Step after step, with checkpoints, until the end or a signal."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from accelerate import Accelerator

from tvc.core.errors import InputError
from tvc.core.progress import progress_bar
from tvc.core.storage import Record
from tvc.train import checkpoints
from tvc.train.batches import batches, steps_in_epoch
from tvc.train.corpus import Corpus, Sample
from tvc.train.history import History
from tvc.train.options import TrainOptions
from tvc.train.trainer import Trainer

_VALIDATE_EVERY_STEPS = 500
_AT_RISK_S = 120  # more unsaved work than this is saved before the model is written, which could fail


class Stopped(Exception):
    """The run ended early, and the message says why."""


class Diverged(Stopped):
    pass


class _Signalled(Exception):
    pass


def learning_rate(plan: TrainOptions, step: int, steps: int) -> float:
    """For the `step`-th step, from 1: a linear rise and a cosine's fall. No step is wasted on a rate of zero."""
    assert plan.learning_rate
    rise = math.ceil(plan.warmup * steps)
    share = step / rise if step <= rise else (1 + math.cos(math.pi * (step - rise) / (steps - rise + 1))) / 2
    return plan.learning_rate * share


class Loop:
    def __init__(
        self, accelerator: Accelerator, trainer: Trainer, corpus: Corpus, plan: TrainOptions, history: History
    ) -> None:
        self._accelerator, self._trainer, self._corpus = accelerator, trainer, corpus
        self._plan, self._history = plan, history

    def run(self, steps: int) -> None:
        history, accelerator = self._history, self._accelerator
        if history.step:
            checkpoints.load(self._trainer, checkpoints.folder_of(history.folder, history.step))
        upcoming = islice(batches(self._corpus.training, self._plan.batch_size, self._plan.seed), history.step, steps)
        saved_at = time.monotonic()
        with progress_bar("Training", steps, history.step) as bar:
            bar.disable |= not accelerator.is_main_process
            try:
                self._validate_if_due(steps)  # at the start, or because a signal cut it short
                for batch in upcoming:
                    history.add(row := self._step(batch, history.step + 1, steps))
                    bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
                    bar.update()
                    self._validate_if_due(steps)
                    interval_s = min(60 * self._plan.save_minutes, _AT_RISK_S if history.step == steps else math.inf)
                    due = torch.tensor(time.monotonic() - saved_at >= interval_s)
                    if accelerator.reduce(due.to(accelerator.device, torch.int32), "sum"):
                        self._save()
                        saved_at = time.monotonic()
            except _Signalled:
                self._save()
                raise Stopped(f"Stopped after step {history.step:,}; run the same command again to resume.") from None
            except (InputError, MemoryError, torch.OutOfMemoryError):  # in a pass, so the weights are whole
                if accelerator.num_processes == 1:
                    self._save()
                raise

    def _step(self, batch: list[Sample], step: int, steps: int) -> Record:
        plan, started = self._plan, time.perf_counter()
        torch.manual_seed(hash((plan.seed, step, self._accelerator.process_index)))  # for a model with dropout
        rate = learning_rate(plan, step, steps)
        loss, norm = self._trainer.step(batch, rate, self._check_signals)
        if not math.isfinite(loss + norm):
            saved = self._history.saved_step
            kept = f"the checkpoint of step {saved:,} is kept" if saved else "nothing was saved"
            raise Diverged(
                f"The loss or its gradient is not finite at step {step:,}; {kept}. Rerun at a lower --learning-rate."
            )
        row = {"step": step, "loss": loss, "grad_norm": norm, "learning_rate": rate, "examples": len(batch)}
        row |= {"tokens": sum(entry.tokens for sample in batch for entry in sample)}
        return row | {"seconds": time.perf_counter() - started}

    def _validate_if_due(self, steps: int) -> None:
        history, samples = self._history, self._corpus.validation
        epoch, step = steps_in_epoch(len(self._corpus.training), self._plan.batch_size), history.step
        is_due = step == steps or not step % epoch or not step % _VALIDATE_EVERY_STEPS
        if samples and is_due and step not in history.curve("validation_loss")[0]:
            history.add({"step": step, "validation_loss": self._trainer.validate(samples, self._check_signals)})

    def _check_signals(self) -> None:
        if self._accelerator.check_trigger():
            raise _Signalled

    def _save(self) -> None:
        history = self._history
        if history.step > history.saved_step:
            checkpoints.save(self._trainer, checkpoints.folder_of(history.folder, history.step))
            history.commit()
            self._accelerator.wait_for_everyone()


@contextmanager
def signals_noted(accelerator: Accelerator) -> Iterator[None]:
    """All processes then stop together, between two passes. A second Ctrl-C stops at once."""

    def note(number: int, _: object) -> None:
        accelerator.set_trigger()
        if number == signal.SIGINT and accelerator.num_processes == 1:
            signal.signal(number, signal.default_int_handler)

    caught = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in caught}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

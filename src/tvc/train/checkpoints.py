"""Checkpoints to resume from. One counts only once the run's journal names it, so a kill while saving is harmless."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as distributed
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from tvc.core.errors import InputError, first_line
from tvc.train.trainer import Trainer

KEPT = 2
_LEARNT_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def save(trainer: Trainer, folder: Path) -> None:
    """Each process writes its own share. Any number of processes can read the whole."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            distributed.save(_state(trainer), checkpoint_id=folder)
        except distributed.CheckpointException as error:
            raise OSError(f"Cannot write the checkpoint {folder}: {_cause(error)}") from None


def load(trainer: Trainer, folder: Path) -> None:
    state = _state(trainer)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            distributed.load(state, checkpoint_id=folder)
        except distributed.CheckpointException as error:
            raise InputError(
                f"The checkpoint {folder} is damaged ({_cause(error)}); delete it, and run again."
            ) from None
    set_state_dict(
        trainer.trainable,
        trainer.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=_LEARNT_ONLY,
    )


def prune(run: Path, steps: list[int]) -> None:
    """Keep the newest of the checkpoints at `steps`, and nothing else."""
    for folder in set(run.glob("checkpoints/step-*")) - {folder_of(run, step) for step in steps[-KEPT:]}:
        shutil.rmtree(folder)


def gather_learnt(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The whole trained weights, on the first process's CPU."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    learnt: Any = get_model_state_dict(trainer.trainable, options=options)
    return learnt


def _state(trainer: Trainer) -> dict[str, Any]:
    model, optimizer = get_state_dict(trainer.trainable, trainer.optimizer, options=_LEARNT_ONLY)
    return {"model": model, "optimizer": optimizer}


def _cause(error: distributed.CheckpointException) -> str:
    return first_line(next(iter(error.failures.values()))[0])

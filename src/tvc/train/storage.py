"""A training's folder: what it fixes, the disk that it needs, and the model that it ends with."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tvc.core.errors import InputError
from tvc.data.source import Data, DataOptions
from tvc.models.family import Family
from tvc.models.trained import TrainedDefaults
from tvc.runs.folder import RunFolder, read_settings
from tvc.train import checkpoints
from tvc.train.corpus import Corpus, build_corpus
from tvc.train.history import read_saves
from tvc.train.options import TrainOptions
from tvc.train.weights import export

# These may change when a run is resumed. `model` and `validation` are compared by content instead.
_FREE = (
    "validation",
    "device",
    "fsdp",
    "pass_tokens",
    "gradient_checkpointing",
    "cache_gb",
    "feature_cache",
    "save_minutes",
    "tracker",
)
SCRATCH = ".scratch"


def open_folder(out: Path, family: Family, plan: TrainOptions) -> RunFolder:
    fixed = {name: value for name, value in asdict(plan).items() if name not in (*_FREE, "learning_rate")}
    fixed |= {"model": family.checkpoint.identity(), "policy": str(plan.look_policy)}
    return RunFolder(out, "train", fixed)


def prepare(
    folder: RunFolder, traces: Data, reading: DataOptions, family: Family, model: Any, plan: TrainOptions
) -> list[Any]:
    """[the corpus, the rows and the checkpoints so far, the disk left for encoded images]."""
    scratch = folder.path / SCRATCH
    rows, saves = read_saves(folder.work)
    if not rows:  # an attempt that saved nothing may have had another model
        shutil.rmtree(scratch, ignore_errors=True)
    (scratch / "encoded").mkdir(parents=True, exist_ok=True)
    corpus = build_corpus(traces, reading, family, plan, scratch)
    saved = read_settings(folder.path)
    # A file may have been moved. Without one, the fingerprint cannot tell which examples were held out.
    is_moved = corpus.fingerprint == saved["fixed"].get("data") and {
        saved.get("validation"),
        plan.validation,
    }.isdisjoint((None, "none"))
    if rows and saved.get("validation") != plan.validation and not is_moved:
        raise InputError(f"{folder.path} was run with another --validation; leave it out, or name a new --out folder.")
    folder.fix({"data": corpus.fingerprint})
    last_summary = folder.path / "summary.json"
    diverged = last_summary.exists() and json.loads(last_summary.read_bytes())["diverged"]
    folder.fix({"learning_rate": plan.learning_rate}, may_change=diverged)
    folder.describe(
        model=family.checkpoint.name, reading=vars(reading), **{name: getattr(plan, name) for name in _FREE}
    )
    checkpoints.prune(folder.path, saves)

    # Weights and two moments in float32. A third checkpoint, or the model, is written before an old one goes.
    checkpoint_bytes = 12 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    model_bytes = getattr(torch, plan.dtype).itemsize * sum(weight.numel() for weight in model.parameters())
    needed = (checkpoints.KEPT - len(saves[-checkpoints.KEPT :])) * checkpoint_bytes + max(
        checkpoint_bytes, model_bytes
    )
    free, finished = shutil.disk_usage(folder.path).free, rows and not saves
    if needed > free and not finished:
        raise InputError(
            f"Checkpoints and the model need {needed / 1e9:,.1f} GB but {folder.path} has {free / 1e9:,.1f} GB free; "
            "make room, name another --out, or use --lora-rank."
        )
    cached = sum(file.stat().st_size for file in (scratch / "encoded").iterdir())
    room = free - needed
    allowance = (room + cached) // 2 if plan.cache_gb is None else min(int(plan.cache_gb * 1e9), room + cached)
    return [corpus, rows, saves, allowance - cached]


def publish(
    family: Family,
    learnt: dict[str, torch.Tensor],
    plan: TrainOptions,
    trained: TrainedDefaults,
    corpus: Corpus,
    out: Path,
) -> None:
    """The configuration comes last, so that a folder that loads is whole."""
    staged = out / SCRATCH / "model"
    shutil.rmtree(staged, ignore_errors=True)
    longest = max(entry.tokens for sample in corpus.training for entry in sample)
    export(family, learnt, plan.lora_rank, getattr(torch, plan.dtype), trained, longest, staged)
    shutil.rmtree(out / "adapter", ignore_errors=True)
    for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(out / file.name)

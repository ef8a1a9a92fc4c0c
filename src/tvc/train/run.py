"""`train`: check the data, fine-tune, and leave a model folder that knows how it looks back."""

import gc
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list

from tvc.core.errors import InputError
from tvc.data.examples import Example
from tvc.data.source import Data, DataOptions, DataPath
from tvc.data.traces import read_examples
from tvc.engine.devices import choose_device, default_models, is_old_gpu, settle_dtype
from tvc.models.checkpoint import find_checkpoint
from tvc.models.family import Family, open_family
from tvc.models.trained import TrainedDefaults
from tvc.policy import Policy, parse_policy
from tvc.policy.spec import PRESETS
from tvc.policy.triggers import Bridge
from tvc.runs.resuming import StoredSettings
from tvc.train import checkpoints
from tvc.train.batches import steps_in_epoch
from tvc.train.corpus import Corpus
from tvc.train.encoded import EncodedImages, FrozenEncoder
from tvc.train.heap import keeping_freed_memory
from tvc.train.history import History
from tvc.train.loop import Diverged, Loop, Stopped, signals_noted
from tvc.train.options import TrainOptions, given_settings
from tvc.train.products import speed_up_linears
from tvc.train.storage import SCRATCH, open_folder, prepare, publish
from tvc.train.summary import announce, summarise
from tvc.train.trainable import TrainableModel
from tvc.train.trainer import Trainer
from tvc.train.weights import load_trainable

_SMALL_MODEL_WEIGHTS = 10**9
_PATIENCE = timedelta(hours=6)  # the first process checks all the data while the others wait


def train(
    traces: Data,
    out: DataPath,
    *,
    recipe: str | Path | None = None,
    data: DataOptions | None = None,
    tell: Callable[[str], object] = lambda _: None,
    **settings: Any,
) -> dict[str, Any]:
    """Run, or resume, a training in the folder `out`. `settings`, fields of `TrainOptions`, override `recipe`.

    Returns what `tvc train --json` prints. Under `torchrun`, all processes but the first return an empty summary.
    """
    stored, out = StoredSettings(out, "train"), Path(out).expanduser().absolute()
    plan = TrainOptions(**stored.keywords(TrainOptions, given_settings(recipe, settings)))
    accelerator = _start(plan, out)
    with accelerator.local_main_process_first():
        family = _open_fitting(plan, accelerator)
        torch.manual_seed(plan.seed)
        model, _ = load_trainable(family, plan.lora_rank)
    reading, traces = stored.options(DataOptions, data), list(traces) if isinstance(traces, Iterator) else traces
    plan = _settled(_suited_to(plan, traces, reading, family), family, model, accelerator.device)

    with ExitStack() as held:
        folder, shared = None, [None] * 4
        if accelerator.is_main_process:
            folder = held.enter_context(open_folder(out, family, plan))
            shared = prepare(folder, traces, reading, family, model, plan)
        corpus, rows, saves, cache_bytes = broadcast_object_list(shared)
        steps = plan.max_steps or plan.epochs * steps_in_epoch(len(corpus.training), plan.batch_size)
        history = History(out, rows, saves, folder.work if folder else None, accelerator.log)
        policy, failure = _trained_policy(plan, corpus), None
        plain = not plan.look_policy.can_look
        trained = TrainedDefaults(policy, plan.max_image_tokens, family.chat.thinking, plan.prompt, plan.system, plain)
        if history.step < steps or saves:
            if folder:
                announce(tell, plan, corpus, steps, history.step)
            try:
                held.enter_context(signals_noted(accelerator))  # also while the model is written
                with keeping_freed_memory(accelerator.device.type == "cpu"):
                    learnt = _learn(accelerator, family, model, corpus, plan, history, steps, cache_bytes)
            except Stopped as stop:
                failure = stop
            else:
                del model
                gc.collect()  # its layers refer to themselves
                if folder:
                    publish(family, learnt, plan, trained, corpus, out)
                    history.commit(finished=True)
        if not folder:
            return {}
        summary = {"model": family.checkpoint.name, "policy": str(trained.policy)} | summarise(history, corpus)
        summary |= {"planned_steps": steps, "complete": not failure, "failure": str(failure) if failure else None}
        summary["diverged"] = isinstance(failure, Diverged)
        if not failure:
            shutil.rmtree(out / SCRATCH)
            shutil.rmtree(out / "checkpoints", ignore_errors=True)
        folder.write_json("summary.json", summary)
        return summary


def _open_fitting(plan: TrainOptions, accelerator: Accelerator) -> Family:
    """On a GPU the memory is checked before the weights are downloaded, and the default is a model that fits."""
    device, shards = accelerator.device, accelerator.num_processes if plan.fsdp else 1
    for name in [plan.model] if plan.model else default_models(device):
        family = open_family(find_checkpoint(name), plan.thinking)
        # A weight that learns is held in float32, with its gradient and two moments. A frozen one takes two bytes.
        needed = family.count_weights() * (2 if plan.lora_rank else 16) / shards if device.type == "cuda" else 0
        if not needed or needed < (free := torch.cuda.mem_get_info(device)[0]):
            return family
    remedy = "name a smaller --model" if plan.lora_rank else "add --lora-rank 16"
    raise InputError(
        f"Training {name} needs {needed / 2**30:,.0f} GiB of each GPU but {free / 2**30:,.0f} are free; "
        f"{remedy}, or use --fsdp on more GPUs."
    )


def _start(plan: TrainOptions, out: Path) -> Accelerator:
    if plan.tracker and not importlib.util.find_spec(plan.tracker):
        raise InputError(f"--tracker {plan.tracker} is not installed; run: pip install 'tvc[{plan.tracker}]'")
    device = choose_device(plan.device)
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if device.type == "cuda" and not launched:
        torch.cuda.set_device(device)
    AcceleratorState._reset_state(reset_partial_state=not launched)  # an earlier run here may have had another device
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no",  # `Trainer` casts, also where the model is sharded
        log_with=plan.tracker,
        project_dir=out,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=_PATIENCE)],
    )


def _settled(plan: TrainOptions, family: Family, model: Any, device: torch.device) -> TrainOptions:
    """With the defaults that depend on the model and the device."""
    small = sum(weight.numel() for weight in model.get_decoder().parameters()) < _SMALL_MODEL_WEIGHTS
    dtype: Any = settle_dtype(family, device.type, plan.model_options.dtype_name)
    if dtype == "auto":  # on a GPU
        dtype = "float32" if is_old_gpu(device) else "bfloat16"
    trained = family.trained
    inherited = trained.asking if trained else {}
    stays_plain = trained and trained.plain and plan.policy == "auto"
    return replace(
        plan,
        policy=str(
            parse_policy("none" if stays_plain else plan.policy, trained.policy if trained else PRESETS["auto"])
        ),
        learning_rate=plan.learning_rate or (1e-4 if small or plan.lora_rank else 2e-5),
        dtype=dtype,
        **{name: value for name, value in inherited.items() if getattr(plan, name) is None},
    )


def _learn(
    accelerator: Accelerator,
    family: Family,
    model: Any,
    corpus: Corpus,
    plan: TrainOptions,
    history: History,
    steps: int,
    cache_bytes: int,
) -> dict[str, torch.Tensor]:
    dtype = getattr(torch, plan.dtype)
    encoder = FrozenEncoder(family, model, accelerator.device, plan)
    if accelerator.device.type == "cpu" and dtype == torch.float32:
        speed_up_linears(model)
    folder = history.folder / SCRATCH / "encoded"
    images = EncodedImages(encoder, folder, cache_bytes // accelerator.num_processes)
    trainer = Trainer(accelerator, family, TrainableModel(family, model), images, corpus, plan, dtype)
    accelerator.init_trackers("tensorboard" if plan.tracker == "tensorboard" else "tvc")
    try:
        Loop(accelerator, trainer, corpus, plan, history).run(steps)
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
    return checkpoints.gather_learnt(trainer)


def _suited_to(plan: TrainOptions, traces: Data, reading: DataOptions, family: Family) -> TrainOptions:
    """Data whose looks name boxes teaches those, after a first view of one tile."""
    examples = (each for _, each in read_examples(traces, reading) if isinstance(each, Example))
    in_mid_reply = {bool(look.text_offset or look.caption) for each in examples for look in each.looks if look.box}
    if not in_mid_reply:
        return plan
    # Straight after an image, a small model loses the first token of its answer.
    usual = "select=written" if any(in_mid_reply) else "select=written,after=question"
    policy = usual if plan.policy == "auto" else plan.policy
    return replace(plan, policy=policy, max_image_tokens=plan.max_image_tokens or family.tile_tokens)


def _trained_policy(plan: TrainOptions, corpus: Corpus) -> Policy:
    """A model that saw no look keeps the trigger too, and just never writes the bridge."""
    if not plan.look_policy.can_look:
        return Policy(when=(Bridge(),))
    return replace(plan.look_policy, max_looks=max(plan.look_policy.max_looks, corpus.most_looks))

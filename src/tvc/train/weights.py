"""Making a stock model trainable, and writing the trained one as a folder that `transformers` loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tvc.models.family import Family
from tvc.models.trained import TrainedDefaults
from tvc.train.trainable import TrainableModel

# What a tokenizer, a processor and a chat template are stored in.
_COMPANIONS = (
    "tokenizer*",
    "*_tokens*.json",
    "*processor_config.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "LICENSE*",
)


def load_trainable(family: Family, lora_rank: int) -> tuple[Any, Any]:
    """(the stock model, its `peft` wrapper if any). The connector always learns, and the encoder never does."""
    model = family.load_weights("auto")
    connector = family.vision(model).connector
    if not lora_rank:
        for module in (model.get_decoder(), model.lm_head, connector):
            module.requires_grad_(True)
        return model, None

    from peft import LoraConfig, get_peft_model

    names = {module: name for name, module in model.named_modules()}
    config = LoraConfig(
        r=lora_rank,
        lora_alpha=2 * lora_rank,
        target_modules=[names[each] for each in model.get_decoder().modules() if type(each) is torch.nn.Linear],
        modules_to_save=[names[each] for each in ([connector] if connector in names else connector.children())],
    )
    adapted = get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = family.checkpoint.name
    return model, adapted


def place(trainable: TrainableModel, device: torch.device, dtype: torch.dtype, sharded: bool) -> None:
    """What learns is held in float32, or small updates would round away.

    Sharding goes layer by layer, so that a model larger than one device is never whole on it.
    """
    settings: Any = {"mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)}
    placed: set[torch.nn.Module] = set()
    for unit in (*trainable.decoder.layers, trainable):
        for module in set(unit.modules()) - placed:
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(device, torch.float32 if weight.requires_grad else dtype)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        placed.update(unit.modules())
        if sharded:
            fully_shard(unit, **settings)


def export(
    family: Family,
    learnt: dict[str, torch.Tensor],
    lora_rank: int,
    dtype: torch.dtype,
    trained: TrainedDefaults,
    longest: int,
    folder: Path,
) -> None:
    """Put the student's `learnt` weights into a fresh stock model. LoRA is merged, and also kept in `adapter/`."""
    model, adapted = load_trainable(family, lora_rank)
    model.to(dtype)
    for name, weight in TrainableModel(family, model).named_parameters():
        if weight.requires_grad:
            weight.data = learnt.pop(name).to(weight.dtype)
    if adapted:
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        trained.write(folder / "adapter")
        model = adapted.merge_and_unload()
    text_config = model.config.get_text_config()
    text_config.max_position_embeddings = max(text_config.max_position_embeddings, longest)
    for config in filter(None, (model.config, *(getattr(model.config, name) for name in model.config.sub_configs))):
        config.dtype = dtype
    model.save_pretrained(folder, max_shard_size="5GB")
    source = family.checkpoint.folder
    # Copied, because saving would check sampling settings that many published models would fail.
    for file in {file for pattern in (*_COMPANIONS, "generation_config.json") for file in source.glob(pattern)}:
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    trained.write(folder)

"""Reading a checkpoint's weights into a `transformers` model, on the CPU."""

import re
import warnings
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

from tvc.core.errors import InputError, first_line
from tvc.models.checkpoint import Checkpoint

_ABOVE_EMBEDDINGS = re.compile(r"(?:^|language_model\.|text_model\.)(?:model\.)?layers\.|lm_head")


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
    checkpoint.fetch_weights()
    model = _loaded(checkpoint, AutoModelForImageTextToText, checkpoint.folder, dtype=dtype)
    if adapter := checkpoint.adapter:
        from peft import PeftModel

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
        except Exception as error:
            raise InputError(f"Cannot apply the adapter in {adapter}: {first_line(error)[:200]}.") from error
    return model.requires_grad_(False)


def load_without_layers(checkpoint: Checkpoint, config: Any) -> Any:
    """No file is fetched that holds only the language model's layers, and those may be quantised."""

    def is_needed(name: str) -> bool:
        return not _ABOVE_EMBEDDINGS.search(name)

    text, weights = config.get_text_config(), dict[str, torch.Tensor]()
    for file in checkpoint.fetch_weights(is_needed):
        with safe_open(file, "pt") as stored:
            weights |= {name: stored.get_tensor(name) for name in filter(is_needed, stored.keys())}
    text.num_hidden_layers, text.layer_types = 0, []
    text.tie_word_embeddings = config.tie_word_embeddings = True  # so that no head is made
    vars(config).pop("quantization_config", None)
    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return _loaded(checkpoint, kind, None, config=config, state_dict=weights, dtype="auto").requires_grad_(False)


def _loaded(checkpoint: Checkpoint, kind: Any, source: Any, **settings: Any) -> Any:
    try:
        model, report = kind.from_pretrained(source, output_loading_info=True, **settings)
    except Exception as error:
        raise unloadable(checkpoint, first_line(error)) from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill these in at random
        raise unloadable(checkpoint, f"{len(missing)} weights are missing, such as {missing[0]}")
    return model


def unloadable(checkpoint: Checkpoint, cause: str) -> InputError:
    return InputError(f"Cannot load model {checkpoint.name!r}: {cause}; check that its files are complete.")

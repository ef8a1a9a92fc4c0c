"""Which language models run exactly, and on which of the engine's two decoders."""

from typing import Any

import torch

from tvc.core.errors import InputError

_LLAMA_SHAPED = ("llama", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
_OTHER_SHAPES = (
    "gemma3_text",
    "gemma4_text",
    "glm4v_text",
    "glm4v_moe_text",
    "qwen3_moe",
    "qwen3_vl_moe_text",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
# These are the same at every length within the context. `dynamic` only changes beyond it.
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn", "proportional", "dynamic")


def check_supported(config: Any) -> None:
    """Refuse a language model that would run wrongly."""
    if config.model_type not in (known := _LLAMA_SHAPED + _OTHER_SHAPES):
        raise InputError(f"The language model is a {config.model_type!r}; use a model built on {', '.join(known)}.")
    for rotation in _rotations(config):
        if rotation not in _FIXED_ROTATIONS:
            scalings = ", ".join(_FIXED_ROTATIONS)
            raise InputError(f"The language model has {rotation} rotary scaling; use one of {scalings}.")
    both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if both_ways or getattr(config, "attn_logit_softcapping", None):
        raise InputError("The language model caps its attention or attends both ways; use a stock checkpoint.")


def can_lengthen(config: Any) -> bool:
    """Whether positions turn the same way if the context is declared longer."""
    return _rotations(config).isdisjoint({"dynamic", "yarn"})


def _rotations(config: Any) -> set[str]:
    kinds = config.rope_parameters
    return {each["rope_type"] for each in ([kinds] if "rope_type" in kinds else kinds.values())}


def _layer_kinds(config: Any) -> list[str]:
    """For each layer: `full_attention`, `sliding_attention` or, where it is recurrent, `linear_attention`."""
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def attending_layers(config: Any) -> dict[int, str]:
    """The kind of each layer that is not recurrent, by its index."""
    return {index: kind for index, kind in enumerate(_layer_kinds(config)) if kind != "linear_attention"}


def sees_ahead(config: Any, window: int | None) -> bool:
    """Whether an image's cells may on such a layer. In Gemma 4 they do only where there is a window."""
    return bool(window) or config.model_type != "gemma4_text"


def head_shapes(config: Any) -> set[tuple[int, int]]:
    """(key-value heads, the size of a head). Gemma 4's layers have two."""
    layers = config.per_layer_config if config.model_type == "gemma4_text" else [config]
    return {
        (each.num_key_value_heads, getattr(each, "head_dim", None) or each.hidden_size // each.num_attention_heads)
        for each in layers
    }


def is_recurrent(config: Any) -> bool:
    return "linear_attention" in _layer_kinds(config)


def fits_fused_decoder(config: Any) -> bool:
    return (
        config.model_type in _LLAMA_SHAPED
        and config.hidden_act == "silu"
        and set(_layer_kinds(config)) == {"full_attention"}
    )


def soft_capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits

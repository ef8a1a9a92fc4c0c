"""The settings of a training run, and the recipe files that hold them."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tvc.core.checks import check_choices, check_count, check_keywords, check_number, check_text
from tvc.core.errors import InputError, first_line, unknown
from tvc.options import ModelOptions, Options, Switch
from tvc.policy import Policy, parse_policy
from tvc.policy.crops import Written
from tvc.policy.triggers import Box, Bridge

Tracker = Literal["tensorboard", "wandb"]
_RECIPES = Path(__file__).parent / "recipes"
_MAX_RECIPE_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """What is trained, and how.

    Attributes:
        model: The student: a hub id or a folder. The default is SmolVLM-256M on a CPU and Qwen2-VL on a GPU.
        policy: How looks are laid out, as in `place=move,pool=2`; the data says where they fall. The default is
            `place=append,pool=4`, or `select=written` for data whose looks name boxes. `none` is plain
            fine-tuning, without bridge, look or caption.
        max_image_tokens: Budget for each image, stored with the model. The default is the model's own.
        system: System prompt, for rows that have none. It is stored with the model, as is `prompt`.
        prompt: `reason` adds the paper's step-by-step request; anything else is a template with {question}.
        thinking: `on` or `off`, for a model whose chat template can do either. It is stored with the model.
        epochs: Passes over the data.
        max_steps: Take exactly this many steps, in place of whole epochs.
        batch_size: Examples in one step, over all processes.
        learning_rate: The peak of AdamW's cosine schedule. The default is the paper's 2e-5, or 1e-4 with LoRA and
            for a language model of under a billion weights.
        warmup: The share of the steps in which the learning rate rises.
        weight_decay: AdamW's, on matrices.
        max_grad_norm: Gradients are clipped to this norm.
        lora_rank: Train the language model through LoRA of this rank. 0 trains all its weights.
        max_length: Longer examples are left out, never cut. The default is the model's context, but at least
            12,288 tokens and at most 32,768.
        validation: Data for the validation loss, or `none`. By default 2% of 200 or more examples are held out.
        seed: Sets the order of the examples, and LoRA's start.
        device: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one.
        dtype: Precision of the arithmetic and of the saved model: `float32`, or `bfloat16`, the default on a GPU
            or a CPU that has it. Updates always add up in float32.
        fsdp: Shard weights, gradients and optimiser over the processes.
        pass_tokens: Tokens packed into one forward pass. The default is 512 on a CPU and 8,192 on a GPU.
        gradient_checkpointing: Recompute activations. `auto` does so in a pass that memory could not hold.
        cache_gb: Disk for the frozen encoder's output. The default is half of what checkpoints leave free.
        feature_cache: `on` also shares that output with other commands, on a CPU.
        save_minutes: Time between checkpoints.
        tracker: Also log to TensorBoard (in the run's folder) or to Weights & Biases.
    """

    model: str | None = None
    policy: str = "auto"
    max_image_tokens: int | None = None
    system: str | None = None
    prompt: str | None = None
    thinking: Switch = "auto"
    epochs: int = 3
    max_steps: int | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    warmup: float = 0.1
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    lora_rank: int = 0
    max_length: int | None = None
    validation: str | None = None
    seed: int = 0
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "fp32", "bf16"] = "auto"
    fsdp: bool = False
    pass_tokens: int | None = None
    gradient_checkpointing: Switch = "auto"
    cache_gb: float | None = None
    feature_cache: Literal["on", "off"] = "on"
    save_minutes: float = 30
    tracker: Tracker | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "max_steps", "batch_size", "max_length", "pass_tokens"):
            check_count(name, getattr(self, name), 1)
        check_count("lora_rank", self.lora_rank, 0, 4096)
        check_count("seed", self.seed, 0, 2**32 - 1)
        limits = {"learning_rate": 1, "warmup": 1, "weight_decay": 1, "max_grad_norm": 1e9}
        for name, most in (limits | {"cache_gb": 1e9, "save_minutes": 1e9}).items():
            check_number(name, getattr(self, name), 1e-12 if name in ("learning_rate", "max_grad_norm") else 0, most)
        for name in ("model", "validation", "device"):
            check_text(name, getattr(self, name) or "")
        check_choices(self)
        if self.fsdp not in (False, True):
            raise unknown("fsdp", str(self.fsdp), ["false", "true"])
        if self.device == "cuda:all":
            raise InputError("Training takes one process a GPU; start it with torchrun, and add --fsdp.")
        if self.prompt == "describe":
            raise InputError("--prompt describe asks for a description, which traces are not; leave it out.")
        _ = self.options, self.model_options, self.look_policy

    @property
    def options(self) -> Options:
        return Options(max_image_tokens=self.max_image_tokens, system=self.system, prompt=self.prompt)

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(model=self.model, device=self.device, dtype=self.dtype, thinking=self.thinking)

    @property
    def look_policy(self) -> Policy:
        """The policy as the trained model will follow it: it calls for the image by writing the bridge."""
        policy = parse_policy(self.policy)
        if (policy.place == "prompt" and policy.select != Written()) or policy.contrast or policy.budget:
            raise InputError(
                "Training lays out only looks that a model calls for; leave out zoom, contrast and budget."
            )
        if policy.selector.needs_cells or policy.selector.needs_heat:
            raise InputError(
                "select depends on a model's own features and attention; train with pool, and select later."
            )
        call = Box() if policy.select == Written() else Bridge()
        return replace(policy, when=(call,), large="same") if policy.can_look else Policy()


def given_settings(recipe: str | Path | None, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` override the recipe's."""
    return (read_recipe(recipe) if recipe else {}) | _known(settings)


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    """A TOML file of settings, or the name of one that comes with tvc."""
    shipped = {path.stem: path for path in sorted(_RECIPES.glob("*.toml"))}
    path = shipped.get(str(recipe), Path(recipe).expanduser())
    if not path.is_file():
        raise unknown("recipe", str(recipe), [*shipped, "a TOML file"])
    try:
        if path.stat().st_size > _MAX_RECIPE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        content = path.read_bytes()
        settings = tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
        settings = _known({name.strip().lower().replace("-", "_"): value for name, value in settings.items()})
        TrainOptions(**settings)
    except InputError as error:
        raise InputError(f"Recipe {path}: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the recipe {path}: {first_line(error)}; write it as TOML.") from error
    return settings


def _known(settings: dict[str, Any]) -> dict[str, Any]:
    check_keywords("setting", settings, TrainOptions)
    return settings

"""The settings shared by the Python API and every command, each with its default and help text."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvc.core.checks import check_choices, check_count, check_keywords, check_number, check_text
from tvc.core.errors import InputError, unknown
from tvc.core.schemas import checked_schema

DEFAULT_MAX_NEW_TOKENS = 8192
THINKING_MAX_NEW_TOKENS = 32_768
MAX_SAMPLES = 1024
PROMPT_NAMES = ("reason", "describe")

Dtype = Literal["auto", "float32", "bfloat16", "float16", "int16", "int8", "fp32", "bf16", "fp16"]
Switch = Literal["auto", "on", "off"]
_MAY_FOLLOW_THINKING = ("max_new_tokens", "temperature", "top_p", "top_k", "presence_penalty", "repetition_penalty")
_FULL_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Which model runs, and where.

    Attributes:
        model: Hub id, optionally with @revision, or folder. The default is SmolVLM-256M on a CPU and Qwen2-VL on a GPU.
        base_url: Use the model of that name on this OpenAI-compatible server, such as vLLM, SGLang or a hosted API.
            Its key is read from TVC_MODEL_API_KEY.
        device: `cpu`, `cuda`, `cuda:N`, or `cuda:all` to spread the model over every GPU. `auto` takes a GPU if
            there is one, and all of them if the model would not fit one.
        dtype: `auto` is the checkpoint's, or float32 on a CPU without bfloat16 instructions. On a CPU, `float32` gives
            the very tokens of `transformers`, and `int16` and `int8` are faster.
        thinking: `on` or `off`, for a model whose chat template can do either.
        enlarge: Whether an image without a budget is enlarged to the most tiles, where the model's processor does
            that. `auto` is `on` on a GPU and for a model that tvc trained.
        min_image_tokens: Enlarge a small image to so many tokens, if the model allows it. VLMEvalKit uses 1,280.
        max_batch: Sequences decoded at once. The default is 32 on a CPU and 256 on a GPU.
        cache_tokens: Size of the KV cache. The default follows the free memory.
        speculate: `on` checks guesses at the next tokens, made from earlier text, in the same pass.
        decoder: `transformers` runs the language model through that library, in place of our faster kernels.
        feature_cache: `on` keeps the features that a CPU computes on disk, for later commands. A server never does.
    """

    model: str | None = None
    base_url: str | None = None
    device: str = "auto"
    dtype: Dtype = "auto"
    thinking: Switch = "auto"
    enlarge: Switch = "auto"
    min_image_tokens: int | None = None
    max_batch: int | None = None
    cache_tokens: int | None = None
    speculate: Literal["on", "off"] = "on"
    decoder: Literal["auto", "transformers"] = "auto"
    feature_cache: Literal["on", "off"] = "on"

    def __post_init__(self) -> None:
        check_choices(self)
        kind, colon, index = self.device.partition(":")
        if self.device not in ("auto", "cpu", "cuda", "cuda:all") and not (
            kind == "cuda" and colon and index.isdecimal()
        ):
            raise unknown("device", self.device, ["auto", "cpu", "cuda", "cuda:N", "cuda:all"])
        check_count("min_image_tokens", self.min_image_tokens, 1, 16_384)
        check_count("max_batch", self.max_batch, 1, 4096)
        check_count("cache_tokens", self.cache_tokens, 16)
        if self.base_url is not None:
            if not self.base_url.startswith(("http://", "https://")) or not self.model:
                raise InputError("--base-url needs a URL such as http://localhost:8000/v1, and the server's --model.")
            if {self.device, self.dtype, self.enlarge} != {"auto"} or self.cache_tokens or self.min_image_tokens:
                raise InputError("A server has its own device, precision, tiling and cache; leave those options out.")

    @property
    def dtype_name(self) -> str:
        return _FULL_DTYPE_NAMES.get(self.dtype, self.dtype)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Spreading a job over several engines.

    Attributes:
        ray: The address of a Ray cluster, or `local` to start one on this machine. It needs the `ray` extra.
        workers: Engines to run. The default is one a GPU; without GPUs, one for eight cores, and at least two.
    """

    ray: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 1)
        if self.workers and not self.ray:
            raise InputError("--workers counts Ray's workers; add --ray local, or a cluster's address.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a question is put and how the reply is decoded.

    Attributes:
        max_new_tokens: Most tokens kept in a reply, not counting drafts or bridges. The default is 8,192
            (32,768 for a thinking model), or what the context has room for.
        max_thinking_tokens: After so many tokens an open thinking span is closed, and the model answers.
        max_image_tokens: Budget for each image. The default is the model's own.
        temperature: 0 is greedy, and the default. Only a thinking model that is given none samples with its
            published temperature, top-p and top-k.
        if_thinking: Settings, as JSON, for a reply that opens <think> by itself. By default they are a thinking
            model's, in place of any temperature and length that were not given.
        top_p: Sample from the likeliest tokens that together have this probability.
        top_k: Sample from this many tokens; 0 is all.
        repetition_penalty: Above 1, discourages tokens already in the context.
        presence_penalty: Taken off the logit of each token that the reply already holds.
        frequency_penalty: The same, once for each time that it holds it.
        seed: The same seed, question and images give the same samples.
        system: System prompt. The default is the chat template's.
        prompt: `reason` adds the paper's step-by-step request; `describe` has the model describe the image
            and then cues its answer; anything else is a template with {question}.
        json_schema: The answer, after any reasoning and looks, is JSON that fits this schema.
        logprobs: Keep each token's log-probability, and those of so many of the likeliest tokens.
    """

    max_new_tokens: int | None = None
    max_thinking_tokens: int | None = None
    max_image_tokens: int | None = None
    temperature: float | None = None
    if_thinking: str | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int = 0
    system: str | None = None
    prompt: str | None = None
    json_schema: str | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 1)
        check_count("max_thinking_tokens", self.max_thinking_tokens, 1)
        check_count("max_image_tokens", self.max_image_tokens, 1, 10**9)
        check_count("top_k", self.top_k, 0, 10**9)
        check_count("seed", self.seed, 0)
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_p", self.top_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty or 0, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_count("logprobs", self.logprobs, 0, 20)
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", checked_schema(self.json_schema))
        if self.if_thinking is not None:
            self.thinking_by_itself()
        if self.system is not None:
            check_text("system prompt", self.system)
        if self.prompt is not None:
            check_text("prompt", self.prompt)
            if self.prompt not in PROMPT_NAMES and "{question}" not in self.prompt:
                raise unknown("prompt", self.prompt, [*PROMPT_NAMES, "a template with {question}"])

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        check_keywords("option", keywords, cls)
        return cls(**keywords)

    def with_defaults(self, **defaults: Any) -> "Options":
        """Fills in what was not given. Sampling that `defaults` leave open is greedy, over all tokens."""
        chosen: dict[str, Any] = {"temperature": 0.0, "top_p": 1.0, "top_k": 0} | defaults
        return replace(self, **{name: value for name, value in chosen.items() if getattr(self, name) is None})

    def thinking_by_itself(self) -> "Options":
        try:
            changes = dict(json.loads(self.if_thinking or "{}"))
        except (ValueError, TypeError, RecursionError):
            raise InputError('--if-thinking takes a JSON object, such as {"temperature": 0.6}.') from None
        for name in changes.keys() - _MAY_FOLLOW_THINKING:
            raise unknown("setting of --if-thinking", name, _MAY_FOLLOW_THINKING)
        return replace(self, if_thinking=None, **changes)

    def check_samples(self, samples: int) -> None:
        check_count("samples", samples, 1, MAX_SAMPLES)
        if samples > 1 and self.temperature == 0:
            raise InputError(f"{samples} greedy samples would all be the same; add a temperature, such as 1.")


def yielding_to(given: dict[str, Any], if_thinking: str | None) -> str | None:
    """An `if_thinking` that is inherited changes nothing that has been given since."""
    inherited = json.loads(if_thinking or "{}")
    changes = {name: value for name, value in inherited.items() if given.get(name) is None}
    return if_thinking if changes == inherited else json.dumps(changes)

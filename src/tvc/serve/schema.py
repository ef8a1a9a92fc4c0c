"""The chat request. A field is honoured, is known to change nothing, or is refused."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.images import MAX_PIXELS, Picture, load_picture, room_for
from tvc.core.messages import read_messages, source_of
from tvc.core.problem import MAX_IMAGES, Problem
from tvc.core.thumbnails import shrunk

MAX_CHOICES = 128
MAX_MESSAGES = MAX_PARTS = 1024
_MAX_FIELDS = 64
_LOW_DETAIL = 512
# Accepted only at the value with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_p": (0,),
    "logit_bias": ({},),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
# These cannot change a reply: labels, what a client sends back of an earlier reply, and tools that it may decline.
_LABELS = (
    *(
        "user",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "include_obfuscation",
        "store",
        "cache_control",
    ),
    *(
        "name",
        "id",
        "annotations",
        "refusal",
        "parsed",
        "provider_specific_fields",
        "thinking_blocks",
        "reasoning",
        "reasoning_content",
    ),
    *("tools", "functions"),
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"it has over {_MAX_FIELDS} fields")
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
        }


def _or_text(wrap: Callable[[str], Any]) -> BeforeValidator:
    """A field that may also be given as a bare string."""
    return BeforeValidator(lambda given: wrap(given) if isinstance(given, str) else given)


class _Text(_Strict):
    type: Literal["text"]
    text: str


class _ImageUrl(_Strict):
    url: str
    detail: Literal["auto", "high", "low"] = "auto"


class _Image(_Strict):
    type: Literal["image_url"]
    image_url: Annotated[_ImageUrl, _or_text(lambda url: {"url": url})]


class _FileData(_Strict):
    file_data: str
    filename: str = ""


class _File(_Strict):
    type: Literal["file"]
    file: _FileData


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image | _File, Field(discriminator="type")]],
        Field(max_length=MAX_PARTS),
        _or_text(lambda text: [{"type": "text", "text": text}]),
    ] = []


class _JsonSchema(_Strict):
    content: dict[str, Any] = Field(alias="schema")
    description: str = ""
    strict: bool = True


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None


class _TemplateSwitches(_Strict):
    enable_thinking: bool | None = None


class _StreamOptions(_Strict):
    include_usage: bool = False


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class ChatRequest(_Strict):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[list[_Stop], Field(max_length=16), _or_text(lambda stop: [stop])] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: _ResponseFormat = _ResponseFormat()
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    # Beyond OpenAI's own.
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = None
    policy: str | None = None
    max_image_tokens: int | None = None
    max_thinking_tokens: int | None = None
    prompt: str | None = None
    chat_template_kwargs: _TemplateSwitches = _TemplateSwitches()

    def options(self) -> dict[str, Any]:
        """Keywords of `Options`, for what the request sets."""
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InputError("max_tokens and max_completion_tokens differ; give one.")
        same = ("temperature", "top_p", "repetition_penalty", "max_image_tokens", "max_thinking_tokens", "prompt")
        given = {name: getattr(self, name) for name in (*same, "presence_penalty", "frequency_penalty")}
        given["logprobs"] = self.top_logprobs if self.logprobs or self.top_logprobs else None
        if (wanted := self.response_format).type != "text":
            given["json_schema"] = wanted.json_schema.content if wanted.json_schema else {"type": "object"}
        given["max_new_tokens"] = self.max_tokens or self.max_completion_tokens
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        given["seed"] = None if self.seed is None else self.seed % 2**64
        return {name: value for name, value in given.items() if value is not None}

    @property
    def wants_low_detail(self) -> bool:
        """Of every image. One among others is only made small."""
        parts = [part for message in self.messages for part in message.content if not isinstance(part, _Text)]
        return bool(parts) and all(isinstance(part, _Image) and part.image_url.detail == "low" for part in parts)

    def problem(self) -> Problem:
        """Decodes the images, so it takes a while."""
        pixels: list[int] = []

        def load(part: Mapping[str, Any], name: str) -> list[Picture]:
            if not isinstance(content := source_of(part, name)[0], bytes):
                raise InputError(
                    f"Image {name} is not a base64 `data:` URL. The server fetches no URL and reads no file."
                )
            if len(pixels) == MAX_IMAGES:
                raise InputError(f"A request may hold {MAX_IMAGES} images; send fewer.")
            pages = load_pages(content, name, MAX_PIXELS - sum(pixels))
            pixels.append(sum(page.size[0] * page.size[1] for page in pages if not page.redraw))
            return list(map(_small, pages)) if part.get("image_url", {}).get("detail") == "low" else pages

        return read_messages([message.model_dump() for message in self.messages], load)


def _small(picture: Picture) -> Picture:
    with room_for(picture.size):
        pixels = shrunk(picture.pixels(), _LOW_DETAIL)
        return picture if pixels.size == picture.size else load_picture(pixels, picture.name)

"""The chat request. A field is honoured, is known to change nothing, or is refused."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tvc.core.errors import InputError
from tvc.core.images import MAX_PIXELS, Picture, load_picture
from tvc.core.problem import MAX_IMAGES, Problem, Turn

MAX_CHOICES = 128
MAX_MESSAGES = MAX_PARTS = 1024
_MAX_FIELDS = 64
# Accepted only at the value with which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_p": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "annotations": ([],),
    "detail": ("auto", "high"),
}
_LABELS = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "include_obfuscation")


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


class _Image(_Strict):
    type: Literal["image_url"]
    image_url: Annotated[_ImageUrl, _or_text(lambda url: {"url": url})]


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[_Text | _Image, Field(discriminator="type")]],
        Field(max_length=MAX_PARTS),
        _or_text(lambda text: [{"type": "text", "text": text}]),
    ] = []
    # An earlier reply's own, sent back by a client. Chat templates leave it out, and so do we.
    reasoning: str = ""
    reasoning_content: str = ""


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
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    # Beyond OpenAI's own.
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = None
    policy: str | None = None
    max_image_tokens: int | None = None
    max_thinking_tokens: int | None = None
    prompt: str | None = None

    def options(self) -> dict[str, Any]:
        """Keywords of `Options`, for what the request sets."""
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InputError("max_tokens and max_completion_tokens differ; give one.")
        same = ("temperature", "top_p", "repetition_penalty", "max_image_tokens", "max_thinking_tokens", "prompt")
        given = {name: getattr(self, name) for name in same}
        given["max_new_tokens"] = self.max_tokens or self.max_completion_tokens
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        given["seed"] = None if self.seed is None else self.seed % 2**64
        return {name: value for name, value in given.items() if value is not None}

    def problem(self) -> Problem:
        """Decodes the images, so it takes a while."""
        if self.messages[-1].role != "user":
            raise InputError("The last message must be the user's; a reply cannot be begun for the model.")
        turns: list[Turn] = []
        pictures: list[Picture] = []
        for index, message in enumerate(self.messages):
            text, offsets = "", []
            for place, part in enumerate(message.content):
                if isinstance(part, _Text):
                    text += part.text
                    continue
                if message.role != "user":
                    raise InputError(f"messages[{index}] holds an image, which only a user's message may.")
                offsets.append(len(text))
                pictures.append(_picture(part, f"messages[{index}].content[{place}]", pictures))
            role = "system" if message.role == "developer" else message.role
            turns.append(Turn(role, text, len(offsets), tuple(offsets) if any(offsets) else ()))
        return Problem(turns[-1].text, pictures, turns[:-1], turns[-1].image_offsets)


def _picture(part: _Image, name: str, earlier: list[Picture]) -> Picture:
    header, _, content = part.image_url.url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InputError(f"Image {name} is not a base64 `data:` URL. The server fetches no URL and reads no file.")
    if len(earlier) == MAX_IMAGES:
        raise InputError(f"A request may hold {MAX_IMAGES} images; send fewer.")
    try:
        decoded = base64.b64decode(content)
    except ValueError:
        raise InputError(f"Image {name} is not valid base64; encode it again.") from None
    return load_picture(decoded, name, MAX_PIXELS - sum(each.size[0] * each.size[1] for each in earlier))

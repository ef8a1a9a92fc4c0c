"""The policy value, and the string that names one: a preset, then overrides."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any, Literal, Self

from more_itertools import flatten

from tvc.core.calls import TOOL_CALL
from tvc.core.checks import check_choices, check_count, check_number, check_text, is_box
from tvc.core.context import LookView
from tvc.core.errors import InputError, unknown
from tvc.core.trace import NEW_REPLY, Place, Show
from tvc.policy.crops import MAX_CROPS, Anywhere, Boxes, Crops, Fixed, Written, Zoom
from tvc.policy.custom import CLASS_NAME, Custom, CustomCompressor, CustomSelector, CustomTrigger, instantiate
from tvc.policy.selection import Attended, Diverse, Pool, Scene, Selector
from tvc.policy.triggers import (
    Answer,
    Attention,
    Box,
    Bridge,
    Every,
    Margin,
    Midpoint,
    Reflection,
    Start,
    Tool,
    Trigger,
)

MAX_POOL = 256
MAX_SPEC_CHARACTERS = 4096

_OWN_BRIDGE = "Let me see the image again:"
_USER_BRIDGE = "Look at the image again, then continue:"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """`Policy("paper,max_looks=2")`, or its keys as keywords: strings as on the command line, or objects."""

    spec: InitVar[str | None] = field(default=None, kw_only=False)
    when: tuple[Trigger, ...] = ()
    place: Place = "append"
    pool: int = 4
    show: Show = "image"
    after: Literal["nothing", "question"] = "nothing"  # what follows a look's images
    max_looks: int = 4
    bridge: str | None = None
    select: Selector | None = None
    budget: int | None = None  # this policy's `max_image_tokens`
    contrast: float = 0.0  # the weight against the prediction without images
    contrast_from: int = 0  # the token at which that begins
    large: Literal["same", "zoom"] = "same"  # for pages that overflow the context, or a picture far over its budget

    def __new__(cls, spec: str | None = None, **keys: Any) -> Self:
        """Only here can a key that was given be told from its default."""
        policy = super().__new__(cls)
        if spec is not None:
            given = {*keys, *["select"] * ("pool" in keys)}
            vars(policy)["_preset"] = {
                name: value for name, value in vars(parse_policy(spec)).items() if name not in given
            }
        return policy

    def __post_init__(self, spec: str | None) -> None:
        vars(self).update(vars(self).pop("_preset", {}))
        when: Any = self.when if isinstance(self.when, tuple | list) else (self.when,)
        when = flatten(parse_policy(f"none,when={each}").when if isinstance(each, str) else [each] for each in when)
        if isinstance(self.select, str):
            object.__setattr__(self, "select", parse_policy(f"none,select={self.select}").select)
        object.__setattr__(self, "when", tuple(each if _is_ours(each) else CustomTrigger(each) for each in when))
        if self.select is not None:
            kind: Any = CustomSelector if hasattr(self.select, "views") else CustomCompressor
            object.__setattr__(self, "select", self.select if _is_ours(self.select) else kind(self.select))
            object.__setattr__(self, "pool", 1)
        check_choices(self)
        check_count("pool", self.pool, 1, MAX_POOL)
        check_count("budget", self.budget, 1, 10**9)
        check_number("contrast", self.contrast, 0, 100)
        check_count("contrast_from", self.contrast_from, 0)
        check_count("max_looks", self.max_looks, 0)
        if self.place == "move" and self.show != "image":
            raise InputError(f"show={self.show} with place=move would delete the image; add place=append.")
        if self.after == "question" and self.place in NEW_REPLY:
            raise InputError(f"after=question is for a look inside a reply, and place={self.place} begins a new one.")
        if self.bridge is not None:
            check_text("bridge", self.bridge)
        if self.place == "prompt" and self.bridge and self.bridge != _OWN_BRIDGE and Bridge() not in self.when:
            raise InputError("place=prompt shows its views beside the question, with no bridge; leave that out.")
        if not self.bridge_text and (Bridge() in self.when or Box() in self.when):
            raise InputError(
                "when=bridge and when=box wait for the model to write the bridge; give one that is not empty."
            )

    @property
    def bridge_text(self) -> str:
        if self.bridge is not None:
            return self.bridge
        is_called_for = any(trigger.is_models_call for trigger in self.when)
        return _USER_BRIDGE if self.place == "turn" and not is_called_for else _OWN_BRIDGE

    @property
    def call_opening(self) -> str | None:
        """The words with which the model begins to call for a look, if it can."""
        if self.offers_tool:
            return TOOL_CALL
        return self.bridge_text if any(trigger.is_models_call for trigger in self.when) else None

    @property
    def offers_tool(self) -> bool:
        return self.can_look and Tool() in self.when

    @property
    def can_look(self) -> bool:
        return bool(self.when) and self.max_looks > 0

    @property
    def selector(self) -> Selector:
        return self.select if self.select and self.show != "nothing" else Pool(self.pool)

    def views(self, scene: Scene) -> list[LookView]:
        """The selector's, or under a control none or blank ones."""
        chosen = () if self.show == "nothing" else self.selector.views(scene)
        return [replace(view, blank=True) if self.show == "blank" else view for view in chosen]

    @property
    def identity(self) -> str:
        """The string, and for users' own objects what their code and attributes were."""
        parts: list[object] = [*self.when, self.select]
        return " ".join([str(self), *(part.fingerprint for part in parts if isinstance(part, Custom))])

    @property
    def label(self) -> str:
        """For a table: with a user's own objects, only the keys that were set, and those objects' arguments."""
        if self.identity == str(self):
            return str(self)
        shown = vars(self) | {"when": "+".join(getattr(each, "label", str(each)) for each in self.when)}
        shown |= {
            "select": getattr(self.select, "label", self.select),
            "pool": Policy.pool if self.select else self.pool,
        }
        return ",".join(f"{name}={value}" for name, value in shown.items() if value != getattr(Policy, name))

    def __str__(self) -> str:
        """Every setting spelt out, so that the string keeps its meaning if a preset changes."""
        extras = {"budget": self.budget, "contrast": float(self.contrast), "large": self.large.replace("same", "")}
        extras["after"] = self.after.replace("nothing", "") * self.can_look
        extras["contrast_from"] = self.contrast_from if self.contrast else 0
        more = "".join(f",{name}={value}" for name, value in extras.items() if value)
        if not self.can_look:
            return f"none{more}"
        kept = f"select={self.select}" if self.select else f"pool={self.pool}"
        return (
            f"none,when={'+'.join(map(str, self.when))},place={self.place},{kept},show={self.show},"
            f"max_looks={self.max_looks},bridge={json.dumps(self.bridge_text, ensure_ascii=False)}{more}"
        )


def only_looks(spelt: str) -> bool:
    """Of a policy's full string: whether it differs from `none` just by its looks. Nothing in it is imported."""
    return spelt.startswith("none,when=") and ",contrast=" not in spelt


def can_be_read_back(name: str, spelt: str) -> bool:
    """A user's own object is named by its arguments or its fingerprint, and only they can give it again."""
    return not name.startswith(f"{spelt} ") and not re.search(r"(?:when=|select=|\+)\w+\(", name)


def _is_ours(part: object) -> bool:
    return type(part).__module__.startswith("tvc.policy.")


PRESETS = {
    "none": Policy(),
    "paper": Policy(when=(Midpoint(),), place="move", pool=4, max_looks=1),
    "periodic": Policy(when=(Reflection(), Every(512)), place="append", pool=4, max_looks=4),
    "zoom": Policy(when=(Start(),), place="prompt", select=Zoom(), max_looks=1),
    "tool": Policy(when=(Tool(),), place="turn", select=Written()),
    # A reply's opening still follows its image, and contrast there was measured to gain nothing.
    "contrast": Policy(contrast=1.0, contrast_from=48),
    # Only when the model asks: a look that is forced on it can derail its chain, even if nothing is taken away.
    "auto": Policy(when=(Bridge(),), place="append", pool=4, max_looks=4),
}


def _count(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text  # `Policy` names what is wrong


def _number(text: str) -> float | str:
    return float(text) if re.fullmatch(r"\s*[0-9]*\.?[0-9]+(?:e-[0-9]+)?\s*", text) else text


def _quotable(text: str) -> str:
    try:
        return json.loads(text, strict=False) if text.startswith('"') else text
    except ValueError:
        raise InputError(f'The quoted text {text[:80]} is malformed; write it as a JSON string, "...".') from None


def _share(text: str) -> float:
    name, _, argument = text.partition(":")
    if isinstance(_number(argument), str) or not 0 < float(argument) <= 1:
        raise InputError(f"{text[:80]!r} needs a number above 0 and at most 1, as in {name.strip()}:0.25.")
    return float(argument)


_PLAIN: dict[str, Trigger] = {
    str(trigger): trigger for trigger in (Start(), Midpoint(), Reflection(), Bridge(), Box(), Tool(), Answer())
}


def _trigger(text: str) -> Trigger | str:
    """A string names a user's class, which is not yet imported."""
    name, colon, argument = (part.strip() for part in text.lower().partition(":"))
    if name == "every":
        if not re.fullmatch(r"[0-9]{1,9}", argument) or int(argument) < 1:
            raise InputError(f"Trigger {text[:80]!r} needs a positive number of tokens, as in every:256.")
        return Every(int(argument))
    if name in ("margin", "attention"):
        return (Margin if name == "margin" else Attention)(_share(text))
    if name in _PLAIN and not colon:
        return _PLAIN[name]
    if CLASS_NAME.fullmatch(text.strip()):
        return text.strip()
    raise unknown("trigger", text, [*_PLAIN, "every:N", "margin:X", "attention:X", "module:Class"])


_CROPS: dict[str, type[Crops]] = {"zoom": Zoom, "random": Anywhere, "boxes": Boxes}


def _selector(text: str) -> Selector | str | None:
    name = text.lower().partition(":")[0].strip()
    if name in ("attended", "diverse"):
        return (Attended if name == "attended" else Diverse)(_share(text))
    if name in _CROPS:
        count: Any = _count(argument) if (argument := text.partition(":")[2].strip()) else None
        check_count(f"The number of crops in {text[:80]!r}", count, 1, MAX_CROPS)
        return _CROPS[name](count)
    if name == "fixed":
        boxes: Any = [tuple(map(_number, box.split("/"))) for box in text.partition(":")[2].split("+")]
        if not all(map(is_box, boxes)) or len(boxes) > MAX_CROPS:
            raise InputError(f"{text[:80]!r} needs boxes as left/top/right/bottom in fractions, as in fixed:0/0/1/0.2.")
        return Fixed(tuple(boxes))
    if text.lower() in ("none", "written"):
        return Written() if text.lower() == "written" else None
    if CLASS_NAME.fullmatch(text):
        return text
    raise unknown(
        "compressor", text, ["attended:F", "diverse:F", *_CROPS, "fixed:BOX", "written", "none", "module:Class"]
    )


_READERS: dict[str, Callable[[str], Any]] = {
    "when": lambda text: tuple(_trigger(name) for name in text.split("+")),
    "place": str.lower,
    "pool": _count,
    "select": _selector,
    "show": str.lower,
    "after": str.lower,
    "max_looks": _count,
    "bridge": _quotable,
    "budget": _count,
    "contrast": _number,
    "contrast_from": _count,
    "large": str.lower,
}
# A value runs up to the next ", key=", so that a bridge may hold commas.
_SETTING = re.compile(r'\s*([\w-]+)\s*=\s*("(?:[^"\\]|\\.)*"|.*?)\s*(?:,(?=\s*[\w-]+\s*=)|\Z)', re.DOTALL)


def parse_policy(spec: str | Policy, auto: Policy | None = None, trusted: bool = True) -> Policy:
    """Read `paper,when=every:256,max_looks=2`. Without a preset the overrides apply to `auto`.

    `auto` is what that preset means for the model at hand, if it was trained to look. Only a `trusted` string
    may name classes to import.
    """
    if isinstance(spec, Policy):
        return spec
    check_text("policy", spec)
    if len(spec) > MAX_SPEC_CHARACTERS:
        raise InputError(f"The policy is over the limit of {MAX_SPEC_CHARACTERS:,} characters; shorten it.")
    preset, _, rest = spec.partition(",")
    if "=" in preset:
        preset, rest = "auto", spec
    preset = preset.strip().lower()
    if preset not in PRESETS:
        raise unknown("policy", preset, PRESETS)
    overrides = {}
    while rest.strip():
        setting = _SETTING.match(rest)
        if not setting:
            raise InputError(f"Cannot read {rest[:80]!r} in the policy; write overrides as key=value.")
        key = setting[1].lower().replace("-", "_")
        if key not in _READERS:
            raise unknown("policy key", setting[1], _READERS)
        overrides[key] = _READERS[key](setting[2])
        if key == "pool":  # the later of the two wins
            overrides["select"] = None
        rest = rest[setting.end() :]

    def imported(part: Any, *methods: str) -> Any:
        if isinstance(part, str) and not trusted:
            raise InputError(
                f"The policy names the class {part[:80]!r}, which cannot be imported from here; remove it."
            )
        return instantiate(part, *methods) if isinstance(part, str) else part

    if "when" in overrides:
        overrides["when"] = tuple(imported(trigger, "fires") for trigger in overrides["when"])
    if "select" in overrides:
        overrides["select"] = imported(overrides["select"], "views", "choose")
    if preset == "auto" and not auto and not overrides.keys() - {"budget"}:
        overrides["large"] = "zoom"  # any other override says itself what a look is
    return replace(auto if auto and preset == "auto" else PRESETS[preset], **overrides)


def parse_policies(specs: str | Policy | Sequence[str | Policy], auto: Policy | None = None) -> dict[str, Policy]:
    """Policies to compare, each under the name that it was given."""
    policies: dict[str, Policy] = {}
    for spec in [specs] if isinstance(specs, str | Policy) else specs:
        policy = parse_policy(spec, auto)
        if twin := next((name for name, other in policies.items() if other.identity == policy.identity), None):
            raise InputError(f"The policies {twin!r} and {str(spec)!r} are the same; give each once.")
        name = policy.label if isinstance(spec, Policy) else spec
        policies[policy.identity if name in policies else name] = policy
    if not policies:
        raise InputError("There is no policy; give at least one.")
    return policies

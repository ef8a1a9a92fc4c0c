"""How a model was trained to look back. `tvc train` stores this beside the weights, and `auto` follows it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvc.core.errors import InputError, first_line
from tvc.options import Options, Switch
from tvc.policy import Policy, parse_policy
from tvc.policy.custom import Custom, NotImported

_FILE = "tvc.json"
_ASKING = ("max_image_tokens", "prompt", "system")
_FORMAT_VERSION = 2  # adds `selector`; a file without one is still written as version 1


@dataclass(frozen=True)
class TrainedDefaults:
    policy: Policy
    max_image_tokens: int | None
    thinking: Switch
    prompt: str | None = None
    system: str | None = None
    plain: bool = False  # trained without looks, as a control

    @property
    def asking(self) -> dict[str, Any]:
        """The options with which it was trained, and so is asked and trained further by default."""
        return {name: getattr(self, name) for name in _ASKING}

    def write(self, folder: Path) -> None:
        stored = {"format_version": 1, **vars(self), "policy": str(self.policy)}
        if isinstance(select := self.policy.select, Custom | NotImported):
            stored |= {"format_version": 2, "policy": str(replace(self.policy, select=None)), "selector": str(select)}
        (folder / _FILE).write_text(json.dumps(stored, indent=2))


def read_trained_defaults(folder: Path) -> TrainedDefaults | None:
    if not (path := folder / _FILE).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= _FORMAT_VERSION:
            asking = {name: stored.get(name) for name in _ASKING}
            Options(**asking)
            policy = parse_policy(stored["policy"], trusted=False)
            policy = replace(policy, select=NotImported(stored["selector"])) if "selector" in stored else policy
            return TrainedDefaults(policy, thinking=stored["thinking"], plain=bool(stored.get("plain")), **asking)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}); restore it from the training run.") from error
    raise InputError(f"{path} was written by a newer tvc; upgrade tvc.")

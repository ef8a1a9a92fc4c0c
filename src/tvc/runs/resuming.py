"""A resumed run takes from its folder every setting that is not given, so no change of a default can strand it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvc.core.storage import Record
from tvc.data.problems import ProblemSet
from tvc.data.source import Data, DataOptions, DataPath
from tvc.options import DEFAULT_MAX_NEW_TOKENS, yielding_to
from tvc.policy import Policy, parse_policy
from tvc.policy.spec import can_be_read_back
from tvc.runs.folder import SETTINGS_FILE, WORK_FILES, read_settings

if TYPE_CHECKING:
    from tvc.inference.model import Model


# `limit` picks the problems of one command, and leaving it out asks for the rest.
_KEPT = ("samples", "min_tokens", "max_tokens", "validation")


class StoredSettings:
    """By the names of the options. There are none until the folder holds finished work."""

    def __init__(self, out: DataPath, job: str) -> None:
        folder = Path(out).expanduser()
        has_work = (
            (folder / SETTINGS_FILE).exists() and (work := folder / WORK_FILES[job]).exists() and work.stat().st_size
        )
        saved = read_settings(folder) if has_work else {}
        saved = saved if saved.get("job") == job else {}
        values = {name: saved.get(name) for name in _KEPT} | saved.get("reading", {}) | saved.get("fixed", {})
        if str(values.get("model")).startswith("local@"):
            values["model"] = saved.get("model")
        self._server = values.pop("device") if str(values.get("device")).startswith("server") else None
        if not self._server and "enlarge" in values and not values["max_image_tokens"]:
            values["enlarge"] = values["enlarge"] or "on"
        if job == "distill" and values.get("max_new_tokens") == DEFAULT_MAX_NEW_TOKENS:
            del values["max_new_tokens"]  # it follows --max-tokens
        self.values: Record = {name: value for name, value in values.items() if value is not None}
        self._policies: dict[str, str] = saved.get("policies", {})

    def keywords(self, kind: Any, given: Record) -> Record:
        """For the dataclass `kind`."""
        stored = {field.name: self.values[field.name] for field in fields(kind) if field.name in self.values}
        if "if_thinking" in stored:
            stored["if_thinking"] = yielding_to(given, stored["if_thinking"])
        return given | {name: value for name, value in stored.items() if given.get(name) is None}

    def options[T](self, kind: type[T], given: T | None) -> T:
        return kind(**self.keywords(kind, vars(given) if given else {}))

    def problems(
        self, data: Data | ProblemSet, reading: DataOptions | None, keywords: Record, needs_gold: bool = True
    ) -> tuple[ProblemSet, Record]:
        """The problems, and the keywords that were not about reading them."""
        own = {name: value for name, value in keywords.items() if name in vars(DataOptions())}
        if not isinstance(data, ProblemSet):
            data = ProblemSet(data, self.options(DataOptions, replace(reading or DataOptions(), **own)), needs_gold)
        return data, {name: value for name, value in keywords.items() if name not in own}

    def model(self, model: "Model") -> "Model":
        """The same model, or where it was left to choose and now chooses otherwise, the one that the run had."""
        if self._server:
            return model.as_it_was(self._server)
        now, left_open = model.identity, [name for name, value in vars(model.options).items() if value == "auto"]
        stored = {name: self.values[name] for name in left_open if name in self.values and name in now}
        if all(value == (now[name] or "on" * (name == "enlarge")) for name, value in stored.items()):
            return model
        return type(model)(replace(model.options, **stored))

    def policies(self, model: "Model", given: Sequence[str | Policy] | None, usual: Sequence[str]) -> dict[str, Policy]:
        """A name means what it meant in this folder."""
        stored = [name for name, spelt in self._policies.items() if can_be_read_back(name, spelt)]
        specs = given if given is not None else stored or usual
        return {
            name: model.check(parse_policy(self._policies[name]))
            if name in self._policies and name in specs
            else policy
            for name, policy in model.policies(specs).items()
        }

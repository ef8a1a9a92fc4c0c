"""Users' own triggers, selectors and compressors: any object with a `fires`, `views` or `choose` method."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from tvc.core.checks import check_count, is_box
from tvc.core.context import LookView, Signal
from tvc.core.errors import InputError, first_line
from tvc.policy.selection import Cells, Compressor, Scene, Selector
from tvc.policy.triggers import Progress, Trigger

CLASS_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class Custom:
    """Gives a user's object the defaults that it leaves out, and a name."""

    def __init__(self, target: Any, method: str) -> None:
        if isinstance(target, type) or not callable(getattr(target, method, None)):
            raise InputError(
                f"{target!r:.80} is not an object with a `{method}` method; give an instance of such a class."
            )
        self._target, kind = target, type(target)
        for name in (
            "needs_draft",
            "waits_for_sentence",
            "judges_sentences",
            "signals",
            "needs_attention",
            "needs_cells",
            "needs_heat",
        ):
            if hasattr(target, name):
                setattr(self, name, getattr(target, name))
        self._name = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(signals := getattr(target, "signals", ()), str) or not set(signals) <= set(get_args(Signal)):
            raise InputError(f"{self} has signals={signals!r}; give a tuple of {' or '.join(get_args(Signal))}.")

    @cached_property
    def fingerprint(self) -> str:
        """Results of an object that has since been edited must not pass for its own."""
        from datasets.fingerprint import Hasher  # it leaves out a function's file and line, and orders sets

        members = [pair for pair in inspect.getmembers(self._target) if not pair[0].startswith("__")]
        return Hasher.hash([(name, _spelt_out(member)) for name, member in members])[:8]

    @property
    def label(self) -> str:
        own = [
            f"{name}={value!r:.20}" for name, value in getattr(self._target, "__dict__", {}).items() if name[0] != "_"
        ]
        return f"{type(self._target).__name__}({', '.join(own)})"

    def __str__(self) -> str:
        return self._name


class CustomTrigger(Custom, Trigger):
    def __init__(self, target: Any) -> None:
        super().__init__(target, "fires")

    def fires(self, progress: Progress) -> bool:
        return bool(self._target.fires(progress))


class CustomCompressor(Custom, Compressor):
    def __init__(self, target: Any) -> None:
        super().__init__(target, "choose")

    def choose(self, cells: Cells) -> Iterable[int]:
        return self._target.choose(cells)


class CustomSelector(Custom, Selector):
    def __init__(self, target: Any) -> None:
        super().__init__(target, "views")
        self.needs_cells |= self.needs_attention

    def views(self, scene: Scene) -> Iterable[LookView]:
        return [self._checked(view, len(scene.sizes)) for view in self._target.views(scene)]

    def _checked(self, view: Any, images: int) -> LookView:
        if not isinstance(view, LookView) or view.image not in range(images) or not is_box(view.box):
            raise InputError(
                f"{self} gave {view!r:.120}; give a tvc.LookView of image 0 to {images - 1}, with a box in fractions."
            )
        check_count(f"The pool of {self}", view.pool, 1)
        check_count(f"The budget of {self}", view.budget, 1)
        plain: Any = (int(view.image), tuple(map(float, view.box)), view.cells and tuple(sorted(map(int, view.cells))))
        return replace(view, image=plain[0], box=plain[1], cells=plain[2] or None)


@dataclass(frozen=True)
class NotImported(Selector):
    """The selector that a model was trained with. A model's folder may come from anywhere, so it imports nothing."""

    name: str

    def views(self, scene: Scene) -> Iterable[LookView]:
        raise InputError(f"This model was trained with the selector {self}; to import it, add --policy select={self}.")

    def __str__(self) -> str:
        return self.name


def instantiate(name: str, *methods: str) -> Any:
    """`module:Class`, from an installed module or one in the working folder."""
    sys.path.append(here := str(Path.cwd()))
    try:
        kind = pkgutil.resolve_name(name)
        if not isinstance(kind, type) or not any(hasattr(kind, method) for method in methods):
            raise TypeError(f"it is not a class with a `{'` or `'.join(methods)}` method")
        return kind()
    except Exception as error:
        raise InputError(f"Cannot use {name!r}: {first_line(error)}; name a class that takes no arguments.") from error
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(here))


def _spelt_out(member: Any) -> Any:
    """A function would be known by its name alone."""
    if not inspect.isfunction(function := getattr(member, "__func__", member)):
        return member
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, function.__defaults__, function.__kwdefaults__, enclosed

"""One problem's tasks, wherever they run."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tvc.core.errors import EncoderFailure, InputError
from tvc.core.problem import Problem
from tvc.engine.coroutines import Coroutine, gather
from tvc.options import Options

if TYPE_CHECKING:  # a job that only calls a teacher has no use for torch
    from tvc.inference.model import Model
    from tvc.models.renderer import Renderer

# A task turns one problem's layout into a record. It may be sent to another process, so it holds no model.
Task = Callable[["Model", "Renderer"], Coroutine[dict[str, Any]]]


def solve(
    model: "Model", problem: Problem, options: Options, tasks: Mapping[str, Task], done: Callable[[str, Any], None]
) -> Coroutine[None]:
    """The tasks run side by side, and so share the images, the prompt and the text that they agree on."""
    renderer = model.renderer(problem, options)

    def finish(name: str) -> Coroutine[None]:
        done(name, (yield from tasks[name](model, renderer)))

    try:
        yield from gather(map(finish, tasks))
    except (EncoderFailure, FloatingPointError) as error:  # or this problem would stop every resumed run too
        raise InputError(str(error)) from error

"""One problem's tasks, wherever they run."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tvc.errors import EncoderFailure, InputError
from tvc.jobs import Job, gather
from tvc.options import Options
from tvc.problem import Problem

if TYPE_CHECKING:  # a job that only calls a teacher has no use for torch
    from tvc.model import Model
    from tvc.models.layout import Layout

# A task turns one problem's layout into a record. It may be sent to another process, so it holds no model.
Task = Callable[["Model", "Layout"], Job[dict[str, Any]]]


def solve(
    model: "Model", problem: Problem, options: Options, tasks: Mapping[str, Task], done: Callable[[str, Any], None]
) -> Job[None]:
    """The tasks run side by side, and so share the images, the prompt and the text that they agree on."""
    layout = model.lay_out(problem, options)

    def finish(name: str) -> Job[None]:
        done(name, (yield from tasks[name](model, layout)))

    try:
        yield from gather(map(finish, tasks))
    except (EncoderFailure, FloatingPointError) as error:  # or this problem would stop every resumed run too
        raise InputError(str(error)) from error

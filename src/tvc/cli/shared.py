"""The options that commands have in common, and opening the model that they name."""

import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, ArgumentCollection, Group, Parameter, config

from tvc.cli.output import note
from tvc.core.checks import IMAGE_SUFFIXES
from tvc.core.errors import InputError
from tvc.data.source import DataOptions
from tvc.grading.judge import JudgeOptions
from tvc.options import ClusterOptions, ModelOptions, Options
from tvc.runs.commands import changed_settings

if TYPE_CHECKING:
    from tvc.data.problems import ProblemSet
    from tvc.inference.model import Model

ModelFlags = Annotated[ModelOptions, Parameter(name="*", group=Group("Model", sort_key=1))]
DecodingFlags = Annotated[Options, Parameter(name="*", group=Group("Prompt and decoding", sort_key=2))]
DataFlags = Annotated[DataOptions, Parameter(name="*", group=Group("Data", sort_key=0))]
JudgeFlags = Annotated[JudgeOptions, Parameter(name="*", group=Group("Judge", sort_key=3))]
ClusterFlags = Annotated[ClusterOptions, Parameter(name="*", group=Group("Cluster", sort_key=4))]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
DEFAULT_MODEL = ModelOptions()
DEFAULT_DECODING = Options()
DEFAULT_CLUSTER = ClusterOptions()
DEFAULT_DATA = DataOptions()
DEFAULT_JUDGE = JudgeOptions()


def split_question(words: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """(images, question) from `IMAGE... QUESTION`."""
    last = words[-1] if words else ".png"
    if last.lower().endswith(IMAGE_SUFFIXES) and (" " not in last or os.path.exists(last)):  # noqa: PTH110
        raise InputError('The question is missing; it comes last, as in: chart.png "What is shown?"')
    return words[:-1], last


def exit_status(summary: Mapping[str, Any]) -> int:
    """Says why a job is incomplete, if it is."""
    if failed := summary.get("failed"):
        count = summary.get("unusable", len(failed))
        note(f"tvc: Incomplete: {count:,} of the problems could not run. The first: {failed[0]['error']}")
    if unfinished := summary.get("unfinished"):
        note(f"tvc: Incomplete: {unfinished[0]} has not answered all its problems; run its evaluation again.")
    for role in ("teacher", "judge", "captioner"):
        if not summary["complete"] and (cause := summary.get(f"{role}_failure")):
            note(f"tvc: Incomplete: calls to the {role} stopped or failed ({cause}); run again to do what is left.")
            break
    else:
        if not summary["complete"] and not failed and not unfinished:
            note("tvc: Incomplete: some responses are not graded; run their evaluation again with a working judge.")
    return 0 if summary["complete"] else 1


def open_model(options: ModelOptions) -> "Model":
    """The model without its weights. A wrong name or family is refused before the slow imports."""
    from tvc.models.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(options.model) if options.model and not options.base_url else None
    quieten_transformers()

    from tvc.inference import loading

    return loading.open_model(options, checkpoint)


def quieten_transformers() -> None:
    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    hub_bars_were_off = huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if not hub_bars_were_off:  # a download of many gigabytes should show
        huggingface_hub.utils.enable_progress_bars()


def fill_from_folder(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Gives each flag that is left out the value with which the run in `--out` was begun."""
    if tokens := arguments["--out"].tokens:
        from tvc.runs.resuming import StoredSettings

        out = Path(tokens[0].value).expanduser()
        first = min(out.glob(f"{commands[0]}-*/settings.json"), default=out / "settings.json")  # of several data sets
        stored = StoredSettings(first.parent, commands[0]).values
        fill_flags({name: value for name, value in stored.items() if name != "data"}, app, commands, arguments)


def fill_flags(values: Mapping[str, Any], app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    flags = {name.replace("_", "-"): value for name, value in values.items()}
    config.Dict(flags, use_commands_as_keys=False, allow_unknown=True)(app, commands, arguments)


def read_problems(data: Any, options: DataOptions, needs_gold: bool = True) -> "ProblemSet":
    from tvc.data.problems import ProblemSet

    problems = ProblemSet(data, options, needs_gold)
    unused = f" Not used: {', '.join(problems.unused_columns)}." if problems.unused_columns else ""
    note(f"Problems: {len(problems):,}, from the columns {', '.join(problems.used_columns)}.{unused}")
    return problems


def usual_folder(job: str, data: str, *options: Any) -> Path:
    """Named after the data and the settings, so that the same command resumes and another starts afresh."""
    path, settings = Path(data).expanduser().absolute(), changed_settings(*options)
    name = path.parent.name if path.stem == "problems" else path.stem
    mark = f" {zlib.crc32(repr(settings).encode()):08x}" if settings else ""
    return Path("runs", re.sub(r"[^\w.-]+", "-", f"{job} {name[:60]}{mark}"))

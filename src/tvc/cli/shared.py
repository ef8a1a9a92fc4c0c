"""The options that commands have in common, and opening the model that they name."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from tvc.cli.output import note
from tvc.datasets.source import DataOptions
from tvc.errors import InputError
from tvc.grading.judge import JudgeOptions
from tvc.options import ModelOptions, Options

if TYPE_CHECKING:
    from tvc.model import Model

ModelFlags = Annotated[ModelOptions, Parameter(name="*", group=Group("Model", sort_key=1))]
DecodingFlags = Annotated[Options, Parameter(name="*", group=Group("Prompt and decoding", sort_key=2))]
DataFlags = Annotated[DataOptions, Parameter(name="*", group=Group("Data", sort_key=0))]
JudgeFlags = Annotated[JudgeOptions, Parameter(name="*", group=Group("Judge", sort_key=3))]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
DEFAULT_MODEL = ModelOptions()
DEFAULT_DECODING = Options()
DEFAULT_DATA = DataOptions()
DEFAULT_JUDGE = JudgeOptions()


def split_question(words: tuple[str, ...]) -> tuple[tuple[str, ...], str]:
    """(images, question) from `IMAGE... QUESTION`."""
    last = words[-1] if words else ".png"
    if last.lower().endswith(_IMAGE_SUFFIXES) and (" " not in last or os.path.exists(last)):  # noqa: PTH110
        raise InputError('The question is missing; it comes last, as in: chart.png "What is shown?"')
    return words[:-1], last


def exit_status(summary: dict[str, Any]) -> int:
    """Says why a job is incomplete, if it is."""
    if failed := summary.get("failed"):
        note(f"tvc: Incomplete: {len(failed)} of the problems could not run. The first: {failed[0]['error']}")
    elif not summary["complete"]:
        cause = f" ({summary['judge_failure']})" if summary.get("judge_failure") else ""
        note(f"tvc: Incomplete: the judge failed{cause}; check it and run again to grade what is left.")
    return 0 if summary["complete"] else 1


def open_model(options: ModelOptions) -> "Model":
    """The model without its weights. A wrong name or family is refused before the slow imports."""
    from tvc.models.checkpoint import find_checkpoint

    checkpoint = find_checkpoint(options.model) if options.model else None

    import huggingface_hub.utils
    import transformers

    from tvc.model import Model

    transformers.logging.set_verbosity_error()
    hub_bars_were_off = huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if not hub_bars_were_off:  # a download of many gigabytes should show
        huggingface_hub.utils.enable_progress_bars()
    return Model(options, checkpoint)

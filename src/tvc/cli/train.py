"""`tvc train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, ArgumentCollection, Group, Parameter

from tvc.cli.output import note, print_json
from tvc.cli.shared import DEFAULT_DATA, DataFlags, JsonFlag, fill_flags, quieten_transformers
from tvc.train.options import TrainOptions, read_recipe

TrainingFlags = Annotated[TrainOptions, Parameter(name="*", group=Group("Training", sort_key=-1))]
_PLAN = TrainOptions()


def train(
    data: str,
    /,
    *,
    out: Path,
    recipe: str | None = None,
    as_json: JsonFlag = False,
    plan: TrainingFlags = _PLAN,
    reading: DataFlags = DEFAULT_DATA,
) -> int:
    """Fine-tune a model to call for its image again, by writing the bridge.

    `tvc train data/curated --out models/first --recipe laptop`

    Args:
        data: The folder of `curate`, a table with a `response` column, or ShareGPT.
        out: The folder for the trained model. Run the command again to resume it.
        recipe: A TOML file of these settings, or `laptop`, `paper-7b` or `paper-72b`. Flags override it.
    """
    quieten_transformers()

    from tvc.train.run import train as run

    summary = run(data, out, data=reading, tell=note, **asdict(plan))
    if not summary:  # another process speaks for the run
        return 0
    if as_json:
        print_json(summary)
    if summary["failure"]:
        note(f"tvc: {summary['failure']}")
        return 1
    validation = "" if summary["validation_loss"] is None else f", {summary['validation_loss']:.3f} in validation"
    note(f"Loss: {summary['first_loss']:.3f} at the first step, {summary['last_loss']:.3f} at the last{validation}.")
    note(f"Model: {out}. Plot: {out / 'loss.png'}")
    return 0


def fill_from_recipe(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> Any:
    """Gives each setting that has no flag the recipe's value."""
    if tokens := arguments["--recipe"].tokens:
        fill_flags(read_recipe(tokens[0].value), app, commands, arguments)

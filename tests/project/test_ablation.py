"""The published ablation follows from its verdicts and its design."""

import csv
import shlex
from pathlib import Path

import design
import pytest
import tables

from tvc.cli.main import app

RESULTS = (Path(__file__).parents[2] / "docs/results.md").read_text()


@pytest.fixture(scope="module")
def recomputed():
    return tables.tables()


@pytest.mark.parametrize("title", [*tables.TABLES, "controls", "lengths"])
def test_each_table_is_recomputed_from_the_verdicts(recomputed, title):
    assert recomputed[title] in RESULTS


def test_every_arm_has_a_verdict_for_each_of_its_problems():
    def ids(name):
        return [row["id"] for row in csv.DictReader((tables.VERDICTS / f"{name}.csv").read_text().splitlines())]

    for arm, (_, _, count) in design.ARMS.items():
        assert ids(arm) == ids("problems")[:count]


def test_the_design_is_made_of_commands_that_exist():
    for command in [
        *design.PREPARATION,
        *(each for model in ("base", *design.TRAINED) for each in design.commands(model)),
    ]:
        assert app.parse_args(shlex.split(command), exit_on_error=False)[0].__name__.startswith(command.split()[0])

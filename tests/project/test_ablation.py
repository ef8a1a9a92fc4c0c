"""The published ablation follows from its verdicts and its design."""

from pathlib import Path

import design
import pandas as pd
import pytest
import tables

from tvc.cli.main import app

RESULTS = (Path(__file__).parents[2] / "docs/results.md").read_text()


def test_each_table_is_recomputed_from_the_verdicts():
    recomputed = [table for own in tables.tables().values() for table in own]
    assert recomputed
    assert [table for table in recomputed if table not in RESULTS] == []


def test_every_row_has_a_verdict_for_each_problem():
    problems = tables.read(tables.VERDICTS).groupby(["set", "row", "seed"]).id.agg(frozenset)
    assert set(problems.groupby("set").nunique()) == {1}


def test_the_luck_of_training_widens_an_interval():
    def verdicts(*right_by_seed):
        return pd.DataFrame(
            {"seed": seed, "cluster": number, "id": number, "correct": int(number < right)}
            for seed, right in enumerate(right_by_seed)
            for number in range(100)
        )

    steady, lucky = (
        tables.difference(each, verdicts(30, 30, 30)) for each in (verdicts(50, 50, 50), verdicts(30, 50, 70))
    )
    assert (steady[0], lucky[0]) == pytest.approx((20, 20))
    assert steady[1] < 10 < 4.3 * 20 / 3**0.5 < lucky[1]  # Student's t for three seeds that are 20 points apart
    assert tables.difference(verdicts(30, 50, 70), verdicts(10, 30, 50), same_models=True)[1] < 10


def test_the_design_is_made_of_commands_that_exist():
    commands = [design.drawing("train", 9), design.curating("in", "out"), design.testing("base", 0, "in", "out")]
    commands += [
        each for name in design.STUDENTS for each in (design.training(name, 0), design.testing(name, 0, "in", "out"))
    ]
    for command in commands:
        assert app.parse_args(list(map(str, command)), exit_on_error=False)[0].__name__.startswith(command[0])

"""The ablation's tables and plots, from its verdicts alone."""

import csv
from pathlib import Path
from statistics import fmean

import cyclopts
from design import DIAGNOSED

from tvc.grading.statistics import estimate_difference, estimate_score
from tvc.runs.report.plots import INK, intervals, new_plot

VERDICTS = Path(__file__).with_name("verdicts")
# title: [(label, arm, the arm that it is paired with)]
TABLES = {
    "rows": [
        ("base", "base", "plain"),
        ("plain SFT", "plain", None),
        ("SFT with PVC", "plain-move", "plain"),
        ("DVR without PVC", "move-bridge", "plain"),
        ("DVR and PVC", "move", "plain"),
    ],
    "layouts": [
        ("plain SFT, in another order", "again", "plain"),
        ("move, only when it asks", "move-auto", "plain"),
        ("move, shown 2×2", "move-2", "plain"),
        ("move, shown 4×4", "move-4", "plain"),
        ("append", "append", "plain"),
        ("append, bridge only", "append-bridge", "plain"),
        ("append, blank image", "append-blank", "plain"),
        ("append, at `midpoint`", "append-midpoint", "plain"),
        ("append, only when it asks", "append-auto", "plain"),
        ("append 4×4 with captions, when it asks", "defaults", "plain"),
    ],
    "untrained": [
        ("midpoint, append", "plain-append", "plain"),
        ("`margin:0.97`, append", "plain-margin", "plain"),
        ("`attention:0.8`, append", "plain-attention", "plain"),
        ('`periodic`: at "Wait", append 4×4', "plain-reflection", "plain"),
        ("`paper`: move, 4×4", "plain-move-4", "plain"),
    ],
}
_CONTROLS = [
    ("append, against its bridge only", "append", "append-bridge"),
    ("append, against its blank image", "append", "append-blank"),
    ("append, against the same model left alone", "append", "append-auto"),
    ("move, against DVR without PVC", "move", "move-bridge"),
    ("move, against append", "move", "append"),
]
_BY_LENGTH = {"plain SFT": "plain", "DVR, move": "move", "DVR, append": "append"}
_LENGTHS = (range(6, 9), range(9, 12), range(12, 15))
_COLOURS = (INK, "#d9730d", "#1d7a46")


def _read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _arm(verdicts, name):
    problems = {row["id"]: row for row in _read(verdicts / "problems.csv")}
    return {row["id"]: row | problems[row["id"]] for row in _read(verdicts / f"{name}.csv")}


def _score(rows):
    """Problems about one image are one cluster."""
    return estimate_score([int(row["correct"]) for row in rows], [row["image"] for row in rows])


def _difference(arm, baseline):
    shared = [name for name in arm if name in baseline]
    differences = [int(arm[name]["correct"]) - int(baseline[name]["correct"]) for name in shared]
    return estimate_difference(differences, [arm[name]["image"] for name in shared])


def _shown(estimate, sign=""):
    value, low, high = (f"{number:{sign}.1f}".replace("-", "−") for number in (estimate.value, *estimate.ci))
    return f"{value} ({low} to {high})"


def _markdown(header, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def _row(verdicts, label, name, other):
    arm = _arm(verdicts, name)
    rows, readings = arm.values(), "".join(row["readings"] for row in arm.values())
    return [
        label,
        len(rows),
        _shown(_score(rows)),
        _shown(_difference(arm, _arm(verdicts, other)), "+") if other else "",
        f"{100 * readings.count('1') / len(readings):.1f}",
        f"{fmean(row['looks'] != '0' for row in rows):.0%}",
        " + ".join(f"{fmean(int(row[count]) for row in rows):.0f}" for count in ("tokens", "look_tokens")),
    ]


def _by_length(arm):
    return [_shown(_score([row for row in arm.values() if int(row["steps"]) in steps])) for steps in _LENGTHS]


def tables(verdicts=VERDICTS):
    """By title, in Markdown."""
    header = ["", "n", "accuracy (95%)", "over plain SFT (95%)", "readings right", "looked", "tokens + image tokens"]
    made = {title: _markdown(header, [_row(verdicts, *row) for row in rows]) for title, rows in TABLES.items()}
    contrasts = [
        (label, _shown(_difference(*(_arm(verdicts, name) for name in arms)), "+")) for label, *arms in _CONTROLS
    ]
    made["controls"] = _markdown(["", "paired difference (95%)"], contrasts)
    by_length = [[label, *_by_length(_arm(verdicts, name))] for label, name in _BY_LENGTH.items()]
    made["lengths"] = _markdown(["readings", *(f"{steps[0]} to {steps[-1]}" for steps in _LENGTHS)], by_length)
    return made


def _differences_plot(verdicts):
    rows = [row for title in ("rows", "layouts") for row in TABLES[title] if row[2] and row[1] != "base"]
    points = [
        (label.replace("`", ""), *_difference(_arm(verdicts, name), _arm(verdicts, other)))
        for label, name, other in rows
    ]
    return intervals(points, "Points over plain SFT (paired 95%)", zero=True)


def _readings_plot(verdicts):
    figure, axes = new_plot()
    for (label, name), colour in zip(_BY_LENGTH.items(), _COLOURS, strict=True):
        chains = [row["readings"] for row in _arm(verdicts, name).values()]
        steps = range(max(map(len, chains)))
        # A chain that has lost its place in the question is wrong from then on, so only first mistakes are counted.
        clean = [
            [chain[step] == "1" for chain in chains if len(chain) > step and "0" not in chain[:step]] for step in steps
        ]
        axes.plot([step + 1 for step in steps], [100 * fmean(each) for each in clean], "o-", label=label, color=colour)
    axes.set(xlabel="Step of the chain", ylabel="Right, if all earlier were (%)")
    axes.legend(frameon=False)
    return figure


def _forgetting_plot(verdicts):
    figure, axes = new_plot()
    rows = _read(verdicts / "forgetting.csv")
    for (model, label), colour in zip((("plain", "plain SFT"), ("append", "DVR, append")), _COLOURS[::2], strict=True):
        own = [row for row in rows if (row["model"], row["policy"]) == (model, DIAGNOSED[model])]
        for measure, style in (("dependence", "o-"), ("attention", ":")):
            values = [float(row[measure]) for row in own]
            axes.plot(range(5, 100, 10), values, style, color=colour, label=f"{label}: {measure}")
    axes.set(xlabel="Position in the response (%)", ylabel="On the image", ylim=(0, None))
    axes.legend(frameon=False, fontsize="small", ncols=2)
    return figure


def main(*, verdicts: Path = VERDICTS, plots: Path | None = None):
    """Print the tables, and write the plots into the folder `plots`."""
    print(*tables(verdicts).values(), sep="\n")
    draws = {"ablation": _differences_plot, "readings": _readings_plot, "forgetting": _forgetting_plot}
    for name, draw in draws.items() if plots else ():
        draw(verdicts).savefig(plots / f"{name}.png", dpi=110)


if __name__ == "__main__":
    cyclopts.run(main)

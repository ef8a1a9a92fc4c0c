"""The ablation's tables, from its verdicts alone."""

from math import hypot, sqrt
from pathlib import Path

import cyclopts
import pandas as pd
from design import ROWS
from scipy import stats

from tvc.grading.statistics import estimate_difference

VERDICTS = Path(__file__).with_name("verdicts")
# The first of these that has run. No tiling of a page costs as much as one tile and a crop.
_CONTROLS = {"equal": "equal tokens", "plain": "plain SFT"}
_CONTRASTS = [
    ("crop", "random"),
    ("crop", "zoom"),
    ("crop", "found"),
    ("crop", "half"),
    ("pooled", "no-pvc"),
    ("pooled", "plain"),
]


def read(folder):
    names = {"id": str, "cluster": str}  # or they would be numbers in one file and text in another
    frames = [
        pd.read_csv(file, dtype=names).assign(seed=file.stem.rpartition("-")[2])
        for file in sorted(folder.glob("*.csv"))
    ]
    return pd.concat(frames)


def difference(ours, theirs, same_models=False):
    """(points, the half width of a 95% interval that covers both the draw of pictures and the luck of training)."""
    paired = (
        ours.groupby(["cluster", "id"]).correct.mean() - theirs.groupby(["cluster", "id"]).correct.mean()
    ).dropna()
    value, (_, high) = estimate_difference(paired.tolist(), paired.index.get_level_values("cluster").tolist())
    by_seed = [each.groupby("seed").correct.mean() for each in (ours, theirs)]
    if same_models:  # then each seed's luck is on both sides
        by_seed = [by_seed[0] - by_seed[1]]
    variances = [(scores.var() / len(scores), len(scores) - 1) for scores in by_seed if scores.nunique() > 1]
    if not variances:
        return value, high - value
    total = sum(variance for variance, _ in variances)
    freedom = total**2 / sum(variance**2 / degrees for variance, degrees in variances)  # Welch's
    return value, hypot(high - value, 100 * stats.t.ppf(0.975, freedom) * sqrt(total))


def _shown(value, reach):
    return f"{value:+.1f} ({value - reach:+.1f} to {value + reach:+.1f})".replace("-", "−")


def _markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _contrast(rows, *names):
    """A control is compared with the very models that it ran on."""
    if len({ROWS[name].model for name in names}) > 1:
        return difference(*(rows[name] for name in names))
    seeds = set.intersection(*(set(rows[name].seed) for name in names))
    return difference(*(rows[name][rows[name].seed.isin(seeds)] for name in names), same_models=True)


def _tables_of(verdicts):
    rows = {name: own for name in ROWS if len(own := verdicts[verdicts.row == name])}
    control = next((name for name in _CONTROLS if name in rows), "equal")
    unread = set(rows["base"].id[rows["base"].correct == 0])  # where the data would have had a look

    def line(name, own):
        against = _shown(*difference(own, rows[control])) if name != control and control in rows else ""
        seeds = ", ".join(f"{100 * score:.0f}" for score in own.groupby("seed").correct.mean())
        called = own[own.id.isin(unread)]["cropped" if own.holds.any() else "looked"].mean()
        return [
            ROWS[name].label,
            f"{own.image_tokens.mean():.0f}",
            f"{100 * own.correct.mean():.1f}",
            seeds if own.seed.nunique() > 1 else "",
            against,
            f"{called:.0%}" if called else "",
            f"{own.holds.mean():.0%}" if own.holds.any() else "",
        ]

    header = [
        "",
        "image tokens",
        "accuracy",
        "by seed",
        f"against {_CONTROLS[control]} (95%)",
        "looked",
        "crop holds the answer",
    ]
    yield _markdown(header, [line(*each) for each in rows.items()])
    contrasts = [
        [ROWS[ours].label, ROWS[theirs].label, _shown(*_contrast(rows, ours, theirs))]
        for ours, theirs in _CONTRASTS
        if ours in rows and theirs in rows
    ]
    yield _markdown(["", "against", "difference (95%)"], contrasts)


def tables(verdicts=VERDICTS):
    """In Markdown, by the name of the test problems. A row that has not run is left out."""
    return {name: list(_tables_of(own)) for name, own in read(verdicts).groupby("set")}


def main(*, verdicts: Path = VERDICTS):
    """Print the tables."""
    for name, own in tables(verdicts).items():
        print(name, *own, sep="\n\n")


if __name__ == "__main__":
    cyclopts.run(main)

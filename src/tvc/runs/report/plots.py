"""Plots, drawn without a display and without touching matplotlib's global state."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tvc.core.images import data_url

INK, FAINT = "#2f5d8a", "#b9c3cf"


def new_plot(height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def intervals(rows: Sequence[tuple[str, float, Sequence[float]]], title: str, zero: bool = False) -> Figure:
    """A dot with its interval for each (label, value, interval)."""
    figure, axes = new_plot(0.9 + 0.45 * len(rows))
    for index, (_, value, (low, high)) in enumerate(rows):
        axes.errorbar(value, index, xerr=[[value - low], [high - value]], fmt="o", color=INK, capsize=3)
    axes.set_yticks(range(len(rows)), [textwrap.fill(label[:64], 32) for label, *_ in rows], parse_math=False)
    axes.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    if zero:
        axes.axvline(0, color="black", linewidth=0.8)
    return figure


def against_cost(rows: Sequence[tuple[str, float, float, Sequence[float]]]) -> Figure:
    """A dot for each (label, image tokens, score, interval)."""
    figure, axes = new_plot(3.6)
    for label, tokens, score, (low, high) in rows:
        axes.errorbar(
            tokens, score, [[score - low], [high - score]], fmt="o", capsize=3, label=label[:40].replace("$", r"\$")
        )
    axes.set(xlabel="Image tokens for a reply", ylabel="Score (%), with 95% interval", xlim=0)
    axes.legend(frameon=False, fontsize="small")
    return figure


def bars(counts: dict[str, int], title: str) -> Figure:
    """The first bar stands out."""
    figure, axes = new_plot()
    colours = [INK, *[FAINT] * (len(counts) - 1)]
    axes.bar_label(axes.barh(list(counts), list(counts.values()), color=colours), fmt="{:,.0f}", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(title)
    return figure


def histogram(groups: dict[str, list[int]], title: str, marks: Sequence[int]) -> Figure:
    """Two groups, stacked, with a line at each mark that lies within their range."""
    figure, axes = new_plot()
    if largest := max((max(values) for values in groups.values() if values), default=0):
        axes.hist(list(groups.values()), 40, stacked=True, label=list(groups), color=[INK, FAINT])
        axes.legend(frameon=False)
    for mark in (mark for mark in marks if mark <= largest):
        axes.axvline(mark, color="black", linestyle="--", linewidth=0.8)
    axes.set_xlabel(title)
    return figure


def svg_uri(figure: Figure) -> str:
    # Text is left to the browser, which has fonts for every script.
    with (
        matplotlib.rc_context({"svg.fonttype": "none"}),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return data_url("image/svg+xml", buffer.getvalue())

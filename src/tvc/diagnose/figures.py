"""The diagnosis's plots."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tvc.core.storage import Record
from tvc.runs.report.plots import INK, new_plot

_COLOURS = [INK, "#d9730d", "#1d7a46", "#8a4fa3", "#b3392f"]
_MIDDLES = np.arange(5, 100, 10)
_POSITION = "Position in the chain (%)"


def draw(summaries: list[Record]) -> dict[str, Figure]:
    """By file name."""
    measured = [summary for summary in summaries if summary["attention"]]
    figures = {"removal": _removal(graded)} if (graded := [each for each in summaries if each["removal"]]) else {}
    if measured:
        figures |= {"attention": _attention(measured), "dependence": _dependence(measured)}
    brightest = max((np.max(summary["attention_by_layer"]) for summary in measured), default=0)
    for index, summary in enumerate(measured):
        figures[f"layers-{index + 1}" if index else "layers"] = _layers(summary, brightest)
    return figures


def _style(index: int, summary: Record) -> Record:
    return {"color": _COLOURS[index % len(_COLOURS)], "label": summary["policy"][:48].replace("$", r"\$")}


def _finish(axes: Axes, **labels: str) -> None:
    axes.set(**labels)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")


def _removal(summaries: list[Record]) -> Figure:
    figure, axes = new_plot(3.6)
    for index, summary in enumerate(summaries):
        style, points, fit = _style(index, summary), summary["removal"], summary["fit"]
        ks, scores = (np.array([point[name] for point in points]) for name in ("k", "score"))
        paired = summary["baseline"] + np.array([point["difference"]["ci"] for point in points]).T
        axes.errorbar(ks + 0.08 * index, scores, np.abs(paired - scores), fmt="o", capsize=3, **style)
        axes.axhline(summary["baseline"], color=style["color"], linestyle="--", linewidth=1)
        if "rate" in fit:
            smooth = np.linspace(0, ks[-1])
            axes.plot(
                smooth, summary["baseline"] - fit["amplitude"] * np.exp(-fit["rate"] * smooth), color=style["color"]
            )
        axes.set_xticks(ks, [f"{k}/{len(ks)}" for k in ks])
    title = "Score after removal (dashed: image kept; bars: paired 95%)"
    _finish(axes, title=title, xlabel="Share of the chain written before the image is removed", ylabel="Score (%)")
    return figure


def _attention(summaries: list[Record]) -> Figure:
    figure, axes = new_plot(3.6)
    for index, summary in enumerate(summaries):
        style = _style(index, summary)
        axes.plot(_MIDDLES, summary["attention"], "o-", **style)
        axes.plot(_MIDDLES, summary["image_share"], ":", color=style["color"])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish(axes, title="Attention on the image (dotted: its share of the context)", xlabel=_POSITION)
    return figure


def _dependence(summaries: list[Record]) -> Figure:
    figure, axes = new_plot(3.6)
    for index, summary in enumerate(summaries):
        axes.plot(_MIDDLES, summary["dependence"], "o-", **_style(index, summary))
    _finish(axes, title="Dependence on the image", xlabel=_POSITION, ylabel="Hellinger distance")
    return figure


def _layers(summary: Record, brightest: float) -> Figure:
    figure, axes = new_plot(3.6)
    shares = np.array(summary["attention_by_layer"])
    extent = (0, 100, 0.5, len(shares) + 0.5)
    image = axes.imshow(shares, cmap="YlOrRd", vmin=0, vmax=brightest, aspect="auto", origin="lower", extent=extent)
    figure.colorbar(image, format=PercentFormatter(1))
    axes.set(
        title=f"Attention on the image by layer: {_style(0, summary)['label'][:24]}", xlabel=_POSITION, ylabel="Layer"
    )
    return figure

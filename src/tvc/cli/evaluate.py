"""`tvc eval`, `tvc grade` and `tvc compare`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from tvc.cli.output import note, print_json, print_table, write
from tvc.cli.shared import (
    DEFAULT_CLUSTER,
    DEFAULT_DATA,
    DEFAULT_DECODING,
    DEFAULT_JUDGE,
    DEFAULT_MODEL,
    ClusterFlags,
    DataFlags,
    DecodingFlags,
    JsonFlag,
    JudgeFlags,
    ModelFlags,
    exit_status,
    open_model,
    read_problems,
    usual_folder,
)
from tvc.core.errors import InputError
from tvc.policy import parse_policy


def evaluate(
    data: str,
    /,
    *more: str,
    out: Path | None = None,
    policy: tuple[str, ...] | None = None,
    samples: int | None = None,
    by: str | None = None,
    as_json: JsonFlag = False,
    reading: DataFlags = DEFAULT_DATA,
    model: ModelFlags = DEFAULT_MODEL,
    decoding: DecodingFlags = DEFAULT_DECODING,
    cluster: ClusterFlags = DEFAULT_CLUSTER,
    judging: JudgeFlags = DEFAULT_JUDGE,
) -> int:
    """Find out whether looking back helps a model on a set of problems.

    `tvc eval questions.csv --policy none --policy zoom`

    Args:
        data: A file or folder of problems, or a benchmark's name.
        more: Further ones. Each gets a folder inside the run's, and a last table gives their mean.
        out: The run's folder, by default under `runs/`. Run the command again to resume or extend it.
        policy: Give it once for each policy. The others are paired with the first. The default is `none`
            and the look that suits the model and the data.
        samples: Replies for each problem and policy; its score is their mean.
        by: A column of your own, by which the scores are also split.
    """

    for spec in policy or ():
        parse_policy(spec)
    decoding.check_samples(1 if samples is None else samples)
    sets = {name: read_problems(name, reading) for name in (data, *more)}
    loaded, out = open_model(model), out or usual_folder("evals" if more else "eval", data, model, decoding, reading)
    folders = {name: out / usual_folder("eval", name).name if more else out for name in sets}
    if len(set(folders.values())) <= len(more):
        raise InputError("Two of the data sets have the same name; rename one, or evaluate each by itself.")

    from tvc.evaluate.run import evaluate as run

    summaries = {}
    settings: dict[str, Any] = {"policies": policy, "samples": samples, "by": by, "judge": judging, "cluster": cluster}
    for name, problems in sets.items():
        summaries[name] = summary = run(loaded, problems, folders[name], **settings, **asdict(decoding))
        if not (more and as_json):
            _show(summary, as_json)
        note(f"Report: {folders[name] / 'report.html'} ({summary['seconds']:,.0f} s of generation)")
    if more:
        _show_together(summaries, as_json)
    return max(map(exit_status, summaries.values()))


def grade(
    responses: str,
    /,
    *,
    out: Path | None = None,
    as_json: JsonFlag = False,
    reading: DataFlags = DEFAULT_DATA,
    judging: JudgeFlags = DEFAULT_JUDGE,
) -> int:
    """Grade saved responses: a run folder, or a file with `id`, `gold` and `response`.

    `tvc grade responses.jsonl --metric exact`

    Args:
        responses: The file or the run folder.
        out: A JSONL file for each row's verdict.
    """
    from tvc.evaluate import saved

    summary = saved.grade(responses, out, data=reading, judge=judging)
    if summary["unused_columns"]:
        note(f"Columns not used: {', '.join(summary['unused_columns'])}.")
    _show(summary, as_json)
    return exit_status(summary)


def compare(*runs: str, as_json: JsonFlag = False, reading: DataFlags = DEFAULT_DATA) -> int:
    """Pair finished runs, or files of responses, with the first.

    `tvc compare runs/base runs/trained`

    Args:
        runs: Run folders and files of responses to the same problems.
    """
    from tvc.evaluate import saved

    summary = saved.compare(runs, data=reading)
    _show(summary, as_json)
    return exit_status(summary)


def _show(summary: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(summary)
        return
    rows = []
    for each in summary["policies"]:
        looked = f"{each['looked']:.0%}" if "looked" in each else ""
        tokens = f"{each['image_tokens']:,.0f}" if each.get("image_tokens") is not None else ""
        rows.append([each["policy"], str(each["n"]), looked, tokens, *_figures(each, each["tested"])])
        if "average" in each:
            rows.append(["  averaged over variants", "", "", "", *_figures(each["average"], each["tested"])])
    if rows:
        score = f"{summary['policies'][0]['metric'].replace('_', ' ')} score (95%)".removeprefix("math ")
        print_table(["policy", "n", "looked", "image tokens", score, "difference (95%)", "p"], rows)
    for each in summary["policies"]:
        counts = [
            f"{each[name]} {name}" for name in ("truncated", "looping", "unanswered", "undecided") if each.get(name)
        ]
        if counts:
            write(f"{each['policy']}: {', '.join(counts)}.\n")
    if groups := summary.get("by"):
        scores = [
            [value, str(group[0]["n"]), *(_figures(each, True)[0] for each in group)] for value, group in groups.items()
        ]
        print_table(["", "n", *(each["policy"][:24] for each in summary["policies"])], scores)
    write("".join(f"{finding}\n" for finding in summary["findings"]))
    if advice := summary.get("recommendation"):
        write(f"\n{advice['text']}\n    {advice['command']}\n")


def _show_together(summaries: Mapping[str, Any], as_json: bool) -> None:
    """As in the paper, each benchmark counts equally. A policy that lacks a score has no mean."""
    scores: dict[str, dict[str, float]] = {}
    for name, summary in summaries.items():
        for each in (each for each in summary["policies"] if each["score"] is not None):
            scores.setdefault(each["policy"], {})[name] = each["score"]
    means = {policy: fmean(own.values()) if len(own) == len(summaries) else None for policy, own in scores.items()}
    if as_json:
        print_json({"benchmarks": summaries, "mean": means})
        return
    cells = {policy: [*map(own.get, summaries), means[policy]] for policy, own in scores.items()}
    rows = [[policy, *("" if cell is None else f"{cell:.1f}" for cell in own)] for policy, own in cells.items()]
    print_table(["policy", *summaries, "mean"], rows)


def _figures(figures: dict[str, Any], tested: bool) -> list[str]:
    if figures["score"] is None:
        return ["incomplete", "", ""]
    score, change = "{:.1f} ({:.1f} to {:.1f})".format(figures["score"], *figures["ci"]), figures["difference"]
    if not change:
        return [score, "" if tested else "not tested", ""]
    return [score, "{:+.1f} ({:+.1f} to {:+.1f})".format(change["value"], *change["ci"]), f"{change['p_value']:.2g}"]

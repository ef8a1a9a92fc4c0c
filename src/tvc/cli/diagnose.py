"""`tvc diagnose`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tvc.cli.output import note, print_json, print_table, write
from tvc.cli.shared import (
    DEFAULT_CLUSTER,
    DEFAULT_DATA,
    DEFAULT_DECODING,
    DEFAULT_MODEL,
    ClusterFlags,
    DataFlags,
    DecodingFlags,
    JsonFlag,
    ModelFlags,
    exit_status,
    open_model,
    read_problems,
    split_question,
    usual_folder,
)
from tvc.core.errors import InputError
from tvc.data.formats.lines import table_suffix
from tvc.data.formats.tables import SUFFIXES
from tvc.diagnose.options import DiagnoseOptions
from tvc.policy import parse_policy
from tvc.runs.commands import changed_settings, command_line

PlanFlags = Annotated[DiagnoseOptions, Parameter(name="*", group=Group("Diagnosis", sort_key=0), consume_multiple=True)]
_DESCRIPTION_TOKENS = 256
_DEFAULT_PLAN = DiagnoseOptions()


def diagnose(
    *words: Annotated[str, Parameter(name="DATA | IMAGE... QUESTION")],
    out: Path | None = None,
    answer: str | None = None,
    policy: tuple[str, ...] | None = None,
    as_json: JsonFlag = False,
    plan: PlanFlags = _DEFAULT_PLAN,
    reading: DataFlags = DEFAULT_DATA,
    model: ModelFlags = DEFAULT_MODEL,
    decoding: DecodingFlags = DEFAULT_DECODING,
    cluster: ClusterFlags = DEFAULT_CLUSTER,
) -> int:
    """Measure how a model stops using its image as it writes.

    `tvc diagnose questions.csv`

    Args:
        words: A file or folder of problems, a benchmark's name, or images and one question.
        out: The run's folder. Run the command again to resume or extend it. Without one, tvc chooses a folder under
            `runs/`, and has a model that does not think describe the image first.
        answer: The gold answer to a single question.
        policy: Also measure under these look-backs. May be given several times.
    """

    for spec in policy or ():
        parse_policy(spec)
    problems = read_problems(_data(words, answer), reading, needs_gold=False)
    loaded, asked = open_model(model), decoding
    if not out and not (decoding.prompt or loaded.opens_thinking or loaded.trained):
        note("Using --prompt describe, so that there is a chain to measure.")
        decoding = replace(decoding, prompt="describe", max_new_tokens=decoding.max_new_tokens or _DESCRIPTION_TOKENS)
    out = out or usual_folder("diagnose", words[0], model, asked, reading, plan)

    from tvc.diagnose.run import diagnose as run

    summary = run(loaded, problems, out, policies=policy, plan=plan, cluster=cluster, **asdict(decoding))
    if as_json:
        print_json(summary)
    else:
        _show(summary)
        if (step := summary["next"]) and len(words) == 1:
            flags = [*changed_settings(model, asked, reading).items(), *(("policy", each) for each in step["policies"])]
            command = command_line(["eval", words[0]], flags)
            write(f"\n{step['text']} To see what helps:\n    {command}\n")
    note(f"Report: {out / 'report.html'} ({summary['seconds']:,.0f} s of generation)")
    if not summary["failed"] and not summary["complete"]:
        note(f"tvc: No problem had an image and a chain of {plan.cuts} tokens or more; try --prompt describe.")
        return 1
    return exit_status(summary)


def _data(words: tuple[str, ...], answer: str | None) -> Any:
    from tvc.core.problem import Problem

    if len(words) == 1 and (table_suffix(Path(words[0])) in SUFFIXES or not Path(words[0]).is_file()):
        if answer is not None:
            raise InputError("--answer is for a single question; put a table's answers in its answer column.")
        return words[0]
    images, question = split_question(words)
    if not images:
        raise InputError(f"Cannot tell what {question!r} is; give a table of problems, or an image and a question.")
    Problem(question, images).loaded()
    return [
        {"question": question, "images": [Path(image).expanduser().absolute() for image in images], "answer": answer}
    ]


def _show(summary: Mapping[str, Any]) -> None:
    if summary["removal"]:
        rows = [
            [
                f"{point['k']}/{len(summary['removal'])} of the chain",
                f"{point['score']:.1f}",
                "{:+.1f} ({:+.1f} to {:+.1f})".format(point["difference"]["value"], *point["difference"]["ci"]),
            ]
            for point in summary["removal"]
        ]
        print_table(
            ["image removed after", f"score under {summary['policy'][:40]}", "difference (95%)"],
            [*rows, ["never", f"{summary['baseline']:.1f}"]],
        )
    write("".join(f"{finding}\n" for finding in summary["findings"]))

"""`tvc distill`, `tvc curate` and `tvc synth`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tvc.cli.output import note, print_json, print_table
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
    quieten_transformers,
    read_problems,
)
from tvc.core.errors import InputError
from tvc.curate.options import CurateOptions
from tvc.distill.options import TeacherOptions
from tvc.options import ModelOptions
from tvc.runs.chains import Lengths
from tvc.synth.options import SynthOptions

LengthFlags = Annotated[Lengths, Parameter(name="*", group=Group("Lengths", sort_key=1))]
TeacherFlags = Annotated[TeacherOptions, Parameter(name="*", group=Group("Teacher", sort_key=-1))]
CurationFlags = Annotated[CurateOptions, Parameter(name="*", group=Group("Filters and looks", sort_key=-1))]
DrawingFlags = Annotated[SynthOptions, Parameter(name="*", group=Group("Problems", sort_key=0))]
_LENGTHS, _TEACHER, _CURATION, _DRAWING = Lengths(), TeacherOptions(), CurateOptions(), SynthOptions()


def distill(
    data: str,
    /,
    *,
    out: Path,
    as_json: JsonFlag = False,
    teacher: TeacherFlags = _TEACHER,
    lengths: LengthFlags = _LENGTHS,
    reading: DataFlags = DEFAULT_DATA,
    model: ModelFlags = DEFAULT_MODEL,
    decoding: DecodingFlags = DEFAULT_DECODING,
    cluster: ClusterFlags = DEFAULT_CLUSTER,
    judging: JudgeFlags = DEFAULT_JUDGE,
) -> int:
    """Have a teacher solve problems, and keep its right chains of thought.

    `tvc distill questions.csv --teacher http://localhost:8000/v1 --teacher-model NAME --out data/chains`

    Args:
        data: A file or folder of problems, or a benchmark's name.
        out: The run's folder. Run the command again to resume it; no finished call is repeated.
    """
    from tvc.distill.run import distill as run

    if teacher.teacher and model != DEFAULT_MODEL:
        raise InputError("Name one teacher: --model, --thinking and their like describe a local one, not --teacher.")
    problems = read_problems(data, reading)
    local = open_model(model) if model.model else None
    summary = run(
        problems,
        out,
        teacher=teacher,
        model=local,
        lengths=lengths,
        judge=judging,
        tell=note,
        cluster=cluster,
        **asdict(decoding),
    )
    _show(summary, as_json)
    tokens = f"{summary['prompt_tokens']:,} prompt and {summary['completion_tokens']:,} completion tokens"
    note(f"Calls made now: {summary['calls']:,}. All stored replies: {tokens}.")
    if summary["identical_samples"]:
        note(f"All samples were alike for {summary['identical_samples']} problems; the server may need --top-k 50.")
    return exit_status(summary)


def curate(
    traces: str,
    /,
    *,
    out: Path,
    model: str | None = None,
    zoom: bool = False,
    prompt: str | None = None,
    as_json: JsonFlag = False,
    plan: CurationFlags = _CURATION,
    lengths: LengthFlags = _LENGTHS,
    reading: DataFlags = DEFAULT_DATA,
) -> int:
    """Filter chains of thought, and add the looks that training will teach.

    `tvc curate data/chains --out data/curated`, or `tvc curate questions.csv --zoom --out data/curated`

    Args:
        traces: The folder of `distill` or `synth`, a table with a `response` column, or ShareGPT.
        out: The folder for the curated traces and the report.
        model: The student, whose tokenizer counts the tokens.
        zoom: Take problems with answers in place of chains, and make examples that look closer where the student
            cannot read the answer at first: at a problem's `boxes`, or else at the crop that helps it most.
        prompt: With --zoom, how the student is asked meanwhile: a template with {question}.
    """
    if zoom:
        if (replace(plan, max_image_tokens=None), lengths) != (_CURATION, _LENGTHS):
            raise InputError(
                "--zoom writes no chain to filter or caption; of those flags keep only --max-image-tokens."
            )
        problems, student = read_problems(traces, reading), open_model(ModelOptions(model=model))

        from tvc.curate.zoom import curate_zoom

        summary = curate_zoom(student, problems, out, prompt=prompt, max_image_tokens=plan.max_image_tokens)
        _show(summary, as_json)
        note(f"{summary['with_looks']:,} of them look closer. Next: tvc train {out} --out FOLDER")
        return exit_status(summary)
    if prompt:
        raise InputError("--prompt is for --zoom; give the wording of chains to `tvc train`.")
    quieten_transformers()

    from tvc.curate.run import curate as run

    summary = run(traces, out, model=model, lengths=lengths, plan=plan, data=reading)
    _show(summary, as_json)
    note(f"Report: {out / 'report.html'}")
    return exit_status(summary)


def synth(*, count: int, out: Path, as_json: JsonFlag = False, plan: DrawingFlags = _DRAWING) -> None:
    """Draw problems with exact answers, captions and step-by-step traces.

    `tvc synth --count 240 --out data/drawn`

    Args:
        count: How many problems.
        out: The folder for `problems.jsonl`, `traces.jsonl` and the images.
    """
    from tvc.synth.run import synth as run

    summary = run(count, out, plan)
    if as_json:
        print_json(summary)
    note(f"Wrote {summary['problems']:,} {summary['split']} problems on {summary['images']:,} images to {out}.")


def _show(summary: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        counts = {"kept": summary["kept"], **summary["dropped"], "pending": summary["pending"]}
        print_table(["", "traces"], [[name, f"{count:,}"] for name, count in counts.items() if count or name == "kept"])
    if not summary["kept"] and "too_short" in summary["dropped"]:
        note("Nothing was kept. Lower --min-tokens to keep shorter chains; that needs no new calls.")

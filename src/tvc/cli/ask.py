"""`tvc ask`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from tvc.cli.output import note, print_json, write
from tvc.cli.shared import (
    DEFAULT_DECODING,
    DEFAULT_MODEL,
    DecodingFlags,
    JsonFlag,
    ModelFlags,
    open_model,
    split_question,
)
from tvc.core.trace import Cue, Look, Part, Segment, Trace
from tvc.policy import parse_policy

_ENDINGS = {"stop": "finished", "length": "cut at the token limit", "loop": "stopped in an endless loop"}


def ask(
    *words: Annotated[str, Parameter(name="IMAGE... QUESTION")],
    policy: str = "auto",
    samples: int = 1,
    as_json: JsonFlag = False,
    model: ModelFlags = DEFAULT_MODEL,
    decoding: DecodingFlags = DEFAULT_DECODING,
) -> None:
    """Answer a question about images, looking back at them on the way.

    `tvc ask receipt.jpg "What is the total?" --policy zoom`

    Args:
        words: Any number of images, PDFs or folders of pages, then the question in quotes.
        policy: `auto`, `zoom`, `contrast`, `paper`, `periodic` or `none`, then overrides, as in `paper,max_looks=2`.
        samples: How many replies to draw. More than one needs a temperature.
    """
    from tvc.core.problem import Problem

    images, question = split_question(words)
    parse_policy(policy)
    decoding.check_samples(samples)
    problem = Problem(question, images)
    pictures = problem.pictures()
    loaded = open_model(model)

    if samples == 1 and not as_json:
        _show(loaded.stream(pictures, problem.question, policy=policy, **asdict(decoding)))
        return
    traces = loaded.ask(pictures, problem.question, policy=policy, samples=samples, **asdict(decoding))
    if as_json:
        every_sample = {"samples": [trace.to_dict() for trace in traces]} if samples > 1 else {}
        print_json(traces[0].to_dict() | every_sample)
        return
    for number, trace in enumerate(traces, 1):
        write(f"[sample {number} of {samples}]\n")
        _show([*trace.parts, trace])


def _show(events: Iterable[str | Part | Trace]) -> None:
    line_start = True  # a reply's leading space is dropped
    for event in events:
        if isinstance(event, Trace):
            write("\n")
            _summarise(event)
        elif isinstance(event, Look):
            write(f"{event.text.rstrip()}\n" * bool(event.token_index or event.text) + f"[{event.describe()}]\n")
            line_start = True
        else:
            text = event.text if isinstance(event, Segment | Cue) else event
            write(text.lstrip() if line_start else text)
            line_start = line_start and not text.strip()


def _summarise(trace: Trace) -> None:
    looks = f"No look: {trace.no_look_reason}." if trace.no_look_reason else f"Looks: {len(trace.looks)}."
    ending = _ENDINGS[trace.finish_reason]
    ending = (
        f"finished after its reasoning was {ending}" if trace.finished and trace.finish_reason != "stop" else ending
    )
    note(f"Tokens: {trace.completion_tokens}, {ending}. {looks}")

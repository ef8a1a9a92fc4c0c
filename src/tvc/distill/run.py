"""`distill`: one greedy reply; for those that are rejected, several samples; then the shortest right chain."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from tvc.core.errors import InputError
from tvc.core.loops import text_loops
from tvc.core.storage import Record, json_line, replacing
from tvc.core.thinking import read_thinking
from tvc.data.items import Item
from tvc.data.problems import ProblemSet
from tvc.data.responses import Response
from tvc.data.source import Data, DataOptions, DataPath
from tvc.distill.options import TeacherOptions
from tvc.distill.teachers import LocalTeacher, RemoteTeacher, with_room
from tvc.grading.judge import Judge, JudgeOptions
from tvc.grading.key import Verdict
from tvc.options import DEFAULT_MAX_NEW_TOKENS, ClusterOptions, Options
from tvc.runs.chains import Lengths
from tvc.runs.folder import RunFolder
from tvc.runs.resuming import StoredSettings
from tvc.runs.runner import Runner, open_run
from tvc.runs.verdicts import with_verdicts

if TYPE_CHECKING:
    from tvc.inference.model import Model

_CHARACTERS_A_TOKEN = 4  # only for a server that reports no usage


class Attempt(NamedTuple):
    reply: Record
    fault: str | None  # None if the reply is whole and right

    @property
    def tokens(self) -> int:
        return self.reply["completion_tokens"] or len(self.reply["text"]) // _CHARACTERS_A_TOKEN


def distill(
    problems: Data | ProblemSet,
    out: DataPath,
    *,
    teacher: TeacherOptions | None = None,
    model: "Model | None" = None,
    lengths: Lengths | None = None,
    data: DataOptions | None = None,
    judge: JudgeOptions | None = None,
    cluster: ClusterOptions | None = None,
    tell: Callable[[str], object] = lambda _: None,
    **options: Any,
) -> dict[str, Any]:
    """Run, or resume, a distillation from `teacher`'s server or the local `model`. `tell` hears the estimates."""
    stored = StoredSettings(out, "distill")
    problems, options = stored.problems(problems, data, options)
    model, options = stored.model(model) if model else None, stored.keywords(Options, options)
    settings = model.settle(options) if model else Options.from_keywords(options).with_defaults()
    settings = replace(settings, if_thinking=options.get("if_thinking"))  # the paper's recipe sets each temperature
    plan, judge, lengths = (
        stored.options(TeacherOptions, teacher),
        judge or JudgeOptions(),
        stored.options(Lengths, lengths),
    )
    if bool(plan.teacher) == bool(model):
        raise InputError("Name one teacher: a server with --teacher and --teacher-model, or a local --model.")
    greedy, sampled = range(1), range(1, plan.samples + 1)

    asked = (
        LocalTeacher(plan, settings, lengths) if model else RemoteTeacher(plan, settings, lengths, judge.concurrency)
    )
    # Not the URL: the same model may come back on another port.
    fixed = {} if model else {"teacher_model": plan.teacher_model, **vars(settings)}
    with open_run("distill", out, problems, settings, model, cluster, fixed) as runner:
        folder = runner.folder
        runner.describe(samples=plan.samples, **vars(lengths))
        referee = Judge(judge, folder.path / "judge.jsonl") if judge.judge else None

        limit = (
            0 if settings.max_new_tokens else with_room(settings, lengths).max_new_tokens or 0
        )  # follows --max-tokens
        runner.forget(lambda _, reply: reply["finish_reason"] == "length" and _limit_of(reply) < limit)
        first = runner.count_missing(["0"])
        tell(f"Calls to make: {first:,} now, then up to {plan.samples} for each reply that is rejected.")
        asked.ask(runner, greedy, None)
        rejected = {
            item.id
            for item, attempts in _attempts(runner, problems, greedy, referee)
            if attempts[0].fault not in (None, "ungraded")
        }
        if further := runner.count_missing(list(map(str, sampled)), rejected):
            tell(f"Rejected: {len(rejected):,}. Calls to make: {further:,}.")
            asked.ask(runner, sampled, rejected)

        graded = (
            each
            for each in _attempts(runner, problems, range(plan.samples + 1), referee)
            if runner.is_unchanged(each[0])
        )
        summary = _write_traces(folder, graded, plan.samples, lengths, settings)
        unasked = len(problems) - summary["kept"] - sum(summary["dropped"].values()) - len(runner.failures)
        summary |= {
            "pending": unasked,
            "calls": asked.calls,
            "failed": runner.failed,
            "teacher_failure": asked.failure if unasked else None,
            "judge_failure": referee.failure if referee and unasked else None,
            "complete": not unasked and not runner.failures,
        }
        folder.write_json("summary.json", summary)
    return summary


def _limit_of(reply: Record) -> int:
    """Format 1 did not store it."""
    return reply.get("limit") or max(DEFAULT_MAX_NEW_TOKENS, reply["completion_tokens"] or 0)


def _attempts(
    runner: Runner, problems: ProblemSet, numbers: range, referee: Judge | None
) -> Iterator[tuple[Item, list[Attempt]]]:
    """The graded replies of each problem that has its first."""

    def responses() -> Iterator[Response]:
        for item, _ in runner.records("0"):
            for reply in filter(None, (runner.record(item, str(number)) for number in numbers)):
                # A reply that was cut off is never trained on, so it is not worth a judge's call either.
                text = reply["text"] if reply["finish_reason"] == "stop" else ""
                yield Response(
                    item.id, "", problems.benchmark, item.key.strict(), text, facts={"item": item, "reply": reply}
                )

    for _, group in groupby(with_verdicts(responses(), referee), key=lambda pair: pair[0].id):
        pairs = [(response.facts or {}, verdict) for response, verdict in group]
        yield (
            pairs[0][0]["item"],
            [Attempt(facts["reply"], _fault(facts["reply"], verdict)) for facts, verdict in pairs],
        )


def _fault(reply: Record, verdict: Verdict) -> str | None:
    if reply["finish_reason"] == "loop" or text_loops(reply["text"]):
        return "loop"
    if reply["finish_reason"] != "stop":
        return "truncated"
    if not read_thinking(reply["text"]).content.strip():
        return "unanswered"
    if verdict.score == 1:
        return None
    return "wrong" if verdict.status in ("rules", "judge") else verdict.status


def _write_traces(
    folder: RunFolder, graded: Iterator[tuple[Item, list[Attempt]]], samples: int, lengths: Lengths, options: Options
) -> Record:
    dropped: Counter[str] = Counter()
    totals = Counter(kept=0, resampled=0, identical_samples=0, prompt_tokens=0, completion_tokens=0)
    with replacing(folder.path / "traces.jsonl") as traces, replacing(folder.path / "dropped.jsonl") as drops:
        for item, attempts in graded:
            totals["prompt_tokens"] += sum(attempt.reply["prompt_tokens"] or 0 for attempt in attempts)
            totals["completion_tokens"] += sum(attempt.tokens for attempt in attempts)
            attempts = attempts if attempts[0].fault else attempts[:1]
            if (attempts[0].fault and len(attempts) <= samples) or any(each.fault == "ungraded" for each in attempts):
                continue  # pending: a choice among some of the samples would depend on when the run was stopped
            totals["identical_samples"] += len(attempts) > 2 and len({each.reply["text"] for each in attempts[1:]}) == 1
            right = sorted((attempt for attempt in attempts if not attempt.fault), key=lambda attempt: attempt.tokens)
            if best := next((attempt for attempt in right if not lengths.fault(attempt.tokens)), None):
                example = item.example(options.prompt, best.reply["text"], options.system or None)
                traces.write(json_line(example.to_record(folder.path)))
                totals.update(kept=1, resampled=int(best is not attempts[0]))
            else:
                reason = str(lengths.fault(right[-1].tokens) if right else attempts[0].fault)
                dropped[reason] += 1
                drops.write(json_line({"id": item.id, "reason": reason}))
    return {**totals, "dropped": dict(dropped)}

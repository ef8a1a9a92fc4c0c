"""`eval`: several policies on the same problems, graded and paired."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import starmap
from typing import Any

from tvc.core.errors import unknown
from tvc.core.storage import Journal, Record, json_line, replacing
from tvc.core.trace import Trace
from tvc.data.items import Item
from tvc.data.problems import ProblemSet
from tvc.data.responses import Response
from tvc.data.rows import column_name
from tvc.data.source import Data, DataOptions, DataPath
from tvc.engine.coroutines import Coroutine
from tvc.evaluate.decision import recommend
from tvc.evaluate.findings import findings
from tvc.evaluate.report import write_report
from tvc.evaluate.result import Evaluation
from tvc.evaluate.scoreboard import Arm, summarise
from tvc.grading.judge import Judge, JudgeOptions
from tvc.grading.key import Verdict
from tvc.inference.model import Model
from tvc.inference.reasoner import Reasoner
from tvc.models.renderer import Renderer
from tvc.options import ClusterOptions, Options
from tvc.policy import Policy
from tvc.policy.crops import Boxes
from tvc.runs.commands import changed_settings
from tvc.runs.resuming import StoredSettings
from tvc.runs.runner import open_run
from tvc.runs.verdicts import verdict_record, with_verdicts


def evaluate(
    model: Model,
    problems: Data | ProblemSet,
    out: DataPath | None = None,
    *,
    policies: Sequence[str | Policy] | None = None,
    samples: int | None = None,
    by: str | None = None,
    data: DataOptions | None = None,
    judge: JudgeOptions | None = None,
    cluster: ClusterOptions | None = None,
    **options: Any,
) -> Evaluation:
    """Run, or resume, an evaluation in the folder `out`, or else in a temporary one.

    `options` are fields of `tvc.Options` and of `DataOptions`. `by` names a column by which to split the scores.
    """
    scratch = None
    if out is None:
        out = (scratch := tempfile.TemporaryDirectory()).name
    stored = StoredSettings(out, "eval")
    problems, options = stored.problems(problems, data, options)
    model, samples = stored.model(model), stored.values.get("samples", 1) if samples is None else samples
    settings = model.settle(stored.keywords(Options, options))
    describes = problems.metric == "objects" and model.capabilities.observes
    chosen = stored.policies(model, policies, ("none", "contrast" if describes else model.usual_look(settings.prompt)))
    settings.check_samples(samples)
    if by and (by := column_name(by)) not in problems.unused_columns:
        raise unknown("column", by, problems.unused_columns or ["a column of your own"])
    plan = {
        f"{policy.identity} #{sample}": (name, sample) for name, policy in chosen.items() for sample in range(samples)
    }

    verdicts: dict[tuple[str, str], Verdict] = {}  # by the rules, as replies finish

    def response(item: Item, record: Record) -> Response:
        (name, sample), trace = plan[record["task"]], Trace.from_record(record["trace"])
        facts = {"sample": sample, "resolved_policy": str(chosen[name]), "columns": item.columns, **trace.to_dict()}
        return Response(
            item.id,
            item.cluster,
            problems.benchmark,
            item.key,
            trace.reply,
            trace.finished,
            name,
            verdicts.pop((item.id, record["task"]), None),
            facts,
        )

    with open_run("eval", out, problems, settings, model, cluster, {}) as runner:
        folder, resolved = runner.folder, {name: str(policy) for name, policy in chosen.items()}
        runner.describe(policies=resolved, samples=samples, judge_model=judge.judge_model if judge else None)
        (folder.path / "summary.json").unlink(missing_ok=True)  # until it is back, the run counts as unfinished
        # Verdicts appear as they are reached. At the end the file is written again, in order and with the judge's.
        results = Journal(folder.path / "results.jsonl")

        def grade(item: Item, record: Record) -> None:
            graded, verdicts[item.id, record["task"]] = next(with_verdicts([response(item, record)], None))
            results.append(_result_record(graded, verdicts[item.id, record["task"]]))

        if any(isinstance(policy.select, Boxes) for policy in chosen.values()):  # a fingerprint holds no boxes
            runner.forget(lambda item, record: "boxes" in record and record["boxes"] != repr(item.boxes))
        runner.collect({task: partial(_reason, chosen[name], sample) for task, (name, sample) in plan.items()}, grade)

        referee = Judge(judge, folder.path / "judge.jsonl") if judge and judge.judge else None
        arms = {name: Arm(name) for name in chosen}
        groups: dict[str, dict[str, Arm]] = defaultdict(lambda: {name: Arm(name) for name in chosen})
        with replacing(results.path) as file:
            for graded, verdict in with_verdicts(starmap(response, runner.records(*plan)), referee):
                arms[graded.policy].add(graded, verdict)
                if by and graded.facts:
                    groups[str(graded.facts["columns"].get(by, ""))][graded.policy].add(graded, verdict)
                file.write(json_line(_result_record(graded, verdict)))
        summaries = summarise(list(arms.values())) if len(runner.failures) < len(problems) else []
        served = _serving_settings(model, settings)
        servable = [each for each in summaries if not isinstance(chosen[each["policy"]].select, Boxes)]
        summary: Any = {
            **runner.subject,
            "policies": summaries,
            "findings": findings(summaries) if summaries else [],
            "recommendation": recommend(servable, model.name, served) if summaries[:1] == servable[:1] != [] else None,
            "by": {value: summarise(list(group.values())) for value, group in sorted(groups.items())},
            "failed": runner.failed,
            "judge_failure": referee.failure if referee else None,
            "complete": not runner.failures and not any(each["ungraded"] for each in summaries),
            "seconds": runner.seconds,
        }
        folder.write_json("summary.json", summary)
        write_report(folder.path, summary, list(arms.values()), problems, asdict(settings))
    result = Evaluation(summary, folder.path.absolute())
    if scratch:
        weakref.finalize(result, scratch.cleanup)
    return result


def _reason(policy: Policy, sample: int, model: Model, renderer: Renderer) -> Coroutine[Record]:
    trace = yield from Reasoner(model.engine, renderer, policy, sample).run()
    shown = {"boxes": repr(renderer.problem.boxes)} if isinstance(policy.select, Boxes) else {}
    return {"trace": trace.to_record()} | shown


def _result_record(response: Response, verdict: Verdict) -> Record:
    """Holds all that grading needs, so that a run can be graded again without its problems."""
    key, facts = response.key, dict(response.facts or {})
    return verdict_record(response, verdict) | {
        "question": key.question,
        "gold": key.golds[0] if len(key.golds) == 1 else key.golds,
        **{name: getattr(key, name) for name in ("choices", "metric", "precision", "tolerance")},
        **({"objects": key.objects, "other_objects": key.other_objects} if key.metric == "objects" else {}),
        "response": facts.pop("text"),
        "final_reply": response.reply,
        **{
            name: value
            for name, value in facts.items()
            if name not in ("answer", "reasoning", "content", "final_reply")
        },
    }


def _serving_settings(model: "Model", settings: Options) -> Record:
    """What `serve` must be told, to answer as this run did."""
    usual = asdict(model.settle({})) | {"model": model.options.model}
    changed = changed_settings(model.options, settings)
    served = {name: value for name, value in changed.items() if value != usual.get(name) and name != "if_thinking"}
    implied = model.settle({name: served[name] for name in served.keys() & vars(settings)}).if_thinking
    return served if implied == settings.if_thinking else served | {"if_thinking": settings.if_thinking or "{}"}

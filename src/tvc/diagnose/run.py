"""`diagnose`: write each chain, measure what it relied on, finish it without the image, and report."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from tvc.core.errors import InputError
from tvc.core.storage import Record
from tvc.data.problems import ProblemSet
from tvc.data.source import Data, DataOptions, DataPath
from tvc.diagnose.curves import by_tenth, summarise
from tvc.diagnose.examples import example, pack_heat
from tvc.diagnose.figures import draw
from tvc.diagnose.findings import findings, next_step
from tvc.diagnose.options import DiagnoseOptions
from tvc.diagnose.reliance import measure
from tvc.diagnose.removal import finish_without_images
from tvc.engine.coroutines import Coroutine
from tvc.inference.fitting import fit_policy, is_shrunk
from tvc.inference.model import Model
from tvc.inference.reasoner import Reasoner
from tvc.models.renderer import Renderer
from tvc.options import ClusterOptions, Options
from tvc.policy import Policy
from tvc.runs.report.html import render
from tvc.runs.report.plots import svg_uri
from tvc.runs.resuming import StoredSettings
from tvc.runs.runner import Runner, open_run

_EXAMPLES = 4


def diagnose(
    model: Model,
    problems: Data | ProblemSet,
    out: DataPath,
    *,
    policies: Sequence[str | Policy] | None = None,
    plan: DiagnoseOptions | None = None,
    data: DataOptions | None = None,
    cluster: ClusterOptions | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run, or resume, a diagnosis in the folder `out`. Returns what `tvc diagnose --json` prints.

    The model without looks is always measured too. The top-level curves are those of the first of `policies`.
    """
    stored = StoredSettings(out, "diagnose")
    problems, options = stored.problems(problems, data, options, needs_gold=False)
    model, plan = stored.model(model), stored.options(DiagnoseOptions, plan)
    settings, chosen = model.settle(stored.keywords(Options, options)), stored.policies(model, policies, ["none"])
    if not any(map(_is_plain, chosen.values())):
        chosen["none"] = Policy()
    graded = any(item.key.golds for item in problems)
    tasks = {name: f"{policy.identity}{' with removal' * graded}" for name, policy in chosen.items()}

    model.capabilities.check_continues("Removing the image in mid-chain")
    if not graded and not model.capabilities.observes:
        raise InputError("On a server only removal can be measured, which needs gold answers; add them.")

    own = {"cuts": plan.cuts, "moments": list(plan.moments)}
    with open_run("diagnose", out, problems, settings, model, cluster, own) as runner:
        runner.describe(policies={name: str(policy) for name, policy in chosen.items()})
        study = partial(_study, plan, graded)
        runner.collect({tasks[name]: partial(study, policy) for name, policy in chosen.items()})

        summaries = [
            {"policy": name, "can_look": policy.can_look, "plain": _is_plain(policy)}
            | summarise(runner.records(tasks[name]))
            for name, policy in chosen.items()
        ]
        shrunk = [record["shrunk"] for _, record in runner.records(next(iter(tasks.values()))) if "shrunk" in record]
        summary = summaries[0] | runner.subject
        summary |= {
            "policies": summaries,
            "findings": findings(summaries, plan.cuts),
            "next": next_step(summaries, sum(shrunk) / max(1, len(shrunk))),
            "failed": runner.failed,
            "complete": not runner.failures and all(each["n"] for each in summaries),
            "seconds": runner.seconds,
        }
        runner.folder.write_json("summary.json", summary)
        _write_report(summary, runner, tasks, model, plan, asdict(settings) | asdict(plan))
    return summary


def _is_plain(policy: Policy) -> bool:
    return not policy.can_look and not policy.contrast


def _study(plan: DiagnoseOptions, graded: bool, policy: Policy, model: Model, renderer: Renderer) -> Coroutine[Record]:
    renderer, policy = fit_policy(model.capabilities, renderer, policy)
    trace = yield from Reasoner(model.engine, renderer, policy).run()
    record: Record = {"trace": trace.to_record(), "pictures": " ".join(each.digest[:16] for each in renderer.pictures)}
    record["shrunk"] = model.capabilities.observes and is_shrunk(renderer)
    if trace.chain_tokens < plan.cuts or not renderer.pictures:
        return record
    # Measuring comes first: its pass without the image leaves in the cache the prefix of every cut.
    engine = model.engine
    reliance = (yield from measure(engine, renderer, trace, plan.moments)) if engine.capabilities.observes else None
    if graded:
        endings = yield from finish_without_images(engine, renderer, trace, plan.cuts)
        record["cuts"] = [ending.to_record() for ending in endings]
    if not reliance:
        return record
    curves = {
        "attention": reliance.attention.mean(1),
        "attention_by_layer": by_tenth(reliance.attention[: trace.chain_tokens]).T,
        "image_share": reliance.image_share,
        "dependence": reliance.dependence,
    }
    return (
        record
        | {name: values.astype(float).round(5).tolist() for name, values in curves.items()}
        | {"heat": pack_heat(reliance.heat)}
    )


def _write_report(
    summary: Record,
    runner: Runner,
    tasks: dict[str, str],
    model: Model,
    plan: DiagnoseOptions,
    settings: Record,
) -> None:
    (plots := runner.folder.path / "plots").mkdir(exist_ok=True)
    for stale in plots.glob("*.png"):
        stale.unlink()
    figures = draw(sorted(summary["policies"], key=lambda each: each["can_look"]))
    for name, figure in figures.items():
        figure.savefig(plots / f"{name}.png", dpi=150)
    examples: list[Record] = []
    for name, task in tasks.items():
        seen: set[str] = set()
        for item, record in runner.records(task):
            if "attention" in record and record["pictures"] not in seen:
                seen.add(record["pictures"])
                stem = plots / f"example{len(examples) + 1}"
                examples.append({"policy": name} | example(item, record, model.family.chat, plan.moments, stem))
            if len(seen) == _EXAMPLES:
                break
    uris = {name: svg_uri(figure) for name, figure in figures.items()}
    render("diagnosis.html", runner.folder.path, summary=summary, plots=uris, examples=examples, settings=settings)

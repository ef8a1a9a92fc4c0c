"""`curate --zoom`: from problems with answers, examples that teach when to look closer, and where."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import dist
from typing import Any

from tvc.core.context import LookView
from tvc.core.errors import InputError
from tvc.core.images import digest_of
from tvc.core.storage import Record, json_line, replacing
from tvc.core.trace import Segment, Trace
from tvc.data.examples import Example, Revisit
from tvc.data.items import Item
from tvc.data.problems import ProblemSet
from tvc.data.source import Data, DataOptions, DataPath
from tvc.engine.coroutines import Coroutine, gather
from tvc.engine.protocol import Probe, observe
from tvc.grading.rules import grade
from tvc.inference.looking import make_look
from tvc.inference.model import Model
from tvc.inference.reasoner import Reasoner
from tvc.models.renderer import Renderer
from tvc.options import PROMPT_NAMES, Options
from tvc.policy import Policy
from tvc.policy.crops import MAX_CROPS, Boxes, Sweep, Zoom
from tvc.policy.selection import Scene
from tvc.policy.triggers import Start
from tvc.runs.resuming import StoredSettings
from tvc.runs.runner import Runner, open_run

_ANSWER_TOKENS = 64
_NEARLY_AS_HELPFUL = 0.75  # of the best crop's gain in log-likelihood
_CLOSER = Policy("zoom")
_TASK = "places"


def curate_zoom(
    model: Model, problems: Data | ProblemSet, out: DataPath, *, data: DataOptions | None = None, **options: Any
) -> dict[str, Any]:
    """Write `traces.jsonl` for `train` into the folder `out`, or resume that. `options` are as in `Model.ask`."""
    stored = StoredSettings(out, "zoom")
    problems, options = stored.problems(problems, data, options)
    model, options = stored.model(model), stored.keywords(Options, options)
    model.check(_CLOSER)
    if model.opens_thinking or options.get("prompt") in PROMPT_NAMES:
        raise InputError(
            "--zoom teaches short answers; use a student that does not think, and a prompt that asks for no chain."
        )
    if problems.metric == "objects":
        raise InputError("--zoom needs an answer for each problem; add an answer column.")
    budget = options.get("max_image_tokens") or model.family.tile_tokens
    settings = model.settle(options | {"max_image_tokens": budget, "max_new_tokens": _ANSWER_TOKENS})
    with open_run("zoom", out, problems, settings, model, None, {}) as runner:
        runner.describe()
        runner.forget(lambda item, record: record["label"] != _label(item))
        runner.collect({_TASK: _choice}, given=lambda item: {"item": item})
        with replacing(runner.folder.path / "traces.jsonl") as file:
            file.writelines(json_line(each.to_record(runner.folder.path)) for each in _examples(runner, settings))
        sources = Counter(record["source"] for _, record in runner.records(_TASK))
        summary = {
            "kept": sources.total() - sources["no_crop_helps"],
            "with_looks": sources["boxes"] + sources["likelihood"],
            "sources": dict(sources),
            "dropped": {name: count for name, count in sources.items() if name == "no_crop_helps"},
            "pending": 0,
            "failed": runner.failed,
            "complete": not runner.failures,
        }
        runner.folder.write_json("summary.json", summary)
    return summary


def _label(item: Item) -> str:
    """A record is made again once these are corrected."""
    return digest_of(item.key.strict(), item.boxes)


def _choice(model: Model, renderer: Renderer, item: Item) -> Coroutine[Record]:
    """No look where the first view is enough. Else the places that would help, the best first."""
    plain = yield from Reasoner(model.engine, renderer, Policy()).run()
    if not renderer.pictures or grade(plain.reply, item.key.strict(), plain.finished).score == 1:
        source, views = "first_view", []
    elif item.boxes or item.has_unread_boxes:
        source, views = "boxes", _places_of_boxes(renderer.scene(Trace()))
    else:
        views = yield from _places_that_help(model, renderer, item.key.golds[0])
        source = "likelihood" if views else "no_crop_helps"
    return {"label": _label(item), "source": source, "places": [(view.image, *view.box) for view in views]}


def _places_of_boxes(scene: Scene) -> list[LookView]:
    """The fixed places that hold a box, the nearest to the first box first; or else a crop around that box."""
    (centred,) = Boxes(1).views(scene)
    places = (
        replace(view, image=page)
        for page in dict.fromkeys(box.image for box in scene.boxes)
        for view in Sweep(MAX_CROPS).views(replace(scene, sizes=[scene.sizes[page]]))
    )
    holding = [view for view in places if any(map(view.holds, scene.boxes))]
    return sorted(holding, key=lambda view: (view.image != centred.image, dist(view.box, centred.box))) or [centred]


def _places_that_help(model: Model, renderer: Renderer, answer: str) -> Coroutine[list[LookView]]:
    """The place under which the answer is likeliest, and then those that help nearly as much."""
    views = list(Sweep(MAX_CROPS + 1).views(renderer.scene(Trace())))
    if len(views) > MAX_CROPS:  # too many pages to try each place, so those that the model reads
        look = yield from make_look(model.engine, renderer, replace(_CLOSER, select=Zoom(MAX_CROPS)), Trace(), Start())
        views = list(look.views) if look else []
    unaided, *aided = yield from gather(
        _likelihood(model, renderer, shown, answer) for shown in ([], *([view] for view in views))
    )
    gains = {view: each - unaided for view, each in zip(views, aided, strict=True) if each > unaided}
    ranked = sorted(gains, key=gains.__getitem__, reverse=True)
    return [view for view in ranked if gains[view] >= _NEARLY_AS_HELPFUL * gains[ranked[0]]]


def _likelihood(model: Model, renderer: Renderer, views: list[LookView], answer: str) -> Coroutine[float]:
    """The log-probability of the answer as the whole reply, with these crops beside the question."""
    chat = model.family.chat
    ids = chat.encode(chat.around_reply[0] + chat.escape(answer))
    trace = Trace((renderer.look(_CLOSER, Trace(), Start(), views), Segment("", ids[:-1]))[: 1 + (len(ids) > 1)])
    seen = yield from observe(model.engine, renderer.context(trace), Probe(len(ids)))
    return float(model.engine.logits(seen.states).float().log_softmax(-1)[range(len(ids)), list(ids)].sum())


def _examples(runner: Runner, settings: Options) -> Iterator[Example]:
    """Of the places that help a problem, it is taught the one that helps the most problems with its question.

    A model writes a box digit by digit. Taught a different one of several good boxes each time, it learns none.
    """
    votes = Counter((item.question, *place) for item, record in runner.records(_TASK) for place in record["places"])
    for item, record in runner.records(_TASK):
        if record["source"] != "no_crop_helps":
            usual = sorted(record["places"], key=lambda place: -votes[item.question, *place])[:1]
            looks = tuple(Revisit(0, image=image, box=tuple(box)) for image, *box in usual)
            yield replace(item.example(settings.prompt, item.key.golds[0], settings.system), looks=looks)

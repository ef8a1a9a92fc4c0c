"""`curate`: filter traces, add their looks, and write them for `tvc train` and for LLaMA-Factory."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tvc.core.errors import InputError
from tvc.core.images import load_picture
from tvc.core.progress import progress_bar
from tvc.core.storage import Record, json_line, replacing
from tvc.core.thumbnails import image_uri
from tvc.curate.captions import Captioner
from tvc.curate.funnel import Funnel, Outcome
from tvc.curate.options import CurateOptions
from tvc.data.examples import Example
from tvc.data.sharegpt import DATASET_INFO, FILE_NAME, ShareGpt
from tvc.data.source import Data, DataOptions, DataPath
from tvc.data.traces import read_examples
from tvc.engine.devices import choose_device, default_models
from tvc.models.chat import Chat
from tvc.models.checkpoint import find_checkpoint
from tvc.runs.chains import Lengths
from tvc.runs.folder import SETTINGS_FILE, RunFolder, read_settings
from tvc.runs.report.html import cut_at_looks, render
from tvc.runs.report.plots import bars, histogram, svg_uri

_SAMPLES = 6
_NAMED_FAILURES = 100
_ROWS_THAT_IDENTIFY = 16


def curate(
    traces: Data,
    out: DataPath,
    *,
    model: str | None = None,
    lengths: Lengths | None = None,
    plan: CurateOptions | None = None,
    data: DataOptions | None = None,
) -> dict[str, Any]:
    """Curate into the folder `out`, counting tokens as the student `model` does. Only captions need resuming."""
    lengths, plan = lengths or Lengths(), plan or CurateOptions()
    rows = read_examples(traces, data or DataOptions())
    if not (first := list(islice(rows, _ROWS_THAT_IDENTIFY))):
        raise InputError(f"{traces} has no rows; give a file of traces.")
    checkpoint = find_checkpoint(model or default_models(choose_device("auto"))[0])
    chat = Chat(checkpoint.folder)
    funnel = Funnel(chat, lengths, plan)

    if _reads_from(traces, Path(out).expanduser()):
        raise InputError(f"--out {out} would overwrite the traces that it reads; name another folder.")
    name = str(traces) if isinstance(traces, str | Path) else "the given rows"
    marks = [_mark(example) for _, example in first if isinstance(example, Example)]
    _refuse_to_replace_others(Path(out).expanduser(), name, marks)
    with RunFolder(out, "curate", {}) as folder:
        settings = asdict(lengths) | asdict(plan) | {"captioner": plan.captioner_model or plan.captioner}
        described = {"model": checkpoint.name, "data": name}
        folder.describe(**described, **settings, first_rows=marks)
        captioner = Captioner(plan, folder.work) if plan.captioner not in (None, "none") else None
        outcomes = chain.from_iterable(_captioned(window, captioner) for window in funnel.windows(chain(first, rows)))
        summary, token_counts, samples = _write(folder, outcomes, ShareGpt(chat.control_tokens))
        summary = described | summary
        summary["captioner_failure"] = captioner.failure if captioner and summary["pending"] else None
        summary["complete"] = not summary["pending"] and not summary["failed"]
        folder.write_json("dataset_info.json", DATASET_INFO)
        folder.write_json("summary.json", summary)
        figures = [bars({"kept": summary["kept"]} | summary["dropped"], "Traces")]
        figures += [histogram(token_counts, "Tokens in a trace", (lengths.min_tokens, lengths.max_tokens))]
        shown = [_sample(example) for example in samples]
        render(
            "curation.html",
            folder.path,
            summary=summary,
            plots=list(map(svg_uri, figures)),
            samples=shown,
            settings=settings,
        )
    return summary


def _reads_from(traces: Data, out: Path) -> bool:
    source = Path(traces).expanduser().resolve() if isinstance(traces, str | Path) else None
    return source is not None and out.resolve() in (source, source.parent)


def _mark(example: Example) -> str:
    return hashlib.sha256(repr((example.question, example.response)).encode()).hexdigest()[:12]


def _refuse_to_replace_others(out: Path, name: str, marks: list[str]) -> None:
    """The same rows may have been edited or moved. If none of the first is left, it is another data set."""
    if not (out / SETTINGS_FILE).exists() or not (out / "traces.jsonl").exists():
        return
    saved = read_settings(out)
    if saved.get("first_rows") and set(marks).isdisjoint(saved["first_rows"]):
        raise InputError(
            f"{out} holds traces curated from {saved['data']}, not from the rows of {name}; name a new folder."
        )


def _captioned(window: list[Outcome], captioner: Captioner | None) -> Iterator[Outcome]:
    def wants_caption(outcome: Outcome) -> bool:
        """Not a look that came with its own bridge: its text is already written."""
        return bool(outcome.example and any(look.bridge is None for look in outcome.example.looks))

    if captioner:
        wanting = [(each.digests, each.example.images) for each in window if each.example and wants_caption(each)]
        captioner.write_missing({digest: image for pair in wanting for digest, image in zip(*pair, strict=True)})
    for outcome in window:
        if not (captioner and outcome.example and wants_caption(outcome)):
            yield outcome
        elif (caption := captioner.caption(outcome.digests)) is None:
            yield replace(outcome, example=None, reason="pending")
        else:
            looks = tuple(
                replace(look, caption=caption) if look.bridge is None else look for look in outcome.example.looks
            )
            yield replace(outcome, example=replace(outcome.example, looks=looks, caption=caption))


def _write(
    folder: RunFolder, outcomes: Iterator[Outcome], sharegpt: ShareGpt
) -> tuple[Record, dict[str, list[int]], list[Example]]:
    """(summary, token counts by fate, samples)."""
    dropped: Counter[str] = Counter()
    totals = Counter(kept=0, with_looks=0, with_captions=0, pruned=0, unusable=0)
    token_counts: dict[str, list[int]] = {"kept": [], "dropped": []}
    failed: list[Record] = []
    samples: list[Example] = []
    with (
        replacing(folder.path / "traces.jsonl") as traces,
        replacing(folder.path / "dropped.jsonl") as drops,
        replacing(folder.path / FILE_NAME) as conversations,
        progress_bar("Curating") as bar,
    ):
        conversations.write("[")
        for outcome in outcomes:
            bar.update()
            if outcome.tokens is not None:
                token_counts["dropped" if outcome.reason else "kept"].append(outcome.tokens)
            if not (example := outcome.example):
                dropped[str(outcome.reason)] += 1
                drops.write(json_line({"id": outcome.id, "reason": outcome.reason, "detail": outcome.detail}))
                totals["unusable"] += bool(outcome.detail)
                if outcome.detail and len(failed) < _NAMED_FAILURES:
                    failed.append({"id": outcome.id, "error": outcome.detail})
                continue
            record = example.to_record(folder.path)
            traces.write(json_line(record))
            conversations.write(
                ("," if totals["kept"] else "") + "\n" + json.dumps(sharegpt.record(example, record["images"]))
            )
            captioned = any(look.caption for look in example.looks)
            totals.update(kept=1, with_looks=bool(example.looks), with_captions=captioned, pruned=outcome.pruned)
            if example.looks and len(samples) < _SAMPLES:
                samples.append(example)
        conversations.write("\n]\n")
    pending = dropped.pop("pending", 0)
    summary = {name: int(count) for name, count in totals.items()}
    return (
        summary | {"dropped": dict(dropped.most_common()), "pending": pending, "failed": failed},
        token_counts,
        samples,
    )


def _sample(example: Example) -> Record:
    return {
        "id": example.id,
        "question": example.question,
        "images": [image_uri(load_picture(image).pixels()) for image in example.images],
        "segments": cut_at_looks(example.response, example.looks, (look.text_offset for look in example.looks)),
    }

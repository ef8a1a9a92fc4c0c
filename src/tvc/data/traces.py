"""Reading worked examples: our own `traces.jsonl`, rows with a `response`, and ShareGPT."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvc.core.checks import is_box
from tvc.core.errors import InputError
from tvc.core.problem import Turn
from tvc.core.thinking import with_thinking
from tvc.data import keys
from tvc.data.benchmarks import CUSTOM
from tvc.data.examples import FORMAT_VERSION, BadExample, Example, Revisit
from tvc.data.image_cells import find_image, image_cells
from tvc.data.keys import is_finished, read_identity, read_key
from tvc.data.questions import read_history, read_offsets, with_choices, with_preamble
from tvc.data.responses import RESPONSE_COLUMNS
from tvc.data.rows import Row, as_count
from tvc.data.sharegpt import CONVERSATION_COLUMNS, from_sharegpt
from tvc.data.source import Data, DataOptions, Source
from tvc.grading.key import AnswerKey, Metric

_ROLES = keys.ROLES | {"response": RESPONSE_COLUMNS, "caption": ("caption",), "conversations": CONVERSATION_COLUMNS}


def read_examples(data: Data, options: DataOptions) -> Iterator[tuple[str, Example | BadExample]]:
    """(id, the example or what is wrong with it). A folder without a `traces` file is read whole."""
    source = Source(data, options, _ROLES, usual_file="traces", whole_folder=True)
    for number, row in enumerate(source, 1):
        if options.limit and number > options.limit:
            return
        if isinstance(version := row.cells.get("format_version"), int) and version > FORMAT_VERSION:
            raise row.error("written by a newer tvc; upgrade tvc.")
        if number == 1 and row.cells.keys().isdisjoint((*RESPONSE_COLUMNS, *CONVERSATION_COLUMNS)):
            raise row.error(f"no response (its columns are {', '.join(row.cells)}); map one with --columns response=X.")
        identifier = str(number)
        try:
            identifier, _ = read_identity(row, CUSTOM, number)
            metric: Metric | None = options.metric or ("exact" if row.cells.get("metric") == "exact" else None)
            # The response answers the question that stands beside it, so only a benchmark that is named rewords that.
            benchmark = source.named_benchmark(row) or CUSTOM
            key = replace(read_key(row, source.benchmark_of(row), metric), question=row.text(*benchmark.question))
            images = tuple(find_image(cell, row.source) for cell in image_cells(row))
            if row.text(*benchmark.preamble) not in key.question:
                key = replace(key, question=with_preamble(row, benchmark, key.question))
            read = from_sharegpt if row.first(*CONVERSATION_COLUMNS) else _from_columns
            found = read(row, identifier, key, images)
            system = (Turn("system", row.text("system")),) if row.text("system") else ()
            example: Example | BadExample = replace(found, history=system + found.history, finished=is_finished(row))
        except BadExample as error:
            example = error
        except InputError as error:
            example = BadExample("malformed", row, str(error).removeprefix(str(row.error(""))))
        yield identifier, example


def _from_columns(row: Row, identifier: str, key: AnswerKey, images: tuple[Path | bytes, ...]) -> Example:
    # `eval`'s results have looks too, but those are a model's, with a trigger, and their bridges stand in the text.
    ours = "format_version" in row.cells or any(
        "trigger" not in look for look in row.items("looks") if isinstance(look, dict)
    )
    text = row.text(next((column for column in RESPONSE_COLUMNS if column in row.cells), "response"))
    response = (
        str(row.cells.get("response") or "")
        if ours
        else with_thinking(row.text("reasoning", "reasoning_content"), text)
    )
    if row.cells.keys().isdisjoint(CUSTOM.question):
        raise BadExample("malformed", row, "no question column; map one with --columns question=HEADER.")
    if not text or not (key.question or images):
        raise BadExample("malformed", row, "no response, or neither a question nor an image; fill it in.")
    stored_looks, history = row.items("looks") if ours else [], read_history(row)
    try:
        looks = tuple(map(_revisit, stored_looks))
    except (TypeError, ValueError) as error:
        raise BadExample("malformed", row, f"its looks cannot be read ({error}); correct them.") from None
    if not _is_well_formed(looks, history, len(response), len(images)):
        raise BadExample("malformed", row, "its looks or history do not fit its text and images; correct them.")
    offsets = read_offsets(row.items("image_offsets"), question := with_choices(key.question, key.choices))
    if offsets is None or len(offsets) not in (0, len(images) - sum(turn.images for turn in history)):
        raise BadExample("malformed", row, "its image_offsets do not fit its question and images; correct them.")
    return Example(
        id=identifier,
        question=question,
        images=images,
        response=response,
        key=key,
        looks=looks,
        history=history,
        caption=row.text("caption"),
        verified=row.cells.get("verified") is True,
        image_offsets=offsets,
    )


def _revisit(fields: Any) -> Revisit:
    fields = {
        name: as_count(value) if name in ("text_offset", "image") else value for name, value in {**fields}.items()
    }
    return Revisit(**fields | ({"box": tuple(map(float, fields["box"]))} if fields.get("box") else {}))


def _is_well_formed(looks: tuple[Revisit, ...], history: tuple[Turn, ...], characters: int, images: int) -> bool:
    offsets, shown = [look.text_offset for look in looks], [turn.images for turn in history]
    texts = [*(text for look in looks for text in (look.caption, look.bridge or "")), *(turn.text for turn in history)]
    return (
        all(isinstance(text, str) for text in texts)
        and all(
            isinstance(number, int) and number >= 0 for number in offsets + shown + [look.image or 0 for look in looks]
        )
        and all(look.box is None or is_box(look.box) for look in looks)
        and sorted([*offsets, characters]) == [*offsets, characters]
        and sum(shown) <= images
    )

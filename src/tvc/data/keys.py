"""A row's id, cluster, answer key and ending. Problems, responses and traces are read alike."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

from tvc.data.benchmarks import CUSTOM, Benchmark
from tvc.data.image_cells import IMAGE_HEADERS
from tvc.data.rows import Row
from tvc.engine.remote.client import NATURAL_ENDS
from tvc.grading.choices import right_letters
from tvc.grading.key import AnswerKey, Metric

ID_COLUMNS = ("id", "pid", "sample_index", "question_id", "questionid", "index")
GOLD_COLUMNS = ("gold", "ground_truth", "answer", "answers", "final_answer", "label")
CHOICE_COLUMNS = ("choices", "options")
# For each of our columns, the headers that mean it.
ROLES = {
    "id": ID_COLUMNS,
    "question": CUSTOM.question,
    "answer": GOLD_COLUMNS,
    "choices": CHOICE_COLUMNS,
    "cluster": ("cluster",),
    "image": IMAGE_HEADERS,
    "images": IMAGE_HEADERS,
}
# Read for the answer key or the id, where a row has them.
KEY_COLUMNS = ("precision", "tolerance", "error", "variant", "qid", "varid", *ascii_uppercase.lower())
_MAX_DECIMALS = 100
_OF_IMAGE = "image "


def read_choices(row: Row) -> tuple[str, ...]:
    listed = row.items(*CHOICE_COLUMNS)
    if len(listed) == 1 and isinstance(listed[0], str) and not isinstance(row.first(*CHOICE_COLUMNS), list):
        separator = next((mark for mark in "\n|;" if mark in listed[0]), None)
        if separator is None or not all(part.strip() for part in listed[0].strip().rstrip(";").split(separator)):
            raise row.error(f"cannot split the choices {listed[0][:40]!r}; separate them with | or give a list.")
        listed = listed[0].split(separator)
    elif len(listed) == 1 and isinstance(listed[0], dict):
        listed = [text for _, text in sorted(listed[0].items())]
    if not listed and "a" in row.cells and "b" in row.cells:  # VLMEvalKit's columns A, B, C...
        for letter in ascii_uppercase.lower():
            if letter not in row.cells:
                break
            listed.append(row.cells[letter])
    choices = [row.as_text(choice, "a choice") for choice in listed]
    while choices and not choices[-1]:
        choices.pop()
    labels = [
        re.match(rf"\(?{letter}[).:] +(?=\S)", choice) for letter, choice in zip(ascii_uppercase, choices, strict=False)
    ]
    if len(choices) > 1 and all(labels):
        choices = [choice.partition(" ")[2].strip() for choice in choices]
    if len(choices) > len(ascii_uppercase):
        raise row.error(f"{len(choices)} choices, but the limit is 26; give fewer.")
    return tuple(choices)


def read_golds(row: Row, is_custom: bool = True) -> tuple[str, ...]:
    # In any other column "[0, 1]" is an interval, not two answers.
    column = next((column for column in GOLD_COLUMNS if column in row.cells), "answer")
    held = row.cells.get(column)
    listed = column in ("answers", "final_answer") or isinstance(held, list) or str(held).startswith(('["', "['"))
    cells = row.items(column) if listed else [row.first(column)]
    golds = tuple(filter(None, (row.as_text(cell, column) for cell in cells)))
    if (
        is_custom
        and row.decimal_commas
        and (unclear := next((gold for gold in golds if re.fullmatch(r"-?[1-9]\d?\d?,\d{3}", gold)), ""))
    ):
        raise row.error(f"the answer {unclear} may have a decimal or a thousands comma; write it without a comma.")
    return golds


def read_key(row: Row, benchmark: Benchmark, metric: Metric | None) -> AnswerKey:
    golds, choices = read_golds(row, benchmark is CUSTOM), read_choices(row)
    if (
        choices
        and any(gold.isdecimal() and int(gold[:9]) <= len(choices) for gold in golds)
        and not right_letters(AnswerKey(golds, choices=choices))
    ):
        raise row.error(f"the answer {golds[0]!r} is none of the choices; if it is an index, give the option's letter.")
    if benchmark.gold_is_option_text and "graded_by" not in row.cells and set(golds) & set(choices):
        golds = tuple(letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if choice in golds)
    precision = row.number("precision")
    if precision is not None and not (precision.is_integer() and precision <= _MAX_DECIMALS):
        raise row.error(f"precision is {precision:g}; give a number of decimal places, up to {_MAX_DECIMALS}.")
    tolerance = row.number("error" if benchmark.name == "olympiadbench" and "error" in row.cells else "tolerance")
    return AnswerKey(
        golds=golds,
        question=row.text(*benchmark.question),
        choices=choices,
        metric=metric or benchmark.metric,
        precision=benchmark.precision if precision is None else int(precision),
        tolerance=benchmark.tolerance if tolerance is None else tolerance,
        objects=_names(row, "objects") if metric == "objects" else (),
        other_objects=_names(row, "other_objects") if metric == "objects" else (),
    )


def _names(row: Row, column: str) -> tuple[str, ...]:
    names = (
        name.strip().lower() for cell in row.items(column) for name in re.split("[|;,\n]", row.as_text(cell, column))
    )
    return tuple(dict.fromkeys(filter(None, names)))


def read_identity(row: Row, benchmark: Benchmark, number: int, images: Sequence[Any] = ()) -> tuple[str, str]:
    """(id, cluster). A row without an id is known by its number. `images` are any that stand outside its columns."""
    identifier = re.sub(r"^(\d+)\.0$", r"\1", row.text(*ID_COLUMNS)) or str(number)
    if benchmark.worst_case and row.text("varid") and (seed := row.text("qid")):  # VLMEvalKit's columns
        return f"{seed}-{row.text('varid')}", seed
    if benchmark.worst_case and (variant := benchmark.variant(row)):
        return f"{identifier}-{variant}", identifier
    if benchmark.worst_case:
        return identifier, row.text("cluster") or identifier.rpartition("-")[0] or identifier
    # Questions about one image are not independent.
    shown = list(images) or [cell for name in row.cells if name in IMAGE_HEADERS for cell in row.items(name)]
    of_image = _OF_IMAGE + hashlib.sha256(repr(shown).encode()).hexdigest()[:12] if shown else ""
    return identifier, row.text("cluster") or of_image or identifier


def within_limit(identities: Iterable[tuple[str, str]], limit: int | None) -> set[str]:
    """The ids that `--limit` takes: the first, but a cluster that the data names is never split."""
    groups: dict[tuple[str, str], set[str]] = defaultdict(set)
    for identifier, cluster in identities:
        groups[cluster, identifier * cluster.startswith(_OF_IMAGE)].add(identifier)
    taken: set[str] = set()
    for ids in groups.values():
        if not limit or len(taken) < limit:
            taken |= ids
    return taken


def is_finished(row: Row) -> bool:
    """Whether the row's response came to its own end, as far as the row says."""
    return row.text("finish_reason").lower() in ("", "completed", *NATURAL_ENDS)

"""What a row asks: its question with any hint and choices, the turns before it, and where its images stand."""

import re
from string import ascii_uppercase
from typing import Any

from tvc.core.errors import InputError
from tvc.core.messages import is_conversation, read_messages, source_of
from tvc.core.problem import ROLES as ROLES_IN_A_CHAT
from tvc.core.problem import Problem, Turn
from tvc.data.benchmarks import Benchmark
from tvc.data.image_cells import as_cell
from tvc.data.rows import Row, as_count
from tvc.grading.choices import choices_in
from tvc.grading.key import AnswerKey
from tvc.grading.values import plain_words

_FIGURE_LINK = re.compile(r"!\[[^\]\n]{0,200}\]\([^)\s]{0,2000}\)")


def offsets_as_asked(row: Row, benchmark: Benchmark, chat: Problem) -> tuple[int, ...]:
    """Each image keeps its place in a question that was trimmed, and may have got a hint before it."""

    def length(text: str) -> int:
        return len(with_preamble(row, benchmark, row.as_text(text, "question")))

    return tuple(
        min(length(f"{before}.") - 1, length(chat.question)) if (before := chat.question[:offset]).strip() else 0
        for offset in chat.image_offsets
    )


def read_offsets(cells: Any, text: str) -> tuple[int, ...] | None:
    """Where images stand in the text, or None if these cannot be such places."""
    offsets: list[Any] = list(map(as_count, cells)) if isinstance(cells, list) else [None]
    is_inside = all(type(offset) is int and 0 <= offset <= len(text) for offset in offsets)
    return tuple(offsets) if is_inside and offsets == sorted(offsets) else None


def read_history(row: Row) -> tuple[Turn, ...]:
    """Earlier turns: each a `role`, its `text` or `content`, and how many of the `images` it shows."""
    turns = []
    for turn in row.items("history"):
        fields = dict(turn) if isinstance(turn, dict) else {}
        role, text, learnt = (
            fields.pop("role", None),
            fields.pop("text", fields.pop("content", None)),
            fields.pop("learnt", True),
        )
        images = as_count(fields.pop("images", None) or 0)
        offsets = read_offsets(fields.pop("image_offsets", None) or [], str(text))
        if (
            fields
            or offsets is None
            or len(offsets) not in (0, images)
            or type(images) is not int
            or images < 0
            or str(role).lower() not in ROLES_IN_A_CHAT
            or not isinstance(text, str)
        ):
            raise row.error(f"cannot read {str(turn)[:60]} in the history; give a role, a text and a count of images.")
        turns.append(Turn(str(role).lower(), text, images, offsets, learnt is not False))
    return tuple(turns)


def read_conversation(row: Row) -> Problem | None:
    if not is_conversation(messages := row.items("messages")) or row.first("question"):
        return None
    try:
        return read_messages(messages, lambda part, name: [as_cell(each) for each in source_of(part, name)])
    except InputError as error:
        raise row.error(str(error)) from None


def read_question(row: Row, benchmark: Benchmark, key: AnswerKey) -> tuple[str, str]:
    """(question, instruction)."""
    if benchmark.ready_prompt and (ready := row.text(benchmark.ready_prompt)):
        return ready, ""
    if not key.question:
        return "", ""
    question = with_preamble(row, benchmark, key.question)
    listed = with_choices(question, key.choices)
    return listed, benchmark.choice_instruction if listed != question else benchmark.instruction


def with_preamble(row: Row, benchmark: Benchmark, question: str) -> str:
    preamble = row.text(*benchmark.preamble)
    return _FIGURE_LINK.sub("", "\n".join(filter(None, (preamble, question)))).strip()


def with_choices(question: str, choices: tuple[str, ...]) -> str:
    """The question with its options listed, unless it lists them itself."""
    listed = zip(ascii_uppercase, choices, choices_in(question), strict=False)
    # Labels alone may belong to something else, as in "Shop A: 5 kg. Shop B: 7 kg."
    same = any(choice == letter or plain_words(choice) in plain_words(text) for letter, choice, text in listed)
    if not choices or (same and len(choices_in(question)) == len(choices)):
        return question
    options = (f"({letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False) if choice)
    return "\n".join([question, "Choices:", *options])

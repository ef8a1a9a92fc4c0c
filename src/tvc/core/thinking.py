"""The one parser of think tags, for a whole text or for one that is still being written."""

import re
from typing import NamedTuple

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
THINK_TAG = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
CLOSE_THINKING = f"\n{THINK_CLOSE}\n\n"
_TAG_BEGUN = re.compile(r"</?(?:t(?:h(?:i(?:nk?)?)?)?)?\Z")


class Thought(NamedTuple):
    reasoning: str
    content: str
    is_open: bool  # the text ends inside a span


def read_thinking(text: str) -> Thought:
    """A closing tag with no opening one before it ends a span that the prompt opened."""
    before, closes, _ = text.partition(THINK_CLOSE)
    splitter = ThinkingSplitter(prompt_opens=bool(closes) and THINK_OPEN not in before)
    pieces, is_open = splitter.feed(text), splitter.thinking
    reasoning, content = map("".join, zip(pieces, splitter.end_turn(), strict=True))
    return Thought(reasoning, content, is_open)


def with_thinking(reasoning: str, content: str) -> str:
    """One form for reasoning in a field of its own, in tags, or before a closing tag alone."""
    if not reasoning.strip() and not (thought := read_thinking(content)).is_open:
        reasoning, content, _ = thought
    reasoning = without_opening_tag(reasoning).strip()
    return f"{THINK_OPEN}\n{reasoning}{CLOSE_THINKING}{content.strip()}" if reasoning else content.strip()


def without_opening_tag(text: str) -> str:
    return text.lstrip().removeprefix(THINK_OPEN).lstrip("\n")


def end_of_thinking(text: str) -> int | None:
    """Where the tag stands that closes the first span."""
    return text.index(THINK_CLOSE) if THINK_CLOSE in text and read_thinking(text).reasoning else None


class ThinkingSplitter:
    """A span opens with the prompt, or with a tag where a sentence could begin. Any other tag is text.

    However a text is cut into pieces, they give the same reasoning and the same content. White space around a span
    is dropped, and a text without one is all content, unchanged.
    """

    def __init__(self, prompt_opens: bool) -> None:
        self._prompt_opens = self.thinking = self._saw_span = prompt_opens
        self._may_open = True
        self._held = ""
        self._space = {True: "", False: ""}  # before the next word of the reasoning, and of the content
        self._begun = {True: False, False: False}

    def feed(self, piece: str) -> tuple[str, str]:
        """(more reasoning, more content)."""
        text = self._held + piece
        unsettled = _TAG_BEGUN.search(text, max(0, len(text) - len(THINK_CLOSE)))
        self._held = unsettled[0] if unsettled else ""
        return self._split(text[: len(text) - len(self._held)])

    def end_turn(self) -> tuple[str, str]:
        """What was held back. Any further text is a new reply."""
        held, self._held = self._held, ""
        reasoning, content = self._split(held)
        if not self._saw_span:
            content += self._space[False]
        self.thinking, self._may_open = self._prompt_opens, True
        self._space = dict.fromkeys((True, False), "\n" if self._saw_span else "")
        return reasoning, content

    def _split(self, text: str) -> tuple[str, str]:
        added = {True: "", False: ""}
        for span in THINK_TAG.split(text):
            if span == THINK_OPEN and self._may_open:
                self.thinking, self._saw_span, self._may_open = True, True, False
            elif span == THINK_CLOSE and self.thinking:
                self.thinking, self._may_open = False, True
            else:
                added[self.thinking] += self._add(span, self.thinking)
        return added[True], added[False]

    def _add(self, span: str, side: bool) -> str:
        added = words = span.rstrip()
        if words:
            added = words.lstrip() if self._saw_span and not self._begun[side] else self._space[side] + words
            self._space[side], self._begun[side], self._may_open = "", True, not side and words[-1] in ".!?。！？"
        self._space[side] += span[len(words) :]
        self._may_open |= not side and "\n" in span[len(words) :]
        if self._begun[False] and not self._saw_span:  # a plain reply streams without delay
            added, self._space[False] = added + self._space[False], ""
        return added

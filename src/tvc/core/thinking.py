"""Telling a response's thinking from what it says, while it is still being written."""

import re

from tvc.core.answers import THINK_CLOSE, THINK_OPEN

THINK_TAG = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
_TAG_BEGUN = re.compile(r"</?(?:t(?:h(?:i(?:nk?)?)?)?)?\Z")


def with_thinking(reasoning: str, content: str) -> str:
    """One form for reasoning in a field of its own, in tags, or before a closing tag alone."""
    if not reasoning.strip() and THINK_CLOSE in content:
        reasoning, _, content = content.partition(THINK_CLOSE)
    reasoning = reasoning.strip().removeprefix(THINK_OPEN).strip()
    return f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{content.strip()}" if reasoning else content.strip()


class ThinkingSplitter:
    """A span opens with the prompt, or with a tag before anything is said. Any other tag is text.

    However a text is cut into pieces, they give the same reasoning and the same content. White space around a span
    is dropped, and a text without one is all content, unchanged.
    """

    def __init__(self, prompt_opens: bool) -> None:
        self._prompt_opens = self._thinking = self._saw_span = prompt_opens
        self._may_open = True
        self._held = ""
        self._space = {True: "", False: ""}  # before the next word of the reasoning, and of the content
        self._begun = {True: False, False: False}

    @property
    def thinking(self) -> bool:
        return self._thinking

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
        self._thinking, self._may_open = self._prompt_opens, True
        self._space = dict.fromkeys((True, False), "\n" if self._saw_span else "")
        return reasoning, content

    def _split(self, text: str) -> tuple[str, str]:
        added = {True: "", False: ""}
        for span in THINK_TAG.split(text):
            if span == THINK_OPEN and self._may_open:
                self._thinking, self._saw_span, self._may_open = True, True, False
            elif span == THINK_CLOSE and self._thinking:
                self._thinking = self._may_open = False
            elif words := span.rstrip():
                side = self._thinking
                added[side] += words.lstrip() if self._saw_span and not self._begun[side] else self._space[side] + words
                self._space[side], self._begun[side], self._may_open = span[len(words) :], True, False
            else:
                self._space[self._thinking] += span
            if not self._saw_span and not self._may_open:  # no span can come, so nothing need wait
                added[False] += self._space[False]
                self._space[False] = ""
        return added[True], added[False]

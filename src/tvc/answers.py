"""Finding the answer that a reply marks as final."""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# Where a final answer begins.
ANSWER_MARKER = re.compile(
    r"\\boxed|<answer>|final answer|\banswer\b[*_ ]*(?::|is\b)|答案[是为:：]|故选", re.IGNORECASE
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.DOTALL)
_STATED = re.compile(r"(?:final answer(?: is)?|\banswer\b[*_ ]*(?::|is\b)|答案[是为:：])[\s*_:]*(.+)", re.IGNORECASE)


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{...}` whose braces close."""
    opened: list[int | None] = []
    found = None
    for match in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
        if match[0] == "}":
            if opened and (start := opened.pop()) is not None:
                found = (start, match.start())
        elif match[0].endswith("{") and match[0] != r"\{":
            opened.append(match.end() if match[0] != "{" else None)
    return text[found[0] : found[1]].strip() if found else None


def extract_answer(reply: str) -> str:
    reply = reply.rpartition(THINK_CLOSE)[2]
    if tagged := _TAGGED.findall(reply):
        reply = tagged[-1]
    if boxed := last_box(reply):
        return boxed
    stated = _STATED.findall(reply)
    return (stated[-1] if stated else reply).strip().removesuffix(".")

"""The words that `--prompt` puts around a question."""

from dataclasses import dataclass

from tvc.core.checks import MAX_TEXT_CHARACTERS
from tvc.core.errors import InputError

# The suffix with which the paper's models were run.
_REASON = "{question}\nPlease answer the question using a long-chain reasoning style and think step by step."
_DESCRIBE = "Describe the image in detail."
_ANSWER_CUE = "\nQuestion: {question}\nAnswer:"


@dataclass(frozen=True)
class Wording:
    """The user's message and, if the model is first asked for something else, the cue for its answer."""

    message: str
    answer_cue: str | None = None


def answer_cue(question: str) -> str:
    return _ANSWER_CUE.replace("{question}", question)


def word(question: str, prompt: str | None) -> Wording:
    if prompt == "describe":
        return Wording(_DESCRIBE, answer_cue(question))
    if prompt is None:
        return Wording(question)
    if len(prompt) + prompt.count("{question}") * len(question) > 2 * MAX_TEXT_CHARACTERS:
        raise InputError(f"The prompt would be over {2 * MAX_TEXT_CHARACTERS:,} characters long; shorten it.")
    # Not `str.format`: templates hold braces of their own, as in \boxed{}.
    return Wording(_template(prompt).replace("{question}", question))


def unworded(question: str, prompt: str | None) -> str:
    """A question that was stored with the prompt's words around it, without them."""
    before, _, after = _template(prompt or "").partition("{question}")
    is_worded = question.startswith(before) and question[len(before) :].endswith(after)
    return question.removeprefix(before).removesuffix(after) if is_worded else question


def _template(prompt: str) -> str:
    return _REASON if prompt == "reason" else prompt

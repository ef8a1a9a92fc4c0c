"""Grading by rules: find the answer, then compare. The gold's value never chooses among a reply's candidates."""

import re
from dataclasses import replace

from rapidfuzz.distance import Levenshtein

from tvc.core.answers import MAX_ANSWER_CHARACTERS, Statement, final_statement
from tvc.core.sentences import is_name
from tvc.core.thinking import read_thinking
from tvc.grading.choices import choices_in, picked_letters, right_letters
from tvc.grading.dates import is_date
from tvc.grading.key import AnswerKey, Verdict
from tvc.grading.matching import IDENTIFIER, same_answer
from tvc.grading.objects import grade_objects
from tvc.grading.prose import (
    conclusion_value,
    declines,
    echoing_subject,
    key_sentences,
    opening_label,
    without_invented_questions,
    yes_or_no,
)
from tvc.grading.values import is_prose, read_value, tidy

_OPTION_LABEL = re.compile(r"^(?:\([A-H]\)|[A-H][).:]) +(?=\S)")
_COMPLEMENT = re.compile(r".*(?:\b(?:is|are|was|were)\b|[为是]):? ?(?:an? )?(.+)", re.DOTALL)


def grade(reply: str, key: AnswerKey, finished: bool = True) -> Verdict:
    """`finished` is False for a reply that was cut off."""
    if key.metric == "objects":
        return grade_objects(read_thinking(reply).content, key)
    statement = final_statement(without_invented_questions(reply, key.question))
    if not statement.text:
        return Verdict(None, 0, "unanswered")
    sentences = [statement.text[:MAX_ANSWER_CHARACTERS]] if statement.marked else _sentences(statement, key, finished)
    if key.metric == "math" or key.choices:
        listed = replace(key, choices=key.choices or choices_in(key.question))
        if right := right_letters(listed):
            sentences = sentences if statement.marked else opening_label(statement.text) + sentences
            return _grade_choice(sentences, listed, right, statement.marked)
    if _folded(statement.text) in map(_folded, key.golds):
        return Verdict(statement.text.removesuffix("."), 1.0)
    verdicts = [_grade_value(sentences, gold, key) for gold in key.golds]
    return max(verdicts, key=lambda verdict: (verdict.score, verdict.status == "undecided"))


def _sentences(statement: Statement, key: AnswerKey, finished: bool) -> list[str]:
    is_short = len(statement.text) <= 40 and "\n" not in statement.text and not is_prose(tidy(statement.text))
    return (
        [statement.text]
        if is_short or is_name(statement.text)
        else key_sentences(statement.text, key.question, finished)
    )


def _grade_choice(sentences: list[str], key: AnswerKey, right: set[str], marked: bool) -> Verdict:
    for sentence in sentences:
        picked = picked_letters(sentence, key)
        if len(picked) == 1:
            return Verdict(min(picked), float(picked <= right))
        if picked and re.search(r"\bor\b", sentence):
            break
    return Verdict(sentences[0] if marked else None, 0, "undecided")


def _grade_value(sentences: list[str], gold: str, key: AnswerKey) -> Verdict:
    for sentence in sentences:
        answer = _answer_in(_OPTION_LABEL.sub("", sentence), gold, key)
        if answer is None:
            continue
        if key.metric == "anls":
            return Verdict(answer, _anls(gold, answer))
        same = _folded(gold) == _folded(answer) if key.metric == "exact" else same_answer(gold, answer, key)
        return Verdict(answer, float(bool(same)), "undecided" if same is None else "rules")
    is_terse = len(sentences) == 1 and len(sentences[0].split()) <= 3
    return Verdict(sentences[0].removesuffix(".") if is_terse else None, 0, "undecided")


def _answer_in(sentence: str, gold: str, key: AnswerKey) -> str | None:
    """The gold tells only what kind of thing to look for: a quantity, yes or no, or words."""
    sentence = sentence.strip()
    if key.metric in ("exact", "anls"):
        return sentence
    expected, given = read_value(gold), read_value(sentence)
    if not is_prose(given.body) and not re.search(r"\b(?:is|or|to|so|be)\b", given.body, re.IGNORECASE):
        return sentence.removesuffix(".")
    if declines(sentence):
        return None
    if is_date(expected.whole, sentence) or IDENTIFIER.fullmatch(expected.whole):
        return sentence.removesuffix(".") if re.search(r"\d", sentence) else None
    if expected.whole.lower() in ("yes", "no", "true", "false"):
        return yes_or_no(sentence, key.question)
    is_quantity = not re.search(
        r"[^\W\d_]|[,<>\[]", re.sub(r"\\(?:frac|sqrt|pi|times)|(?<=\d),(?=\d)", "", expected.body)
    )
    if is_quantity:
        return conclusion_value(sentence, key.question)
    if key.metric == "math" and len(gold.split()) <= 3 and (subject := echoing_subject(sentence, key.question)):
        return subject
    has_verb = _COMPLEMENT.fullmatch(expected.whole)
    complement = None if has_verb else _COMPLEMENT.fullmatch(sentence)
    return (complement[1] if complement else sentence).strip().removesuffix(".")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _anls(gold: str, answer: str) -> float:
    similarity = Levenshtein.normalized_similarity(_folded(gold), _folded(answer))
    return similarity if similarity >= 0.5 else 0.0

"""Multiple choice: which option a statement picks. The nearest option is never taken for the chosen one."""

import re
from string import ascii_uppercase

from tvc.grading.key import AnswerKey
from tvc.grading.matching import same_answer
from tvc.grading.prose import conclusion_value, is_negated, yes_or_no
from tvc.grading.values import is_prose, plain_words, read_value, tidy

_BARE = re.compile(r"[(\[{ ]*([A-Za-z])[)\]}. ]*")
_LEADING = re.compile(r"\(?([A-Z])(?:[).:：]|,(?! ?[A-Z]\b)| - |(?=\(\d)| (?=[(\d\\]|is\b|because\b))|\(([a-z])\)")
_MENTIONED = re.compile(
    r"(?<![a-zA-Z])\( ?([A-Z]) ?\)"
    r"|(?:\b(?i:option|choice|letter|answer|choose|select|pick)|选项?) ?:? ?([A-Z])(?![a-zA-Z])"
    r"|(?:\b(?:is|be|to)|[:：]) ([A-Z])(?:[.):,]|$)|(?:\bor|\band|[,/]) ?\(?([A-Z])\)?(?=$|[,.])"
    r"|(?<![a-zA-Z])([A-Z]) ?选项"
)
_NAMED = re.compile(r"\b[A-Za-z]{3,} ([A-Z])\b(?![-'=])")
_LISTED = re.compile(r"(?:^|(?<=[\s:：]))\(?([A-Z])[).:：] ?")


def choices_in(question: str) -> tuple[str, ...]:
    """The options that a question lists as (A) ... (B) ..., if it does."""
    labels: list[re.Match[str]] = []
    for label in _LISTED.finditer(question):
        if label[1] == "A":
            labels = [label]
        elif labels and ord(label[1]) == ord(labels[-1][1]) + 1:
            labels.append(label)
    ends = [label.start() for label in labels[1:]] + [len(question)]
    texts = (question[label.end() : end].strip().partition("\n")[0] for label, end in zip(labels, ends, strict=False))
    return tuple(texts) if len(labels) > 1 else ()


def right_letters(key: AnswerKey) -> set[str]:
    """The options that count as right, or none if this is not multiple choice. A gold is a letter or a text."""
    letters = ascii_uppercase[: len(key.choices)] if key.choices else "ABCDEFGH"
    right: set[str] = set()
    for gold in key.golds:
        bare = _BARE.fullmatch(tidy(gold))
        letter = (bare[1].upper() if key.choices else bare[1]) if bare else "?"
        if letter in letters:
            right.add(letter)
            continue
        for letter, choice in zip(letters, key.choices, strict=False):
            if tidy(gold).casefold() in {tidy(form).casefold() for form in (choice, f"{letter}. {choice}")}:
                right.add(letter)
    return right


def picked_letters(statement: str, key: AnswerKey) -> set[str]:
    """The options that one sentence or value picks. More than one is a hedge."""
    text = tidy(statement)
    letters = ascii_uppercase[: len(key.choices)] if key.choices else ascii_uppercase
    bare = _BARE.fullmatch(text)
    if bare and (bare[1].upper() in letters or bare[1] not in map(tidy, key.choices)):
        return {bare[1].upper()}
    if same := _equal_options(text, key, literally=True):
        return same
    if re.fullmatch(r"[A-H](?:(?:,? (?:or|and) |, ?|/)[A-H])+", text):
        return set(re.findall("[A-H]", text))
    leading = _LEADING.match(text)
    mentions = [match for match in _MENTIONED.finditer(text) if not is_negated(text, match.start(), match.end())]
    mentioned = {next(filter(None, match.groups())) for match in mentions if not match[4] or len(mentions) > 1}
    if (
        leading
        and (leading[1] or leading[2]).upper() in letters + "ABCDEFGH"
        and not is_negated(text, 0, leading.end())
    ):
        hedged = re.search(r"(?:\bor \(?|(?<![a-zA-Z])\((?=[A-H]\)))([A-Z])\b", text[1:])
        hedged = None if hedged and is_negated(text, hedged.start() + 1, hedged.end() + 2) else hedged
        return {(leading[1] or leading[2]).upper(), *(hedged.groups() if hedged else ())}
    if mentioned:
        return mentioned
    if not key.choices or all(len(tidy(choice)) <= 1 or choice.startswith("<image") for choice in key.choices):
        named = {match[1] for match in _NAMED.finditer(text) if not is_negated(text, match.start(), match.end())}
        if named := named & set(letters) - {"I"}:
            return named
    return _by_content(text, key)


def _by_content(text: str, key: AnswerKey) -> set[str]:
    if not is_prose(read_value(text).body) and (same := _equal_options(text, key, literally=False)):
        return same
    if not any(is_prose(read_value(choice).body) for choice in key.choices):
        value = conclusion_value(text, key.question) if key.choices else None
        return _equal_options(value, key, literally=False) if value else set()
    words = f" {plain_words(text)} "
    options = {letter: plain_words(choice) for letter, choice in zip(ascii_uppercase, key.choices, strict=False)}
    if {"yes", "no"} <= set(options.values()):  # "no" inside a sentence is rarely the answer "No"
        said = yes_or_no(text, key.question)
        return {letter for letter, option in options.items() if option in (said, words.strip())}
    found = {
        letter: option
        for letter, option in options.items()
        if option and (at := words.find(f" {option} ")) >= 0 and not is_negated(words, at + 1, at + 1 + len(option))
    }
    # "quarter past" holds "quarter".
    return {
        letter for letter, option in found.items() if not any(option in other != option for other in found.values())
    }


def _equal_options(text: str, key: AnswerKey, literally: bool) -> set[str]:
    """The first option equal to `text`. Options hold near misses, so no tolerance applies."""
    for letter, choice in zip(ascii_uppercase, key.choices, strict=False):
        if tidy(choice).casefold() == text.casefold() if literally else same_answer(choice, text, AnswerKey(())):
            return {letter}
    return set()

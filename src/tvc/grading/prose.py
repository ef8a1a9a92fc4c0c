"""Reading the answer out of ordinary sentences, where a reply marks none."""

import re

from tvc.core.answers import ANSWER_MARKER
from tvc.core.sentences import split_sentences
from tvc.grading.values import DECIMAL, NUMBER_WORDS, tidy

_REACH_CHARACTERS = 1500
_LONGEST_SUBJECT = 3  # words
_SMALL_TALK = re.compile(
    r"\W*(?:sure\b|certainly\b|of course\b|okay\b|i hope|hope (?:this|that)|(?:please )?let me know|feel free"
    r"|(?:please )?note\b|if you (?:have|need|can|could)|is there anything|thanks?\b|i can help|i see the)|.*\?$|\W*$",
    re.IGNORECASE | re.DOTALL,
)
_CONCLUDES = re.compile(r"\W*(?:therefore|thus|hence|so|in (?:conclusion|summary|total))\b|所以|因此|故", re.IGNORECASE)
_LIST_ROW = re.compile(r"\(?[A-H][).] |(?:\d+[).]|[-*•]) [^=]{0,40}$|[^|]*\|[^|]*$|\|.*\|$")
_FILLERS = frozenset(["a", "an", "the", "is", "are", "was", "were", "do", "does", "did", "has", "have", "there", "of"])
_YES_OR_NO = re.compile(r"(yes|no|true|false)(?:$|[,.!:;]| - | (?:it|there|they|he|she)\b)", re.IGNORECASE)
_UNSURE = re.compile(r"\b(?:if|whether|may|might|could|unclear|cannot|or)\b", re.IGNORECASE)
_ANOTHER_QUESTION = re.compile(r"\nQuestion: ?\n?(.{0,300})")
_PLANS = re.compile(r"\b(?:we (?:need|can|must|will|first)|let(?:'s| us| me)?|given|steps?|to (?:find|solve))\b", re.I)
_DECLINES = re.compile(
    r"\b(?:(?:cannot|can't|can not|unable to|impossible to|not possible to) (?:be )?"
    r"(?:determin|answer|calculat|find|found|provide|tell|solv|see)|(?:not enough|insufficient) information)",
    re.IGNORECASE,
)
_NEGATION_BEFORE = re.compile(
    r"(?:\bnot|n't|\bn t|\bneither|\bnor|\bnever|\brather than"
    r"|\binstead of|\b(?:more|less|greater|fewer) than|\bat (?:least|most)|\bunlike"
    r"|不是|不等于|不为|大于|小于|至少|至多)(?: \w+)? ?$"
)
_NEGATION_AFTER = re.compile(r"\W{0,3}(?:(?:is|are|does|can) ?(?:not|n't)\b|(?:is|are) (?:incorrect|wrong)\b)")
_ATOM = rf"(?:\d+,\d\d(?![\d,]|\.\d)|{DECIMAL}|\\(?:frac|sqrt|pi)(?![a-z])|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})"
_OPERATOR = r"(?:[-+*/^:]|\\times|\\cdot)"
_UNIT = r"(?: ?[%°万亿]| ?(?!or\b|and\b|to\b|is\b)[a-zA-Z]+(?:\^\{?[23]\}?)?)"
_QUANTITY = re.compile(
    rf"(?<![^\W\u3400-\u9fff])(?<![\^.{{])(?:(?<![\d)] )-)?[$€£]?{_ATOM}"
    rf"(?: ?{_OPERATOR} ?{_ATOM}| ?(?=[\\{{]){_ATOM}|(?<=[a-z])\d+)*"
    rf"(?!\d|(?:st|nd|rd|th)\b|-[a-z]){_UNIT}?"
)
_STATES = re.compile(
    r"(?:=|\b(?:is|are|was|were|be|equals?|to|of|gives(?: us)?|get|leaves)|[:为是])"
    r"(?: (?:approximately|about|around))? ?$"
)
_STATES_LATER = re.compile(r"\b(?:is|are|was|were|equals?|gives|leaves|makes)\b")
_NUMBER_WORD = re.compile(
    rf"(?<!-)\b(?:{'|'.join(NUMBER_WORDS)})\b(?!(?<=one) of\b|-| (?:hundred|thousand|\w+illion|dozen))", re.IGNORECASE
)


def key_sentences(reply: str, question: str, finished: bool) -> list[str]:
    """Where an unmarked answer may stand, likeliest first: at the close, or in the opening sentence."""
    opening = [sentence for sentence in _substance(reply[:_REACH_CHARACTERS])[:1] if not _PLANS.search(sentence)]
    if not finished:  # the last sentence of a reply that was cut off is no conclusion
        return [sentence for sentence in opening if len(sentence.split()) <= 4]
    closing = _substance(reply[-_REACH_CHARACTERS:])[-3:][::-1]
    if not closing or declines(closing[0]):
        return []
    concluding = [sentence for sentence in closing if _CONCLUDES.match(sentence)][:1]
    # Some models answer first and explain afterwards. The answer is then the sentence that echoes the question.
    asked = _content_words(question)

    def likeness(sentence: str) -> int:
        return len(asked & _content_words(sentence)) + 2 * ("**" in sentence) + (3 if sentence in concluding else 0)

    return sorted(dict.fromkeys([closing[0], *concluding, *opening]), key=likeness, reverse=True)


def opening_label(reply: str) -> list[str]:
    """The first line, where it is an option's label and the reply does not go through the options one by one."""
    labelled = [line for line in reply.split("\n") if re.match(r"\W{0,3}[A-H](?:[).:]|\W*$)", line)]
    concludes = any(_CONCLUDES.match(sentence) for sentence in _substance(reply[-_REACH_CHARACTERS:])[-2:])
    return labelled if len(labelled) == 1 and reply.startswith(labelled[0]) and not concludes else []


def without_invented_questions(reply: str, question: str) -> str:
    """A model that was shown examples may answer, and then go on to set itself new questions."""
    asked = _content_words(question)
    for another in _ANOTHER_QUESTION.finditer(reply) if asked else ():
        words = _content_words(another[1])
        if len(words - asked) > len(words) / 2 and ANSWER_MARKER.search(reply, 0, another.start()):
            return reply[: another.start()]
    return reply


def _substance(text: str) -> list[str]:
    """Sentences, without small talk and, unless there is nothing else, without rows of lists and tables."""
    sentences = [sentence for sentence in split_sentences(text) if not _SMALL_TALK.match(sentence)]
    prose = [sentence for sentence in sentences if not _LIST_ROW.match(sentence)]
    return prose if len(sentences) - len(prose) > 1 else sentences


def _content_words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower()) if word not in _FILLERS}


def yes_or_no(sentence: str, question: str) -> str | None:
    """From an opening "Yes," or from a sentence that repeats the whole question, plainly or negated."""
    text = tidy(sentence)
    if opening := _YES_OR_NO.match(text):
        return opening[1].lower()
    asked = re.search(r"(?i)\b(?:is|are|do|does|did|was|were|has|have|can|will)\b[^?.:\n]{0,300}\?", question)
    if not asked or _UNSURE.search(text):
        return None
    wanted, said = _content_words(asked[0]), _content_words(text.replace("n't", " not"))
    if len(wanted) < 2 or not wanted <= said or len(said - wanted) > 4 or "not" in wanted:
        return None
    compared, stated = (_content_words(words.rpartition(" than ")[2]) for words in (asked[0], text))
    if not compared <= stated:
        return None  # the same words, but the comparison is turned round
    return "no" if (said - wanted) & {"not", "no", "never"} else "yes"


def echoing_subject(sentence: str, question: str) -> str | None:
    """Asked which fruit sold the most, "Plums sold the most." answers with the words before the question's own."""
    words, asked = sentence.removesuffix(".").split(), " ".join(re.findall(r"\w+", question.lower()))
    opening = re.search(r"\b(?:which|who|what)\b", asked)
    if not opening:
        return None
    for count in range(1, min(_LONGEST_SUBJECT, len(words) - 2) + 1):
        subject, rest = " ".join(words[:count]), " ".join(re.findall(r"\w+", " ".join(words[count:]).lower()))
        if f" {rest} " in f"{asked[opening.end() :]} ":
            return subject if _content_words(subject) - _content_words(question) else None
    return None


def declines(sentence: str) -> bool:
    return bool(_DECLINES.search(sentence))


def is_negated(text: str, start: int, end: int) -> bool:
    return bool(_NEGATION_BEFORE.search(text, max(0, start - 30), start) or _NEGATION_AFTER.match(text, end))


def conclusion_value(sentence: str, question: str) -> str | None:
    """The one quantity that a sentence states, or None if it states none or leaves a choice of several."""
    bold = [span for span in re.findall(r"\*\*(.+?)\*\*", sentence) if re.search(r"\d", span)]
    text = tidy(bold[0] if len(bold) == 1 else sentence)
    if re.search(r"= ?\S+ +(?:or|and) +\w ?=", text):
        return None
    text = re.split(
        r", (?:with|while|compared)\b|,? (?:because|since|as shown|rounded to|to the nearest|\(rounded)\b", text
    )[0]
    if not _QUANTITY.search(text):
        text = _NUMBER_WORD.sub(lambda word: NUMBER_WORDS[word[0].lower()], text)
    found = [match for match in _QUANTITY.finditer(text) if not is_negated(text, match.start(), match.end())]
    if re.search(r"\d\S{0,9}(?: or | ?或者? ?)\$?-?\d", text) or re.fullmatch(r"[^a-z]+ and [^a-z]+", text):
        return None
    if re.search(r"\d\S{0,9} to -?\d|between \$?-?\d", text) and "=" not in text:  # a range, unless it was asked about
        found = [match for match in found if _is_new(match[0], question)]
        return found[0][0] if len(found) == 1 else None
    if found and found[0].start() == 0 and "=" not in text and not _STATES_LATER.search(text):
        return found[0][0]  # "1982, with an income of $931,441"
    if len({_digits(match[0]) for match in found}) > 1:
        after_equals = [match for match in found if text[: match.start()].rstrip().endswith("=")]
        stated = [match for match in found if _STATES.search(text, max(0, match.start() - 24), match.start())]
        new = [match for match in found if _is_new(match[0], question)]
        found = (
            after_equals[-1:]
            if after_equals and after_equals[-1].start() >= stated[-1].start()
            else [match for match in stated if match in new][-1:] or (new if len(new) == 1 else stated[-1:])
        )
    return found[-1][0] if found else None


def _digits(quantity: str) -> str:
    return " ".join(re.findall(DECIMAL, quantity))


def _is_new(quantity: str, question: str) -> bool:
    return not set(re.findall(DECIMAL, quantity)) <= set(re.findall(DECIMAL, question))

"""Finding the part of a reply that it marks as its final answer. Nothing here knows the right one."""

import re
from itertools import pairwise
from typing import NamedTuple

from tvc.core.sentences import is_name, split_sentences
from tvc.core.thinking import THINK_TAG, read_thinking

MAX_ANSWER_CHARACTERS = 1000

_IS = r"(?:is|are|(?:would|should|will|must) be)\b"
_ANNOUNCEMENT = (
    r"(?<!other )(?<!wrong )(?<!incorrect )\b(?:(?:final )?answers?"
    r"|(?:correct|closest|best|right|final) (?:option|choice)s?)(?: letter| choice| option)?"
    rf"(?: to (?:the|this|your) (?:question|problem))?[*_ \"]{{0,4}}(?:[:：]|{_IS})"
    r"|\bfinal answer[*_ ]{0,4}(?=\n)|答案[是为:：]|故选|答[:：]|(?:^|\n)#### (?=[-$\d.,]+\s*\Z)"
)
# Where a final answer begins.
ANSWER_MARKER = re.compile(rf"\\boxed|<answer>|final answer|{_ANNOUNCEMENT}", re.IGNORECASE)
_ANNOUNCED = re.compile(_ANNOUNCEMENT, re.IGNORECASE)
_OVERRULING = re.compile(r"final answer|(?:^|\n)[*#]* ?answer\**:", re.IGNORECASE)
# "The answer is correct" speaks about an answer without giving one.
_REMARK = re.compile(
    r"(?:indeed |therefore )?"
    r"(?:(?:in)?correct|right|wrong|consistent|reasonable|helpful|clear|useful|as follows)\b(?! angle)"
    r"|(?:[a-z]{3,}ed|shown|given|found|written) (?:from|by|above|below|on|in|to|using|with)\b"
)
_ANSWER_TAG, _CLOSING_TAG = (re.compile(f"<{slash}(?:answer|conclusion)>", re.IGNORECASE) for slash in ("", "/"))
_UNFINISHED_BOX = re.compile(r"(?:\bis|:)[\s$\\(\[]{1,8}boxed\s{0,3}\{(?:\s*\}\W*|[^{}]*)\Z")
# All that stands between the parts of one answer, as in $\boxed{2}$ and $x = \boxed{9}$.
_BETWEEN_BOXES = re.compile(
    r"\}(?:[ $]|\\[()]|\\q?quad)*(?:[,;]|,? ?(?:\\text\{ ?)?(?:and|(or))(?: ?\})?)"
    r"(?:[ $]|\\[(), ]|\\q?quad)*(?:\w(?:_\w)? ?= ?)?\\boxed\{"
)
_BRACES = re.compile(r"\\(?:boxed|fbox)\s{0,3}\{|\\.|[{}]")
_END_TOKENS = re.compile(r"</s>|<\|(?:im_end|endoftext|eot_id|begin_of_box|end_of_box)\|>|<end_of_(?:utterance|turn)>")


class Statement(NamedTuple):
    text: str
    marked: bool  # if not, `text` is the whole reply


def final_statement(reply: str) -> Statement:
    """Answer tags, else the last box, else the last "the answer is". Thinking that never ended gives nothing."""
    reasoning, text, is_open = read_thinking(_END_TOKENS.sub("", reply.replace("\r\n", "\n")))
    if reasoning and not text.strip():  # some models close the span late, or close only their answer tags
        statement = final_statement(THINK_TAG.sub("", reasoning))
        return (
            statement if statement.marked and (not is_open or reasoning.endswith("</answer>")) else Statement("", False)
        )
    *tagged, text = _ANSWER_TAG.split(text)
    text = _CLOSING_TAG.split(text)[0] if tagged else text
    boxed, box_end = _last_boxes(text)
    if boxed and _UNFINISHED_BOX.search(text, box_end):  # it took the answer back
        return Statement("", False)
    if boxed and not _OVERRULING.search(text, box_end):
        return Statement(boxed, True)
    if answer := _last_announced(text[box_end:]) or boxed:
        return Statement(answer, True)
    return Statement(text.strip(), bool(tagged) and len(split_sentences(text)) == 1)


def extract_answer(reply: str) -> str:
    return final_statement(reply).text.removesuffix(".").removesuffix("。")


def _last_boxes(text: str) -> tuple[str, int]:
    """The content of the last box whose braces close, after that of any listed with it; and where it ends."""
    opened: list[int | None] = []
    boxes = [(0, 0)]
    for match in _BRACES.finditer(text) if "box" in text else ():
        if match[0] == "}":
            start = opened.pop() if opened else None
            if start is not None and start > boxes[-1][0] and text[start : match.start()][:40].strip(" ."):
                boxes.append((start, match.start()))
        elif match[0] == "{":
            opened.append(None)
        elif len(match[0]) > 2:
            opened.append(match.end())
    listed = text[slice(*boxes[-1])].strip()
    for later, earlier in pairwise(boxes[:0:-1]):
        if not (between := _BETWEEN_BOXES.fullmatch(text, earlier[1], later[0])):
            break
        if (part := text[slice(*earlier)].strip()) != listed:
            listed = f"{part}{' or ' if between[1] else ', '}{listed}"
    return listed, boxes[-1][1]


def _last_announced(text: str) -> str:
    for marker in reversed(list(_ANNOUNCED.finditer(text))):
        following = text[marker.end() : marker.end() + MAX_ANSWER_CHARACTERS].lstrip(" \n\t:：*_")
        if quoted := re.match(r'"([^"\n]+)"\s*[,}]', following):  # a field of JSON
            return quoted[1]
        line = (
            following.partition("\n")[0].replace("**", "").strip().removesuffix("}" if marker[0][-2:] == '":' else "")
        )
        sentences = [line] if line and is_name(line) else split_sentences(following)
        if not sentences or _REMARK.match(sentences[0]):
            continue
        on_a_new_line = "\n" in text[marker.end() : marker.end() + 4]
        if on_a_new_line and len(sentences) > 1 and len(re.findall(r"\b[a-z]{2,}\b", sentences[0])) > 3:
            continue  # a heading over the working
        return line if marker[0][-2:] == '":' else sentences[0].replace("**", "").strip()
    return ""

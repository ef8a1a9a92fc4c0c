"""Where a sentence ends, in text that holds mathematics, lists and code."""

import re

_CLOSERS = r"[\"'”’)\]*_]*"
_STOP = re.compile(rf"[.!?]{_CLOSERS}\Z")
_NOT_A_STOP = re.compile(
    r"(?:(?:^|\n)[\s*#>-]*(?:step )?(?:\d{1,2}|[a-z]|[ivx]+)\."  # a list number
    r"|\b(?:e\.g|i\.e|vs|cf|fig|eq|approx|st|mt|jr|mr|mrs|ms|dr|u\.s|u\.k)\.)[*_]*\Z",
    re.IGNORECASE,
)
_STOP_WITHOUT_SPACE = re.compile(rf"(?:[。！？]{_CLOSERS}|[^\s:,;：，=+-][ \t]*\n\s*)\Z")
_ANNOUNCEMENT = re.compile(r"[:：][*_]*\s*\Z")
_POSSIBLE_END = re.compile(rf"[.!?]{_CLOSERS}(?=\s)|[。！？]{_CLOSERS}|\n+")
_MAX_SENTENCE_CHARACTERS = 1000
_BLOCK_EDGE = re.compile(r"```|\$\$|\\\\|\\[\[\]()]|\\(?:begin|end)\{")
_CLOSED_FORMULA = re.compile(r"\\\$|\$[^$]*\$")
_OPEN_FORMULA = re.compile(r"\$(?!\d[\d.,]*+(?![\w^+=\\]))")  # and no price
_BLOCK_CLOSER = {"```": "```", "$$": "$$", "\\[": "\\]", "\\(": "\\)", "\\begin{": "\\end{"}


def ends_sentence(text: str, following: str) -> bool:
    """Whether a sentence ends between `text` and `following`. "3." is only an end if no digit comes next."""
    reach = max(0, len(text) - 24)
    if _STOP_WITHOUT_SPACE.search(text, reach):
        ended = not _ANNOUNCEMENT.search(text, reach)
    else:
        ended = following[:1].isspace() and bool(_STOP.search(text, reach)) and not _NOT_A_STOP.search(text, reach)
    return ended and not open_block(text)


def open_block(text: str) -> str:
    """What opened the formula or the code in which the text ends, if it does."""
    opener = ""
    for edge in _BLOCK_EDGE.findall(text):
        if not opener:
            opener = edge if edge in _BLOCK_CLOSER else ""
        elif edge == _BLOCK_CLOSER[opener]:
            opener = ""
    return opener


def between_sentences(text: str, following: str) -> bool:
    """Where a look may fall, in training data and in a live reply: after a sentence, and inside no markup."""
    if not ends_sentence(text, following):
        return False
    paragraph, line = text.rpartition("\n\n")[2], text[text.rfind("\n", 0, len(text.rstrip())) + 1 :].strip()
    return not (
        _OPEN_FORMULA.search(_CLOSED_FORMULA.sub("", paragraph))
        or line.count("**") % 2
        or line.count("`") % 2 > line.count("```")
        or line.count("(") > line.count(")")
        or line.startswith(("|", "#"))
        or re.fullmatch(r"\W*\*\*[^*]*\*\*\W*", line)  # a heading belongs with what follows it
    )


def split_sentences(text: str) -> list[str]:
    sentences, start = [], 0
    for candidate in _POSSIBLE_END.finditer(text):
        end = candidate.end()
        # An unclosed formula must not swallow the rest of a long text.
        if end - start > _MAX_SENTENCE_CHARACTERS or ends_sentence(text[start:end], text[end : end + 1]):
            sentences.append(text[start:end].strip())
            start = end
    return [sentence for sentence in [*sentences, text[start:].strip()] if sentence]


def is_name(text: str) -> bool:
    """A few capitalised words on one line, whose full stops end no sentence: "John F. Kennedy", "Acme Inc. Ltd"."""
    words = text.split(" ")
    return len(words) <= 8 and "\n" not in text and all(word[:1].isupper() or word in ("of", "&") for word in words)

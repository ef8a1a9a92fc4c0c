"""The filters, in order. An example is kept, or dropped for the first reason that applies."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tvc.core.answers import extract_answer
from tvc.core.errors import InputError
from tvc.core.images import Picture
from tvc.core.loops import text_loops
from tvc.core.thinking import read_thinking
from tvc.curate.editing import look_offsets, prune_reflections
from tvc.curate.options import CurateOptions
from tvc.curate.overlap import Overlap
from tvc.data.checking import Checked, with_pictures
from tvc.data.examples import BadExample, Example, Revisit
from tvc.data.image_cells import as_cell
from tvc.grading.rules import grade
from tvc.models.chat import Chat
from tvc.runs.chains import Lengths


@dataclass(frozen=True)
class Outcome:
    id: str
    example: Example | None = None
    reason: str | None = None  # why it was dropped
    detail: str = ""
    tokens: int | None = None
    digests: tuple[str, ...] = ()  # of its images' pixels
    pruned: bool = False


class Funnel:
    def __init__(self, chat: Chat, lengths: Lengths, plan: CurateOptions) -> None:
        self._chat, self._lengths, self._plan = chat, lengths, plan
        self._overlap = Overlap(plan.exclude)
        self._seen: set[bytes] = set()

    def windows(self, rows: Iterable[tuple[str, Example | BadExample]]) -> Iterator[list[Outcome]]:
        for window in with_pictures(rows):
            counts = self._count_tokens([each.example for each in window])
            yield [self._sift(each, tokens) for each, tokens in zip(window, counts, strict=True)]

    def _count_tokens(self, examples: list[Example | BadExample]) -> list[int]:
        most = self._chat.longest_token * (self._lengths.max_tokens + 1)  # more is too long whatever it holds
        return self._chat.count_tokens([each.response[:most] if isinstance(each, Example) else "" for each in examples])

    def _sift(self, checked: Checked, tokens: int) -> Outcome:
        name, example, pictures, has_documents = checked
        if isinstance(example, BadExample):
            return Outcome(name, reason=example.reason, detail=str(example))
        if example.names_places:
            return Outcome(
                name, reason="unsupported", detail=f"Trace {name} has a look at a box; train on it as it is."
            )
        if isinstance(pictures, InputError):
            return Outcome(name, reason="bad_image", detail=f"Trace {name}: {pictures}")
        digests = tuple(picture.digest for picture in pictures)
        pruned = (
            prune_reflections(example.response, self._plan.max_reflections)
            if tokens <= 2 * self._lengths.max_tokens
            else None
        )
        if pruned and pruned[1] and extract_answer(pruned[0]) == extract_answer(example.response):
            example = _with_pruned_text(example, *pruned)
            (tokens,) = self._count_tokens([example])
        within_cap = pruned is not None and pruned[0] == example.response
        if reason := self._fault(example, tokens, pictures, within_cap):
            return Outcome(name, reason=reason, tokens=tokens)
        if has_documents:  # a captioner, and a trainer that reads ShareGPT, take one picture a file
            example = replace(example, images=tuple(as_cell(picture.pixels()) for picture in pictures))
        if example.images and not example.looks:
            offsets = look_offsets(example.response, self._plan.looks)
            example = replace(example, looks=tuple(Revisit(offset, example.caption) for offset in offsets))
        if self._plan.captioner == "none":
            example = replace(example, looks=tuple(replace(look, caption="") for look in example.looks))
        return Outcome(name, example, tokens=tokens, digests=digests, pruned=bool(pruned and pruned[1]))

    def _fault(self, example: Example, tokens: int, pictures: tuple[Picture, ...], within_cap: bool) -> str | None:
        response, digests = example.response, [picture.digest for picture in pictures]
        if text_loops(response):
            return "loop"
        if not example.finished or read_thinking(response).is_open:
            return "truncated"
        if fault := self._lengths.fault(tokens) or (None if response.strip() else "too_short"):
            return fault
        if not within_cap:
            return "too_many_reflections"
        if example.key.golds and not example.verified and not self._plan.keep_wrong:
            verdict = grade(response, example.key.strict())
            if verdict.score < 1:
                return "wrong_answer" if verdict.status == "rules" else "undecided"
        if self._overlap.includes(example.question, pictures):
            return "overlap"
        content = repr((example.history, example.question.split(), digests)) + " ".join(response.split())
        identity = hashlib.blake2b(content.encode(), digest_size=12).digest()
        if identity in self._seen:
            return "duplicate"
        self._seen.add(identity)
        return None


def _with_pruned_text(example: Example, text: str, spans: list[tuple[int, int]]) -> Example:
    def moved(offset: int) -> int:
        return offset - sum(min(end, offset) - start for start, end in spans if start < offset)

    return replace(
        example,
        response=text,
        looks=tuple(replace(each, text_offset=moved(each.text_offset)) for each in example.looks),
    )

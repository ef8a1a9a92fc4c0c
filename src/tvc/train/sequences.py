"""An example as sequences to train on. Each reply is learnt in the very context in which a model would write it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np

from tvc.core.answers import ANSWER_MARKER
from tvc.core.calls import place_at_end, place_text
from tvc.core.context import Context, LookView, Tokens
from tvc.core.errors import InputError
from tvc.core.images import WHOLE, Picture
from tvc.core.problem import Problem
from tvc.core.prompts import unworded
from tvc.core.sentences import split_sentences
from tvc.core.thinking import CLOSE_THINKING, end_of_thinking, without_opening_tag
from tvc.core.trace import Segment, Trace
from tvc.data.examples import Example
from tvc.models.family import Family
from tvc.models.flat import flatten
from tvc.models.renderer import Renderer
from tvc.options import Options
from tvc.policy import Policy
from tvc.policy.triggers import Box
from tvc.train.trainable import TrainingSequence

# So many times the digits of a place count. One or two of them decide where the model looks, and beside a whole
# reply's loss they were not learnt.
_PLACE_WEIGHT = 6
# A last sentence that asks for the image.
_OWN_BRIDGE = re.compile(r"(?:^|(?<=[.!?])\s|\n)[^.!?\n]{0,120}\b(?:image|picture|figure)\b[^.!?\n]{0,60}[.!:]?\s*\Z")


def sequences(
    family: Family, example: Example, pictures: tuple[Picture, ...], options: Options, policy: Policy
) -> list[TrainingSequence]:
    """Segments share a sequence for as long as each one's context only extends the last. A move starts a new one."""
    found: list[TrainingSequence] = []
    previous = None
    for context, segment in _segments(family, example, pictures, options, policy):
        keys = flatten(context, family).content_ids
        extends = previous is not None and np.array_equal(keys[: len(previous)], previous)
        earlier = found.pop().targets if extends else ()
        written = range(len(keys) - len(segment.ids), len(keys))
        digits = [written[index : index + 1] for index in _digits_of_place(family, segment)]
        found.append(TrainingSequence(context, len(keys), (*earlier, written, *digits * (_PLACE_WEIGHT - 1))))
        previous = keys
    return found


def as_trace(renderer: Renderer, example: Example, policy: Policy) -> Trace:
    """The trace of a model that wrote the response, and called for each look by writing the bridge."""
    chat, trace = renderer.family.chat, Trace()
    if any((look.image or 0) >= len(renderer.pictures) for look in example.looks if look.box):
        raise InputError("A look names a page that the images do not have; count pages from 0.")
    if policy.place == "prompt" and any(look.text_offset for look in example.looks):
        raise InputError("place=prompt starts a reply again, but here a look follows some text; use place=append.")
    texts = _between_looks(
        _within_thinking(example) if renderer.opens_thinking else example, policy if renderer.pictures else Policy()
    )
    for index, text in enumerate(texts):
        text = chat.around_reply[0] + text if not index or policy.place == "prompt" else text
        if index:
            text = " " * (policy.after == "question") + text
            views = policy.views(renderer.scene(trace))
            trace = trace.then(renderer.look(policy, trace, policy.when[0], views))
        ending = _ending(renderer.family) if index == len(texts) - 1 else ()
        trace = trace.then(Segment(text, chat.encode(chat.escape_reply(text)) + ending))
    return trace


def _segments(
    family: Family, example: Example, pictures: tuple[Picture, ...], options: Options, policy: Policy
) -> Iterator[tuple[Context, Segment]]:
    """Each segment, with the context that it ends, for earlier replies too."""
    history = example.history
    exchanges = [
        (
            Example(
                "",
                history[at].text,
                (),
                reply.text,
                example.key,
                history=history[:at],
                image_offsets=history[at].image_offsets,
            ),
            at + 1,
        )
        for at, reply in enumerate(history[1:])
        if (history[at].role, reply.role) == ("user", "assistant") and reply.learnt
    ]
    for exchange, turns in (*exchanges, (example, None)):
        shown = pictures[: sum(turn.images for turn in history[:turns])] if turns else pictures
        question = unworded(exchange.question, options.prompt)
        offsets = [max(0, offset - exchange.question.find(question)) for offset in exchange.image_offsets]
        renderer = Renderer(family, Problem(question, shown, exchange.history, offsets), options)
        parts = as_trace(renderer, exchange, policy).parts
        for index, part in enumerate(parts):
            if isinstance(part, Segment):
                yield renderer.context(Trace(parts[: index + 1])), part


def _digits_of_place(family: Family, segment: Segment) -> list[int]:
    """The tokens in which a segment ends by naming a page and a box."""
    if not place_at_end(segment.text):
        return []
    backwards = ((index, family.chat.decode([token])) for index, token in reversed(list(enumerate(segment.ids))))
    return [index for index, text in takewhile(lambda each: "[" not in each[1], backwards) if text.strip().isdigit()]


def _between_looks(example: Example, policy: Policy) -> list[str]:
    """Each text but the last ends with the bridge, and each but the first begins with the caption."""
    texts, text, start = [], "", 0
    for look in example.looks:
        text, start = text + example.response[start : look.text_offset], look.text_offset
        if not policy.can_look:
            text = _OWN_BRIDGE.sub("", text) if look.bridge == "" else text
            continue
        said = text + (f"\n{look.bridge}" if look.bridge else "")
        bridge = policy.bridge_text
        said = said.rstrip() if said.rstrip().endswith(bridge) else f"{said}\n{bridge}"
        texts.append(said + place_text(LookView(look.image or 0, look.box or WHOLE)) * (Box() in policy.when))
        text = f"\n{look.caption}" if look.caption else ""
    return [*texts, text + example.response[start:]]


def _within_thinking(example: Example) -> Example:
    """The prompt has opened the span. A response without one thinks up to the sentence that gives its answer."""
    response, looks = example.response, example.looks
    if end_of_thinking(response) is not None:
        cut = len(response) - len(without_opening_tag(response))
        moved = tuple(replace(look, text_offset=max(0, look.text_offset - cut)) for look in looks)
        return replace(example, response=response[cut:], looks=moved)
    start = looks[-1].text_offset if looks else 0
    before, rest = response[:start], response[start:]
    sentences = split_sentences(rest) or [""]
    answer = next((each for each in reversed(sentences) if ANSWER_MARKER.search(each)), sentences[-1])
    at = rest.rindex(answer)
    return replace(example, response=f"{before}{rest[:at].rstrip()}{CLOSE_THINKING}{rest[at:]}")


def _ending(family: Family) -> Tokens:
    _, after = family.chat.around_reply
    for index, token in enumerate(after):
        if token in family.stop_ids:
            return after[: index + 1]
    raise InputError(f"The chat template of {family.checkpoint.name!r} never ends a reply; restore the model's own.")

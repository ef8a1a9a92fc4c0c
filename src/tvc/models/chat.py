"""A checkpoint's tokenizer and chat template, used so that text never turns into a control token."""

import re
import uuid
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, ProcessorMixin

from tvc.core.context import Tokens
from tvc.core.errors import InputError, first_line
from tvc.core.problem import Turn
from tvc.core.thinking import THINK_CLOSE, THINK_OPEN, THINK_TAG
from tvc.options import Switch

# Put inside look-alikes of control tokens while a template is rendered, and taken out again before encoding.
_GUARD = f"\ufdd0{uuid.uuid4().hex}"
_THOUGHT = uuid.uuid4().hex
_PRINTED_PARTS = "[{'type': 'text'"
_ASKED = (Turn("user", "?"),)
# Some vocabularies hold these as added tokens, and mean nothing more by them.
_HTML_TAG = re.compile(r"</?(?:table|caption|t[rhd]|thead|tbody|tfoot|h[1-6]|[bius]|em|strong|su[bp]|code|blockquote)>")

Message = dict[str, Any]


def _any_of(tokens: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


def _with_plain_text(message: Message) -> Message:
    texts = [part.get("text") for part in message["content"]]
    return message if None in texts else message | {"content": "".join(texts)}


def _replaced(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


class Chat:
    """Markup is a string whose control tokens count as such. Only `escape` makes text safe to put in it."""

    def __init__(self, folder: Path, think_tags: tuple[str, str] = (THINK_OPEN, THINK_CLOSE)) -> None:
        """`think_tags` are the model's own. Everywhere outside this class they are the usual ones."""
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        processor_settings, _ = ProcessorMixin.get_processor_dict(folder)
        self._template = processor_settings.get("chat_template") or self.tokenizer.chat_template
        if not self._template:
            raise InputError(f"The model in {str(folder)!r} has no chat template; use an instruction-tuned one.")
        self.thinking: Switch = "auto"
        self._adds_tag = False  # for a model that would open its thinking by itself
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # The same tokenizer without its added tokens, which `encode` deals with itself.
        self._plain = Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if component := getattr(self._backend, stage):
                setattr(self._plain, stage, component)
        added = self._backend.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        self._added = re.compile(f"({_any_of(list(self._added_ids))})")
        # Some vocabularies make think tags special. They must stay in the text, where they are parsed.
        self._own_tags = dict(zip((THINK_OPEN, THINK_CLOSE), think_tags, strict=True))
        self._usual_tags = {own.partition(">")[0] + ">": usual for usual, own in self._own_tags.items()}
        self.control_tokens = [
            each.content for each in added.values() if each.special and each.content not in self._usual_tags
        ]
        self.control_ids = frozenset(map(self._added_ids.__getitem__, self.control_tokens))
        tags = [token for token in self._added_ids if token[0] == "<" and not _HTML_TAG.fullmatch(token)]
        controls = [*self.control_tokens, *tags, *self._own_tags]
        self._control_start = re.compile(f"(?={_any_of(controls)})(.)", re.DOTALL)

    def escape(self, text: str) -> str:
        return self._control_start.sub(rf"\1{_GUARD}", text)

    def encode(self, markup: str) -> Tokens:
        ids: list[int] = []
        for index, span in enumerate(self._added.split(_replaced(markup, self._own_tags))):
            if index % 2:
                ids.append(self._added_ids[span])
            elif span:
                ids += self._plain.encode_batch_fast([span.replace(_GUARD, "")])[0].ids  # lets other threads run
        return tuple(ids)

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    def count_tokens(self, texts: list[str]) -> list[int]:
        """On every core, and without holding the interpreter."""
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        kept = [token for before, token in pairwise([-1, *ids]) if not self._is_markup(before, token)]
        text = self._backend.decode(kept, False)
        return _replaced(text, self._usual_tags)

    def decoder(self) -> Callable[[int], str]:
        """Maps each token to the text that it completes, which is empty in the middle of a character."""
        stream, last = DecodeStream(skip_special_tokens=False), -1

        def step(token: int) -> str:
            nonlocal stream, last
            before, last = last, token
            if self._is_markup(before, token):
                return ""
            try:
                return stream.step(self._backend, token) or ""
            except Exception:  # with byte tokens, a broken character can spoil the one already given out
                stream = DecodeStream(skip_special_tokens=False)
                return stream.step(self._backend, token) or ""

        return lambda token: _replaced(step(token), self._usual_tags)

    def _is_markup(self, before: int, token: int) -> bool:
        return token in self.control_ids or (before, token) == self._tag_and_word

    @cached_property
    def _tag_and_word(self) -> Tokens:
        """Where the opening tag is a token and then a word, as in `<|channel>thought`."""
        return self.encode(THINK_OPEN) if self._own_tags[THINK_OPEN] not in self._usual_tags else ()

    def escape_reply(self, text: str) -> str:
        """A reply to learn from. Its think tags are the tokens that the model should write; the rest is text."""
        return "".join(span if index % 2 else self.escape(span) for index, span in enumerate(THINK_TAG.split(text)))

    def opening(self, turns: Sequence[Turn], tools: Sequence[Message] = ()) -> str:
        """Markup up to the assistant's first word."""
        markup = self._render(turns, tools)
        if tools and markup == self._render(turns):
            raise InputError("This model's chat template offers no tools; use --policy zoom.")
        return markup

    def choose_thinking(self, thinking: Switch, may_add_tag: bool = True) -> None:
        """Call this before anything else is rendered."""
        self.thinking = thinking
        if thinking == "on" and may_add_tag and self._usual_tags.keys() <= self._added_ids.keys():
            self._adds_tag = not self._ends_thinking(self._render(_ASKED))
        if thinking != "auto" and self.opens_thinking != (thinking == "on"):
            raise InputError(f"This model's chat template cannot turn thinking {thinking}; leave out --thinking.")

    def switched(self, thinking: Switch) -> "Chat":
        """Only by the template's own switch, since a client may ask any model to think."""
        other = copy(self)
        for rendered in ("opens_thinking", "around_reply"):
            vars(other).pop(rendered, None)
        other._adds_tag, renderings = False, set()
        for each in ("on", "off"):
            other.thinking = each
            renderings.add(other._render(_ASKED))
        other.choose_thinking(thinking, may_add_tag=len(renderings) > 1)
        return other

    @cached_property
    def opens_thinking(self) -> bool:
        return self._ends_thinking(self.opening(_ASKED))

    def _ends_thinking(self, markup: str) -> bool:
        return markup.rstrip().endswith((THINK_OPEN, self._own_tags[THINK_OPEN]))

    @cached_property
    def around_reply(self) -> tuple[str, Tokens]:
        """The white space with which the template begins a reply, and the tokens that follow one."""
        before, _, after = self._render([*_ASKED, Turn("assistant", _THOUGHT), *_ASKED]).partition(_THOUGHT)
        lead = before.removeprefix(self._render(_ASKED))
        return lead if lead.isspace() else "", self.encode(after)

    def next_turn(self, text: str, images: int) -> str:
        """Markup that ends the assistant's turn, adds a user turn and opens the next reply.

        A template would trim and rewrite a real thought, so it is shown a stand-in.
        """
        earlier = [*_ASKED, Turn("assistant", _THOUGHT)]
        return self._render([*earlier, Turn("user", text, images, (len(text),) * images)]).partition(_THOUGHT)[2]

    def _message(self, turn: Turn) -> Message:
        content: list[Message] = []
        for index, span in enumerate(turn.around_images()):
            content += [{"type": "image"}] if index else []
            content += [{"type": "text", "text": self.escape(span)}] if span else []
        return {"role": turn.role, "content": content if turn.text else [*content, {"type": "text", "text": ""}]}

    def _render(self, turns: Sequence[Turn], tools: Sequence[Message] = ()) -> str:
        messages = list(map(self._message, turns))
        switch: Message = {} if self.thinking == "auto" else {"enable_thinking": self.thinking == "on"}
        switch |= {"tools": list(tools)} if tools else {}
        render = partial(
            self.tokenizer.apply_chat_template, chat_template=self._template, tokenize=False, add_generation_prompt=True
        )
        try:
            markup = render(messages, **switch)
            # Some templates take parts from a user only, and would print another role's list as it is.
            if markup.count(_PRINTED_PARTS) > sum(turn.text.count(_PRINTED_PARTS) for turn in turns):
                markup = render(list(map(_with_plain_text, messages)), **switch)
            return markup + f"{THINK_OPEN}\n" * self._adds_tag
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses these turns: {first_line(error)}.") from error

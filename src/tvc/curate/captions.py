"""The description that follows a look, written once for each image and kept in the run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from more_itertools import chunked

from tvc.core.images import load_picture
from tvc.core.sentences import split_sentences
from tvc.core.storage import Journal
from tvc.core.thinking import read_thinking
from tvc.curate.options import CurateOptions
from tvc.engine.remote.endpoint import Endpoint
from tvc.engine.remote.uploads import message
from tvc.options import ModelOptions

_REQUEST = "Describe the image in detail, with every label and number in it. Do not solve anything."
_MAX_TOKENS = 256
_MAX_TOKENS_WITH_THINKING = 4096


class Captioner:
    def __init__(self, plan: CurateOptions, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._endpoint: Endpoint | None = None
        self._unusable: str | None = None
        if plan.captioner_model:
            self._endpoint = Endpoint("captioner", str(plan.captioner), plan.captioner_model)
            self._name = plan.captioner_model
        else:
            from tvc.inference.model import Model

            self._model = Model(ModelOptions(model=plan.captioner))
            self._name = f"{self._model.family.checkpoint.identity()} {plan.max_image_tokens}"
        self._offsets = {record["image"]: at for at, record in journal if record["captioner"] == self._name}

    @property
    def failure(self) -> str | None:
        return (self._endpoint.failure if self._endpoint else None) or self._unusable

    def write_missing(self, images: dict[str, Path | bytes]) -> None:
        """`images` are by the digest of their pixels."""
        missing = [(digest, source) for digest, source in images.items() if digest not in self._offsets]
        if self._endpoint:
            self._endpoint.has_answered |= bool(self._offsets)
            self._endpoint.each(self._ask_server, missing, self._plan.concurrency)
            return
        for batch in chunked(missing, 64):
            options: dict[str, Any] = {"max_new_tokens": _MAX_TOKENS, "max_image_tokens": self._plan.max_image_tokens}
            traces = self._model.ask_many([(source, _REQUEST) for _, source in batch], policy="none", **options)
            for (digest, _), trace in zip(batch, traces, strict=True):
                self._store(digest, trace.text, trace.finish_reason)

    def caption(self, digests: Sequence[str]) -> str | None:
        """None while the captioner has not answered for every image."""
        if not all(digest in self._offsets for digest in digests):
            return None
        return "\n".join(self._journal.read(self._offsets[digest])["caption"] for digest in digests).strip()

    def _ask_server(self, image: tuple[str, Path | bytes]) -> None:
        assert self._endpoint
        request = message("user", [load_picture(image[1]), _REQUEST])
        if reply := self._endpoint.complete(
            [request], stream=True, temperature=0, max_tokens=_MAX_TOKENS_WITH_THINKING
        ):
            self._store(image[0], reply.text, reply.finish_reason)

    def _store(self, digest: str, text: str, finish_reason: str) -> None:
        caption = read_thinking(text).content.strip()
        if finish_reason != "stop":  # its whole sentences, each once
            caption = " ".join(dict.fromkeys(split_sentences(caption)[:-1]))
        if not caption:
            self._unusable = "a reply held no caption"
            return
        self._offsets[digest] = self._journal.append({"image": digest, "captioner": self._name, "caption": caption})

"""A model that another server runs. What that server cannot do exactly is refused."""

import sys
from functools import partial
from typing import Any

from tvc.core.errors import InputError
from tvc.engine.remote.chat import chat
from tvc.engine.remote.engine import DEFAULT_MAX_BATCH, RemoteEngine, Route
from tvc.engine.remote.server import Server
from tvc.engine.remote.sglang import sglang
from tvc.engine.remote.vllm import Vllm
from tvc.inference.model import Model
from tvc.inference.remote_renderers import FeaturesRenderer, MessagesRenderer, ShrinkingRenderer, VllmRenderer
from tvc.models.checkpoint import find_checkpoint
from tvc.models.family import Family, open_family
from tvc.options import ModelOptions
from tvc.policy import parse_policy

_CHAT_AUTO = "when=bridge,place=turn,pool=1"


class _OnlyMessages(Exception):
    """The message says why this server cannot continue a reply."""


class RemoteModel(Model):
    def __init__(self, options: ModelOptions, begun_on: str = "") -> None:
        """A run that was `begun_on` a kind of server uses no more of this one than it did then."""
        self.options, self.name = options, str(options.model)
        self._server = server = Server(str(options.base_url), self.name)
        self._kind, only_messages = str(server.card.get("owned_by")), None
        try:
            family, route = self._token_route(begun_on)
        except _OnlyMessages as why:
            route, only_messages, length = partial(chat, server), str(why), sys.maxsize  # only it can tell what fits
            self._kind, self._renderer_class = "chat", MessagesRenderer
            self.trained, self.opens_thinking, self.auto = None, False, parse_policy(_CHAT_AUTO)
        else:
            length = server.card.get("max_model_len") or family.context_length
            self._take_on(family)
        self.engine = RemoteEngine(route, server.explain, length, options.max_batch or DEFAULT_MAX_BATCH, only_messages)
        self.capabilities = self.engine.capabilities
        if options.thinking != "auto":
            self.capabilities.check_continues("--thinking")

    @property
    def identity(self) -> dict[str, Any]:
        """Not the URL: the same model may come back on another port."""
        return {"model": self.name, "device": f"server ({self._kind})", "thinking": self.options.thinking}

    def as_it_was(self, server: str) -> Model:
        return self if server == self.identity["device"] else RemoteModel(self.options, server)

    @property
    def context_length(self) -> int | None:
        return self._server.card.get("max_model_len") if self._kind == "chat" else self.engine.context_length

    def usual_look(self, prompt: str | None = None) -> str:
        return "when=answer,place=turn,pool=1" if self._kind == "chat" else super().usual_look(prompt)

    def warm_up(self) -> None:
        """A hosted API would charge for it."""

    def _token_route(self, begun_on: str) -> tuple[Family, Route]:
        """For a server that takes token ids."""
        if begun_on == "server (chat)":
            raise _OnlyMessages("this run was begun with whole messages; name a new --out folder")
        if self._kind not in ("vllm", "sglang"):
            raise _OnlyMessages("this one takes only whole messages; vLLM and SGLang can")
        family = self._open_family()
        if self._kind == "sglang":
            self._renderer_class = ShrinkingRenderer
            return family, partial(sglang, self._server, family)
        if not (vllm := Vllm(self._server, family)).continues:
            raise _OnlyMessages(
                "this vLLM's chat template changes a half-written one; start it with --enable-scale-out"
            )
        vllm.takes_features &= begun_on != "server (vllm)"
        self._renderer_class = FeaturesRenderer if vllm.takes_features else VllmRenderer
        self._kind += ", with features" * vllm.takes_features
        return family, vllm

    def _open_family(self) -> Family:
        """By the path that the server loaded, or else by the name that it serves."""
        for name in (self._server.card.get("root") or self.name, self.name):
            try:
                return open_family(find_checkpoint(name, runs_here=False), self.options.thinking)
            except InputError as error:
                cause = str(error).rstrip(".")
        raise _OnlyMessages(f"that takes the model's tokenizer here ({cause})")

"""A model that another server runs. What that server cannot do exactly is refused."""

from functools import cached_property, partial
from typing import Any

from tvc.core.errors import InputError
from tvc.core.problem import Problem
from tvc.engine.remote import tokens
from tvc.engine.remote.chat import PlainFamily, chat
from tvc.engine.remote.engine import DEFAULT_MAX_BATCH, RemoteEngine
from tvc.engine.remote.server import Server
from tvc.inference.model import Model
from tvc.inference.remote_renderers import MessagesRenderer, ShrinkingRenderer
from tvc.models.checkpoint import find_checkpoint
from tvc.models.family import Family, open_family
from tvc.models.renderer import Renderer
from tvc.options import ModelOptions, Options
from tvc.policy import Policy, parse_policy
from tvc.policy.triggers import Every

_CHAT_AUTO = "when=bridge,place=turn,pool=1"


class RemoteModel(Model):
    observes = False

    def __init__(self, options: ModelOptions) -> None:
        self.options, self.name = options, str(options.model)
        self._server = Server(str(options.base_url), self.name)
        self._kind = self._server.card.get("owned_by")
        try:
            self.family = self._token_family()
        except InputError as error:
            plain: Any = PlainFamily()
            self.family, self._kind, self._why_chat = plain, "chat", str(error).rstrip(".")
            self.auto = parse_policy(_CHAT_AUTO)
            if options.thinking != "auto":
                self.check_continues("--thinking")
        else:
            self.auto = self.family.trained.policy if self.family.trained else None

    @cached_property
    def engine(self) -> RemoteEngine:
        server, max_batch = self._server, self.options.max_batch or DEFAULT_MAX_BATCH
        if self._kind == "chat":
            return RemoteEngine(partial(chat, server), server.explain, self.family.context_length, max_batch)
        route = partial(tokens.vllm if self._kind == "vllm" else tokens.sglang, server, self.family)
        return RemoteEngine(
            route, server.explain, server.card.get("max_model_len") or self.family.context_length, max_batch
        )

    @property
    def identity(self) -> dict[str, Any]:
        """Not the URL: the same model may come back on another port."""
        return {"model": self.name, "device": f"server ({self._kind})", "thinking": self.options.thinking}

    @property
    def context_length(self) -> int | None:
        return self._server.card.get("max_model_len") if self._kind == "chat" else self.engine.context_length

    @property
    def usual_look(self) -> str:
        return "when=answer,place=turn,pool=1" if self._kind == "chat" else super().usual_look

    def warm_up(self) -> None:
        """A hosted API would charge for it."""

    def check_continues(self, purpose: str) -> None:
        if self._kind == "chat":
            raise InputError(f"{purpose} needs a server that continues a reply, but {self._why_chat}.")

    def check(self, policy: Policy) -> Policy:
        if not policy.can_look:
            return policy
        if policy.place != "turn":
            self.check_continues(f"place={policy.place} (unlike place=turn)")
        for trigger in policy.when:
            if trigger.signals:
                raise InputError(
                    f"when={trigger} watches the model from inside; run it locally, or use another trigger."
                )
            if isinstance(trigger, Every) or trigger.needs_draft:
                self.check_continues(f"Counting tokens for when={trigger}")
        if policy.select:
            raise InputError(f"select={policy.select} needs the image's features; run the model locally, or use pool.")
        return policy

    def settle(self, keywords: dict[str, Any]) -> Options:
        options = super().settle(keywords)
        if options.prompt == "describe" or options.max_thinking_tokens:
            self.check_continues("Cueing an answer (--prompt describe, --max-thinking-tokens)")
        if options.max_image_tokens and self._kind == "chat":
            raise InputError("This server does not say how it counts an image's tokens; leave out --max-image-tokens.")
        return options

    def renderer(self, problem: Problem, options: Options) -> Renderer:
        renderer = (MessagesRenderer if self._kind == "chat" else ShrinkingRenderer).of(self.family, problem, options)
        renderer.check_fits(self.engine.context_length)
        return renderer

    def _token_family(self) -> Family:
        """The tokenizer, template and processor for a server that takes token ids. The error says why there is none."""
        server = self._server
        if self._kind not in ("vllm", "sglang"):
            raise InputError("this one takes only whole messages; vLLM and SGLang can")
        if self._kind == "vllm" and not server.has_route(server.root + tokens.VLLM_ROUTE):
            raise InputError("this vLLM takes only whole messages; start it with --enable-scale-out")
        try:
            return open_family(
                find_checkpoint(server.card.get("root") or self.name, runs_here=False), self.options.thinking
            )
        except InputError:
            try:
                return open_family(find_checkpoint(self.name, runs_here=False), self.options.thinking)
            except InputError as error:
                raise InputError(f"that takes the model's tokenizer here ({str(error).rstrip('.')})") from None

"""Getting replies into the run folder, from a server or from the local engine.

Attempt 0 is greedy. The others are samples.
"""

import math
import threading
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any

from tvc.core.errors import InputError
from tvc.core.prompts import word
from tvc.core.storage import Record
from tvc.core.thinking import with_thinking
from tvc.data.items import Item
from tvc.distill.options import TeacherOptions
from tvc.engine.coroutines import Coroutine
from tvc.engine.remote.dialect import changed_sampling
from tvc.engine.remote.endpoint import Endpoint, Reply
from tvc.engine.remote.uploads import message
from tvc.options import DEFAULT_MAX_NEW_TOKENS, Options
from tvc.policy import Policy
from tvc.runs.chains import Lengths
from tvc.runs.runner import Runner

if TYPE_CHECKING:
    from tvc.inference.model import Model
    from tvc.models.renderer import Renderer


def _at(options: Options, attempt: int) -> Options:
    """The paper samples at temperature 1, unless another is given."""
    return replace(options, temperature=(options.temperature or 1.0) if attempt else 0.0)


def with_room(options: Options, lengths: Lengths) -> Options:
    """By default, no chain that the filter would keep is cut off. Replies that were finished still stand."""
    return options.with_defaults(max_new_tokens=max(DEFAULT_MAX_NEW_TOKENS, lengths.max_tokens))


class RemoteTeacher:
    def __init__(self, teacher: TeacherOptions, options: Options, lengths: Lengths, concurrency: int) -> None:
        if options.prompt == "describe" or options.max_image_tokens or options.max_thinking_tokens:
            raise InputError(
                "--prompt describe and the image and thinking budgets need a local teacher; leave them out."
            )
        if options.json_schema or options.logprobs is not None:
            raise InputError("--json-schema and --logprobs need a local teacher; leave them out.")
        self._options, self._concurrency = with_room(options, lengths), concurrency
        self._endpoint = Endpoint("teacher", str(teacher.teacher), str(teacher.teacher_model), teacher.max_calls)

    @property
    def calls(self) -> int:
        return self._endpoint.calls

    @property
    def failure(self) -> str | None:
        return self._endpoint.failure

    def ask(self, runner: Runner, attempts: range, ids: Collection[str] | None) -> None:
        def call(work: tuple[Item, str, Callable[[], list[Record]]]) -> None:
            item, attempt, messages = work
            try:
                # Streamed, because some teachers take nothing else and a long silence gets a connection closed.
                reply = self._endpoint.complete(messages(), stream=True, **self._settings(int(attempt)))
            except InputError as error:
                runner.fail(item, error)
                return
            if reply:
                runner.store(item, attempt, asdict(reply) | {"limit": self._options.max_new_tokens})

        def calls(item: Item, names: list[str]) -> list[tuple[Item, str, Callable[[], list[Record]]]]:
            once, lock = cache(partial(self._messages, runner, item)), threading.Lock()

            def messages() -> list[Record]:
                with lock:  # a problem's samples start together, and one of them decodes its images
                    return once()

            return [(item, name, messages) for name in names]

        self._endpoint.has_answered |= runner.has_records
        with runner.pending(list(map(str, attempts)), ids) as pending:
            self._endpoint.each(call, chain.from_iterable(starmap(calls, pending)), self._concurrency)

    def _messages(self, runner: Runner, item: Item) -> list[Record]:
        problem = runner.problem(item).loaded()
        turns = problem.turns(word(problem.question, self._options.prompt).message, self._options.system or None)
        pictures = iter(problem.pictures())
        return [message(turn.role, turn.parts(pictures)) for turn in turns]

    def _settings(self, attempt: int) -> dict[str, Any]:
        options = _at(self._options, attempt)
        seed = {"seed": options.seed * 1000 + attempt} if attempt else {}
        return {"temperature": options.temperature, "max_tokens": options.max_new_tokens, **seed} | changed_sampling(
            options
        )


class LocalTeacher:
    def __init__(self, teacher: TeacherOptions, options: Options, lengths: Lengths) -> None:
        self._options = with_room(options, lengths)
        self._max_calls = math.inf if teacher.max_calls is None else teacher.max_calls
        self.calls = 0
        self.failure: str | None = None

    def ask(self, runner: Runner, attempts: range, ids: Collection[str] | None) -> None:
        tasks = {str(attempt): partial(_reply, attempt) for attempt in attempts}
        options, left = _at(self._options, attempts.start), self._max_calls - self.calls
        self.calls += runner.collect(tasks, ids=ids, options=options, most=left)
        if self.calls >= self._max_calls and runner.count_missing(tasks, ids):
            self.failure = f"--max-calls {self._max_calls} was reached"


def _reply(attempt: int, model: "Model", renderer: "Renderer") -> Coroutine[Record]:
    from tvc.inference.reasoner import Reasoner

    trace = yield from Reasoner(model.engine, renderer, Policy(), attempt).run()
    text = with_thinking(trace.reasoning, trace.content)
    return asdict(Reply(text, trace.finish_reason, trace.prompt_tokens, trace.completion_tokens)) | {
        "limit": renderer.options.max_new_tokens
    }

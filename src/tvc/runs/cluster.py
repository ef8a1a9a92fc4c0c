"""One engine on each of a Ray cluster's GPUs, or on CPU workers. Only the caller writes to the run folder."""

import importlib.util
import logging
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvc.core.errors import InputError, ServerFailure, first_line
from tvc.options import ClusterOptions, ModelOptions, Options

if TYPE_CHECKING:
    from tvc.core.problem import Problem
    from tvc.inference.model import Model
    from tvc.runs.solving import Task

_CORES_A_WORKER = 8
_REPLACEMENTS_A_WORKER = 3
_SUSPECT_LOSSES = 2
_START_TIMEOUT_S = 1800  # with no worker at all; a download of the weights may be slow


@dataclass
class Assignment:
    problem: "Problem"
    tasks: Mapping[str, "Task"]
    report: Callable[[dict[str, Any] | InputError], None]
    losses: int = 0  # of workers that held it


class _Solver:
    """Lives in a Ray actor. Each call waits on its own thread, and the engine batches them."""

    def start(self, options: ModelOptions, identity: dict[str, Any], threads: int) -> int:
        import torch
        import transformers

        from tvc.engine.dispatcher import Dispatcher
        from tvc.inference.model import Model

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._model = model = Model(options)
        if model.identity != identity:
            raise InputError(f"A worker has {model.identity} in place of {identity}; give all machines the same model.")
        torch.set_num_threads(threads)
        self._dispatcher = Dispatcher(lambda: model.engine)
        return model.engine.max_batch

    def solve(self, problem: "Problem", tasks: Mapping[str, "Task"], options: Options) -> dict[str, Any] | InputError:
        from tvc.runs.solving import solve

        records: dict[str, Any] = {}
        try:
            self._dispatcher.submit(solve(self._model, problem, options, tasks, records.__setitem__)).result()
        except InputError as error:
            return error
        return records


@dataclass(eq=False)
class _Worker:
    actor: Any
    width: int = 0  # problems at once; none until it has loaded the model
    held: dict[Any, Assignment | None] = field(default_factory=dict)  # by the reference to its result


class Cluster:
    def __init__(self, model: "Model", options: ClusterOptions) -> None:
        import ray

        resources = ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 0))
        on_gpus = model.options.device == "cuda" or (model.options.device == "auto" and gpus > 0)
        most = gpus if on_gpus else cores
        self._count = options.workers or (gpus if on_gpus else max(min(2, cores), cores // _CORES_A_WORKER))
        if not 0 < self._count <= most:
            kind = "GPUs" if on_gpus else "cores"
            raise InputError(
                f"The Ray cluster has {most} {kind} for {self._count or 1} workers; add some, or lower --workers."
            )
        smallest = min(int(node["Resources"].get("CPU") or cores) for node in ray.nodes() if node["Alive"])
        self._threads = 1 if on_gpus else min(smallest, cores // self._count, _CORES_A_WORKER)
        self._needs = {"num_gpus": int(on_gpus), "num_cpus": 0 if on_gpus else self._threads}
        device = "cuda" if on_gpus else "cpu"
        checkpoint = model.family.checkpoint
        on_the_hub = checkpoint.revision and not checkpoint.adapter
        name = checkpoint.identity() if on_the_hub else str(Path(checkpoint.adapter or checkpoint.folder).absolute())
        self.identity = model.identity_on(device)
        self._model_options = replace(model.options, model=name, device=device, dtype=self.identity["dtype"])
        self._workers: list[_Worker] = []
        self._replacements = _REPLACEMENTS_A_WORKER * self._count

    def run(self, assignments: Iterator[Assignment], options: Options) -> None:
        """A lost worker's problems go to the others, and a new worker is started."""
        import ray

        while len(self._workers) < self._count:
            self._hire()
        ready_to_go = deque(islice(assignments, 1))
        while ready_to_go or any(any(worker.held.values()) for worker in self._workers):
            while ready_to_go and (worker := self._least_busy(ready_to_go[0])):
                assignment = ready_to_go.popleft()
                ready_to_go.extend(islice(assignments, 0 if ready_to_go else 1))
                worker.held[worker.actor.solve.remote(assignment.problem, assignment.tasks, options)] = assignment
            holders = {result: worker for worker in self._workers for result in worker.held}
            patience = None if any(worker.width for worker in self._workers) else _START_TIMEOUT_S
            ready, _ = ray.wait(list(holders), timeout=patience)
            if not ready:
                raise ServerFailure("No Ray worker has started; check that the cluster has free GPUs or cores.")
            ready_to_go += self._receive(holders[ready[0]], ready[0])

    def close(self) -> None:
        import ray

        for worker in self._workers:
            ray.kill(worker.actor)

    def _hire(self) -> None:
        import ray

        actor: Any = ray.remote(_Solver).options(max_concurrency=4096, **self._needs).remote()
        self._workers.append(
            _Worker(actor, held={actor.start.remote(self._model_options, self.identity, self._threads): None})
        )

    def _dismiss(self, worker: _Worker) -> None:
        import ray

        ray.kill(worker.actor)
        self._workers.remove(worker)

    @staticmethod
    def _taken_back(worker: _Worker) -> list[Assignment]:
        """A problem that has seen two workers die runs alone next. If that one dies too, it is the cause."""
        held = [assignment for assignment in worker.held.values() if assignment]
        for assignment in held:
            assignment.losses += 1
            if assignment.losses > _SUSPECT_LOSSES:
                assignment.report(InputError("It kills each worker that runs it; lower --max-image-tokens."))
        return [assignment for assignment in held if assignment.losses <= _SUSPECT_LOSSES]

    def _least_busy(self, assignment: Assignment) -> _Worker | None:
        def has_room(worker: _Worker) -> bool:
            together = [assignment, *worker.held.values()]
            has_suspect = any(each and each.losses == _SUSPECT_LOSSES for each in together)
            return len(together) <= min(worker.width, 1 if has_suspect else worker.width)

        free = filter(has_room, self._workers)
        return min(free, key=lambda worker: len(worker.held), default=None)

    def _receive(self, worker: _Worker, result: Any) -> list[Assignment]:
        """Returns the problems that must be handed out again."""
        import ray

        try:
            outcome = ray.get(result)
        except ray.exceptions.RayTaskError as error:
            if worker.width or not any(other.width for other in self._workers):
                raise error.cause from None
            self._dismiss(worker)  # it could not start, but others have
            return []
        except ray.exceptions.RayError as error:
            self._dismiss(worker)
            if not self._replacements:
                raise ServerFailure(f"Ray workers keep dying ({first_line(error)}); check their memory.") from error
            self._replacements -= 1
            self._hire()
            return self._taken_back(worker)
        if assignment := worker.held.pop(result):
            assignment.report(outcome)
        else:
            worker.width = outcome
        return []


@contextmanager
def open_cluster(model: "Model | None", options: ClusterOptions | None) -> Iterator[Cluster | None]:
    if not options or not options.ray:
        yield None
        return
    if not model or model.options.base_url or model.options.device not in ("auto", "cpu", "cuda"):
        raise InputError("--ray runs a local --model on devices that Ray chooses; leave out any server or GPU number.")
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs an extra; run: pip install 'tvc[ray]'")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if options.ray == "local":  # on the loopback address, and closed to other users
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    joined = ray.is_initialized()  # by the caller, who then keeps it
    local: dict[str, Any] = {"include_dashboard": False} if options.ray == "local" else {}
    try:
        if not joined:
            ray.init(options.ray, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {options.ray!r}: {first_line(error)}; check the address.") from error
    cluster = None
    try:
        yield (cluster := Cluster(model, options))
    finally:
        if cluster:
            cluster.close()
        if not joined:
            ray.shutdown()

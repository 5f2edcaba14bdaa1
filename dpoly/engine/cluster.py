"""The backend on a dask cluster, and the one way in which its maps and rounds recover.

Every task is tied to a worker. dask never moves such a task, so the driver does: when a worker that it relies on
is lost or left out, it sends the work again, to the workers there are then.
"""

import itertools
import pickle
import uuid
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import cloudpickle
from dask.task_spec import DataNode, TaskRef
from distributed import Client, Future, KilledWorker

from dpoly.engine import tasks
from dpoly.engine.census import PREFIX, dashboard_prefix
from dpoly.engine.cluster_rounds import ClusterEngine
from dpoly.engine.graph import Graph, quiet_graphs, task_name
from dpoly.engine.memory import too_small
from dpoly.engine.protocol import Dealer, Loader, Worker
from dpoly.engine.share import one_blas_thread
from dpoly.engine.shelf import Abandoned
from dpoly.engine.watch import NO_WORKER, Tell, Watch, WorkersChanged
from dpoly.errors import ClusterError

T = TypeVar("T")
# Given the workers, and whether work was lost, this sends work. It returns the futures and the workers they need.
Submit = Callable[[Mapping[str, Worker], bool], tuple[Sequence[Future], Collection[str]]]

ATTEMPTS = 12
INLINE_BYTES = 100_000  # A shared value up to this size goes inside each call.
CALLS_AHEAD = 4  # A map keeps this many calls in flight for each thread.


@dataclass(eq=False)
class _Shared:
    """A value, and where it is once it has been sent."""

    pickled: bytes
    worker: str = ""
    future: Any = None


@dataclass
class _Call:
    arguments: tuple[Any, ...]
    worker: str = ""
    future: Any = None


class ClusterBackend:
    def __init__(self, client: Client, tell: Tell | None = None) -> None:
        self.client = client
        self.watch = Watch(client, tell)
        self._chunks: weakref.WeakSet[Future] = weakref.WeakSet()
        self._chunks_ready = self._vetted = False

    @property
    def dashboard(self) -> str | None:
        """dask's link leaves out the dashboard's prefix. A path that the user has configured for the link stays."""
        try:
            link = self.client.dashboard_link
        except KeyError:  # The scheduler serves no dashboard.
            return None
        if (parts := urlsplit(link)).path != "/status":
            return link
        prefix = self.watch.ask(self.client.run_on_scheduler, dashboard_prefix)
        return parts._replace(path=f"{prefix}/status").geturl()

    def workers(self, fresh: bool = False) -> dict[str, Worker]:
        strict, self._vetted = not self._vetted, True
        return self.watch.workers(fresh, strict)

    def stage(self, array: Any) -> list[Any]:
        futures = self.client.compute(array.to_delayed().ravel().tolist())
        self._chunks.update(futures)
        self._chunks_ready = False
        return [tasks.Chunk(future.key, self.watch.timeout, future) for future in futures]

    def share(self, value: Any) -> Any:
        return value if len(pickled := cloudpickle.dumps(value)) <= INLINE_BYTES else _Shared(pickled)

    def as_future(self, value: Any) -> Future:
        """A value for a graph that the user will compute."""
        with quiet_graphs():
            return self.client.submit(
                pickle.loads, cloudpickle.dumps(value), key=f"{PREFIX}model-{uuid.uuid4().hex}"
            )

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        self.watch.require(check, *args)

    def compute(self, submit: Submit) -> list[Any]:
        """The results of what `submit` sends, which it is asked to send again whenever that is lost."""
        for attempt in range(ATTEMPTS):
            if attempt or not self._chunks_ready:
                self.watch.await_arrays(list(self._chunks))
                self._chunks_ready = True
            try:
                return self.watch.gather(*submit(self.workers(fresh=attempt > 0), attempt > 0))
            except (KilledWorker, WorkersChanged, Abandoned, tasks.ChunkMissing, *NO_WORKER):
                continue
        raise ClusterError(
            "Workers keep dying or pausing in the same piece of work. Their logs give the cause; if it is memory, "
            "raise their limit or give each fewer threads."
        )

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        calls: deque[_Call] = deque()
        submit, waiting = partial(self._submit_calls, function, calls), iter(inputs)
        done = Counter[str]()
        while True:
            threads = sum(worker.threads for worker in self.workers().values())
            calls += map(_Call, itertools.islice(waiting, max(CALLS_AHEAD * threads - len(calls), 0)))
            if not calls:
                return
            for _ in range(min(threads, len(calls))):
                yield self.compute(submit)[0]
                done[calls.popleft().worker] += 1
            self.watch.shares = {
                name: {"share": count / done.total(), "pieces": count} for name, count in done.items()
            }

    def _submit_calls(
        self, function: Callable[..., Any], calls: Sequence[_Call], workers: Mapping[str, Worker], lost: bool
    ) -> tuple[list[Future], set[str]]:
        """The first call's future. Calls that no usable worker has are sent, each to the one with least to do."""
        shared = [a for a in calls[0].arguments if isinstance(a, _Shared)]
        if lost or not workers.keys() >= {
            calls[0].worker,
            calls[-1].worker,
            *(each.worker for each in shared),
        }:
            self._send(function, calls, shared, workers, lost)
        return [calls[0].future], {calls[0].worker, *(each.worker for each in shared)}

    def _send(
        self,
        function: Callable[..., Any],
        calls: Sequence[_Call],
        shared: Sequence[_Shared],
        workers: Mapping[str, Worker],
        lost: bool,
    ) -> None:
        # A transfer from a frozen worker never ends, so after a loss the shared values start afresh.
        moved = [value for value in shared if lost or value.worker not in workers]
        for value in moved:
            value.worker, sending = next(iter(workers)), Graph()
            key = sending.add("model", value.worker, pickle.loads, DataNode(None, value.pickled))
            (value.future,) = sending.submit(self.client, [key])
        unsent, load = [], Counter[str]()
        for call in calls:
            if moved or call.worker not in workers or lost and call.future.status in ("error", "cancelled"):
                unsent.append(call)
            else:
                load[call.worker] += not call.future.done()
        graph, keys = Graph(), []
        for call in unsent:
            call.worker = min(workers, key=lambda name: load[name] / workers[name].threads)
            load[call.worker] += 1
            plain = [None if isinstance(a, _Shared) else a for a in call.arguments]
            inputs = [TaskRef(a.future.key) if isinstance(a, _Shared) else None for a in call.arguments]
            keys.append(
                graph.add(task_name(function), call.worker, partial(tasks.call, function, plain), *inputs)
            )
        for call, future in zip(unsent, graph.submit(self.client, keys) if keys else (), strict=True):
            call.future = future

    @contextmanager
    def hold(self, loaders: Sequence[Loader], workspace: int = 0) -> Iterator[Dealer]:
        engine = ClusterEngine(self.watch, self.compute, loaders, workspace)
        try:
            self.watch.unfit, self.watch.vacate = partial(too_small, loaders, workspace), engine.release
            self.watch.workers(strict=True)
            with one_blas_thread():  # the driver may share its cores with workers
                yield engine
            engine.verify_reads()
        finally:
            engine.release()
            self.watch.end_job()

"""The backend that computes on a dask cluster, and its recovery from lost workers.

Every task is pinned to a worker, and dask never moves a pinned task. So when a worker is lost or excluded,
the driver submits the work again to the workers that are then usable. `ClusterBackend.compute` does this for
both maps and rounds.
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
# A `Submit` function submits tasks. Its arguments are the usable workers and whether the previous attempt was
# lost. It returns the tasks' futures and the addresses of the workers that those futures depend on.
Submit = Callable[[Mapping[str, Worker], bool], tuple[Sequence[Future], Collection[str]]]

# The same work is submitted at most this many times before the job fails.
ATTEMPTS = 12
# A value passed to `share` is copied into each task if its pickle has at most this many bytes.
INLINE_BYTES = 100_000
# `map` keeps this many calls submitted for each worker thread.
CALLS_AHEAD = 4


@dataclass(eq=False)
class _Shared:
    """A large pickled argument that many calls use. Once it is sent, `worker` holds it as `future`'s result."""

    pickled: bytes
    worker: str = ""
    future: Any = None


@dataclass
class _Call:
    """One call of a `map`. `worker` and `future` are set when the call is submitted."""

    arguments: tuple[Any, ...]
    worker: str = ""
    future: Any = None


class ClusterBackend:
    """The `Backend` for a dask cluster. `tell` receives status messages for the user."""

    def __init__(self, client: Client, tell: Tell | None = None) -> None:
        self.client = client
        self.watch = Watch(client, tell)
        self._chunks: weakref.WeakSet[Future] = weakref.WeakSet()
        self._chunks_ready = self._vetted = False

    @property
    def dashboard(self) -> str | None:
        """The URL of dask's dashboard, or None if the scheduler serves no dashboard.

        dask's own link omits the dashboard's URL prefix, so the prefix is added, unless the user has
        configured another path for the link.
        """
        try:
            link = self.client.dashboard_link
        except KeyError:  # The scheduler serves no dashboard.
            return None
        if (parts := urlsplit(link)).path != "/status":
            return link
        prefix = self.watch.ask(self.client.run_on_scheduler, dashboard_prefix)
        return parts._replace(path=f"{prefix}/status").geturl()

    def workers(self, fresh: bool = False) -> dict[str, Worker]:
        """Return the usable workers. On the first call, a worker that fails its checks raises an error."""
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
        """Send `value` to the cluster and return its future, for use in a lazy graph that the user computes."""
        with quiet_graphs():
            return self.client.submit(
                pickle.loads, cloudpickle.dumps(value), key=f"{PREFIX}model-{uuid.uuid4().hex}"
            )

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        self.watch.require(check, *args)

    def compute(self, submit: Submit) -> list[Any]:
        """Call `submit` and return the results of its futures, calling it again whenever the work is lost."""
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
        """Submit the calls that are new or were lost. This is the `Submit` function of `map`.

        Returns the first call's future, and the workers that this future depends on.
        """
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
        """Submit each call that is new, failed or on an unusable worker, to the least loaded worker.

        If a shared argument has to be sent again, all calls are submitted again too.
        """
        # A transfer from a frozen worker never ends, so after any lost work all shared values are sent again.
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
            # The driver's BLAS is limited too, because the driver may run on the same cores as workers.
            with one_blas_thread():
                yield engine
            engine.verify_reads()
        finally:
            engine.release()
            self.watch.end_job()

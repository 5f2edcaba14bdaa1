"""The engine on a dask cluster.

Blocks are results of tasks that read the data. A round is one graph: a task a worker thread, and a
tree of merges. Tasks are tied to workers, which is what keeps each worker within its memory plan.
dask never moves such a task, so the driver does: when the workers change, it plans again, has the
orphaned blocks read by their new owners, and repeats the round.
"""

import itertools
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, TypeVar

import cloudpickle
import dask.config
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Future, KilledWorker

from dpoly.blocks.block import TRAINING, Rows
from dpoly.engine.parcel import Parcel, used_features
from dpoly.engine.placement import Place, load_kept, place_blocks, shares
from dpoly.engine.protocol import Engine, Loader, Worker, add
from dpoly.engine.share import Item, Partial, Round, one_blas_thread, to_host
from dpoly.engine.watch import Watch, WorkersChanged
from dpoly.errors import ClusterError

T = TypeVar("T")
Key = tuple[str, int]

FAN_IN = 8  # One merge task, or the driver, takes at most this many results.
# Up to this total size, each task carries its own copy of the arguments, which saves a transfer.
INLINE_BYTES = 4_000_000
ATTEMPTS = 12


class ClusterBackend:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.watch = Watch(client)

    @property
    def dashboard(self) -> str | None:
        try:
            return self.client.dashboard_link
        except KeyError:  # The scheduler serves no dashboard.
            return None

    def workers(self) -> dict[str, Worker]:
        return self.watch.workers()

    def stage(self, delayed: Sequence[Any]) -> list[Any]:
        return self.client.compute(list(delayed))

    def share(self, value: Any) -> Any:
        with _quiet_graphs():
            return self.client.submit(
                pickle.loads, cloudpickle.dumps(value), key=f"dpoly-model-{uuid.uuid4().hex}"
            )

    def map(self, function: Callable[..., T], inputs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        window = 4 * sum(worker.threads for worker in self.watch.workers().values())
        name = f"dpoly-{_name(function)}-{uuid.uuid4().hex}"
        running: deque[Future] = deque()
        try:
            for i, each in enumerate(inputs):
                task = partial(_call, function, [None if isinstance(a, Future) else a for a in each])
                staged = [a if isinstance(a, Future) else None for a in each]
                running.append(self.client.submit(task, *staged, key=(name, i)))
                if len(running) >= window:
                    yield self.watch.gather([running.popleft()])[0]
            while running:
                yield self.watch.gather([running.popleft()])[0]
        except (KilledWorker, WorkersChanged) as error:
            raise _keeps_dying() from error

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        def vet(workers: list[str]) -> None:
            for address, complaint in self.watch.run(workers, check, *args).items():
                if complaint:
                    raise ClusterError(f"Worker {address} {complaint}")

        self.watch.require(vet)

    @contextmanager
    def hold(self, loaders: Sequence[Loader], workspace: int = 0) -> Iterator[Engine]:
        engine = ClusterEngine(self.watch, loaders, workspace)
        try:
            with one_blas_thread():  # the driver may share its cores with workers
                yield engine
        finally:
            engine.release()
            self.watch.forget_checks()


class ClusterEngine:
    def __init__(self, watch: Watch, loaders: Sequence[Loader], workspace: int) -> None:
        self.rounds = self.rows_visited = 0
        self._watch, self._loaders, self._workspace = watch, loaders, workspace
        self._workers: dict[str, Worker] = {}
        self._places: list[Place] = []
        self._shares: list[tuple[str, list[int]]] = []
        self._blocks: dict[int, Future] = {}
        self._follow_workers(fresh=True)

    @property
    def passes(self) -> int:
        return self.rounds

    def reduce(
        self, kernel: Callable[..., T], *args: Any, rows: Rows = TRAINING, combine: Callable[[T, T], T] = add
    ) -> T:
        this = Round(kernel, args, rows, combine)
        result, count = reduce(this.merge, self._compute(lambda: self._submit_round(this)))
        self.rounds += 1
        self.rows_visited += count
        return result

    def _compute(self, submit: Callable[[], list[Future]]) -> list[Any]:
        """The results of a graph, which is built and sent again whenever its workers are lost."""
        for attempt in range(ATTEMPTS):
            self._follow_workers(fresh=attempt > 0)
            futures = submit()
            try:
                return self._watch.gather(futures, relying_on=frozenset(worker for worker, _ in self._shares))
            except (KilledWorker, WorkersChanged):
                continue
            finally:
                for future in futures:
                    future.release()
        raise _keeps_dying()

    def release(self) -> None:
        for future in self._blocks.values():
            future.release()
        self._blocks.clear()

    def _follow_workers(self, fresh: bool) -> None:
        """Bring the plan and the blocks in memory in line with the workers there are."""
        workers = self._watch.workers(fresh)
        if workers == self._workers and not fresh:
            return
        places = place_blocks(self._loaders, workers, self._workspace, self._places)
        graph, keys = _Graph(), {}
        for i, place in enumerate(places):
            held = self._blocks.get(i)
            if held is None or held.status in ("error", "cancelled") or place != self._places[i]:
                keys[i] = graph.add("load-block", place.worker, load_kept, place.kept, self._reader(i))
                if held is not None:
                    held.release()
        if keys:
            self._blocks.update(zip(keys, graph.submit(self._watch.client, list(keys.values())), strict=True))
        self._workers, self._places, self._shares = workers, places, shares(places, workers)

    def _reader(self, i: int) -> Task:
        loader = self._loaders[i]
        inputs = [TaskRef(a.key) if isinstance(a, Future) else DataNode(None, a) for a in loader.inputs]
        return Task(None, partial, loader.load, *inputs)

    def _parcels(self, graph: "_Graph", parcel: Parcel) -> dict[str, Any]:
        """What each worker's tasks take. A large parcel goes to one worker, which cuts it down for each other."""
        workers = list(dict.fromkeys(worker for worker, _ in self._shares))
        if parcel.__sizeof__() * len(self._shares) <= INLINE_BYTES:
            return dict.fromkeys(workers, DataNode(None, parcel))
        whole = TaskRef(graph.add("parameters", workers[0], _first, DataNode(None, parcel)))
        parcels = dict.fromkeys(workers, whole)
        if parcel.weights:
            held: dict[str, list[TaskRef]] = {worker: [] for worker in workers}
            for i, place in enumerate(self._places):
                held[place.worker].append(TaskRef(self._blocks[i].key))
            for worker in workers[1:]:
                used = TaskRef(graph.add("used-features", worker, used_features, *held[worker]))
                parcels[worker] = TaskRef(graph.add("parameters", workers[0], Parcel.cut_to, whole, used))
            # The first worker must cut for the others before it starts on its own share.
            parcels[workers[0]] = TaskRef(graph.add("parameters", workers[0], _first, *parcels.values()))
        return parcels

    def _submit_round(self, this: Round) -> list[Future]:
        graph, name = _Graph(), _name(this.kernel)
        parcels = self._parcels(graph, Parcel.of(this))
        level = []
        for worker, blocks in self._shares:
            items = [
                TaskRef(self._blocks[i].key)
                if this.rows.fraction <= self._places[i].kept
                else self._reader(i)
                for i in blocks
            ]
            level.append(graph.add(name, worker, _run, parcels[worker], *items))
        merge = Round(this.kernel, (), this.rows, this.combine).merge
        while len(level) > FAN_IN:
            groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
            level = [graph.add("merge", graph.workers[g[0]], _merge, merge, *map(TaskRef, g)) for g in groups]
        return graph.submit(self._watch.client, level)


class _Graph:
    """Tasks with readable names, each tied to a worker, sent in one message."""

    def __init__(self) -> None:
        self.tasks: dict[Key, Task] = {}
        self.workers: dict[Key, str] = {}
        self._token, self._count = uuid.uuid4().hex, itertools.count()

    def add(self, name: str, worker: str, function: Callable[..., Any], *args: Any) -> Key:
        key = (f"dpoly-{name}-{self._token}", next(self._count))
        self.tasks[key], self.workers[key] = Task(key, function, *args), worker
        return key

    def submit(self, client: Client, keys: list[Key]) -> list[Future]:
        layer = MaterializedLayer(self.tasks, annotations={"workers": self.workers.get})
        graph = HighLevelGraph({self._token: layer}, {self._token: set()})
        with _quiet_graphs():
            return client.get(graph, keys, sync=False)


def _quiet_graphs() -> dask.config.set:
    """dask warns of large graphs because they tend to repeat data. These hold their parameters once."""
    quiet = {"admin.large-graph-warning-threshold": "1TB", "diagnostics.computations.nframes": 0}
    return dask.config.set({f"distributed.{key}": value for key, value in quiet.items()})


def _first(value: T, *_: Any) -> T:
    return value


def _run(parcel: Parcel, *items: Item) -> Partial:
    return parcel.opened().run(items)


def _merge(merge: Callable[[Partial, Partial], Partial], *parts: Partial) -> Partial:
    with one_blas_thread():
        result, count = reduce(merge, parts)
    return to_host(result), count


def _call(function: Callable[..., T], plain: list[Any], *staged: Any) -> T:
    """Call with the arguments that dask resolved put back among those that it was kept away from."""
    with one_blas_thread():
        return function(*(a if b is None else b for a, b in zip(plain, staged, strict=True)))


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "func", function).__name__.strip("_").replace("_", "-")


def _keeps_dying() -> ClusterError:
    return ClusterError(
        "Workers keep dying in the same piece of work. Their logs give the cause; if it is memory, "
        "raise their limit or give each fewer threads."
    )

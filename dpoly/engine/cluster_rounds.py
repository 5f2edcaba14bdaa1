"""Rounds on a dask cluster. A round is one graph: a task a worker thread, and a tree of merges.

A task names its job and its thread, and finds the blocks on its worker's shelf. So neither the graph nor the
scheduler's work grows with the blocks.
"""

import math
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import cloudpickle
from dask.task_spec import DataNode, TaskRef
from distributed import Future

from dpoly.engine import tasks
from dpoly.engine.deal import Deal, dealt, of_share, pooled
from dpoly.engine.graph import Graph, Key, task_name
from dpoly.engine.memory import budget
from dpoly.engine.parcel import Parcel
from dpoly.engine.protocol import Loader, Worker
from dpoly.engine.rounds import Rounds
from dpoly.engine.share import Partial, Round
from dpoly.engine.shelf import Assignment, Places, assign
from dpoly.engine.watch import Watch

T = TypeVar("T")

FAN_IN = 8  # One merge task, or the driver, takes at most this many results.
# Up to this total size, each task carries its own copy of the arguments, which saves a transfer.
INLINE_BYTES = 4_000_000
MOST_WANTED = 2000  # An adaptive cluster is asked for at most this many threads.


class ClusterEngine(Rounds):
    """`compute` is the backend's, which has work sent again until it is done."""

    def __init__(
        self, watch: Watch, compute: Callable[..., list[Any]], loaders: Sequence[Loader], workspace: int
    ) -> None:
        super().__init__(loaders)
        self._watch, self._compute, self._workspace = watch, compute, workspace
        self._job = uuid.uuid4().hex
        self._workers: Mapping[str, Worker] = {}
        self._places: Places | None = None
        self._threads: dict[str, int] = {}
        self._leases: dict[str, Future] = {}
        # A worker's earlier leases keep its shelf alive until the new one has taken that over.
        self._earlier: list[tuple[str, Future]] = []
        self._running: list[Future] = []

    def _run(self, this: Round, deal: Deal | None) -> Sequence[Partial]:
        def submit(workers: Mapping[str, Worker], lost: bool) -> tuple[list[Future], Collection[str]]:
            _release(self._running)
            if lost or workers != self._workers:
                self._stock(workers)
            self._running = self._submit(this, deal)
            return self._running, self._threads.keys()

        try:
            results = self._compute(submit)
        finally:
            _release(self._running)
        self._drop_earlier(keep=())
        return results

    def release(self) -> None:
        """Frees the workers' shelves. A further round stocks them again."""
        _release(self._running)
        self._drop_earlier(keep=())
        _release(list(self._leases.values()))
        self._leases, self._workers = {}, {}

    def _drop_earlier(self, keep: Collection[str]) -> None:
        _release([lease for worker, lease in self._earlier if worker not in keep])
        self._earlier = [(worker, lease) for worker, lease in self._earlier if worker in keep]

    def _stock(self, workers: Mapping[str, Worker]) -> None:
        """Plan for these workers, and send each its assignment."""
        self._places, assignments = assign(self._loaders, workers, self._workspace, self._places)
        graph, keys = Graph(), []
        for worker, assignment in assignments.items():
            keys.append(key := graph.key("stock"))
            arguments = (DataNode(None, each) for each in (self._job, key, cloudpickle.dumps(assignment)))
            graph.add(key, worker, tasks.stock, *arguments)
        self._earlier += self._leases.items()
        self._drop_earlier(keep=assignments)
        self._leases = dict(zip(assignments, graph.submit(self._watch.client, keys), strict=True))
        self._workers, self._threads = workers, {worker: each.threads for worker, each in assignments.items()}
        self._watch.shares = _shares(assignments)
        self._ask_for_room(max(workers.values(), key=lambda worker: worker.memory))

    def _ask_for_room(self, like: Worker) -> None:
        """Ask for as many workers of this kind as would keep all blocks in memory."""
        room = budget(self._loaders, Worker(like.threads, like.memory), self._workspace).room
        nbytes = sum(loader.nbytes * len(loader.items) for loader in self._loaders)
        wanted = 1 if self._loaders[0].on_gpu else math.ceil(nbytes / max(room, 1))
        self._watch.demand(
            max(min(wanted, len(self._loaders[0].items), MOST_WANTED // like.threads), 1), like.threads
        )

    def _parcels(self, graph: Graph, parcel: Parcel) -> dict[str, Any]:
        """What each worker's tasks take. A large parcel goes to one worker, which cuts it down for each other."""
        first, *others = self._threads
        if parcel.__sizeof__() * sum(self._threads.values()) <= INLINE_BYTES:
            return dict.fromkeys(self._threads, DataNode(None, parcel))
        whole = TaskRef(graph.add("parameters", first, _first, DataNode(None, parcel)))
        parcels = dict.fromkeys(self._threads, whole)
        if parcel.weights:
            for worker in others:
                lease = TaskRef(self._leases[worker].key)
                used = TaskRef(graph.add("used-features", worker, tasks.used_features, self._job, lease))
                parcels[worker] = TaskRef(graph.add("parameters", first, Parcel.cut_to, whole, used))
            # The first worker must cut for the others before it starts on its own share.
            parcels[first] = TaskRef(graph.add("parameters", first, _first, *parcels.values()))
        return parcels

    def _submit(self, this: Round, deal: Deal | None) -> list[Future]:
        graph, name = Graph(), task_name(this.kernel)
        parcels = self._parcels(graph, Parcel.of(this))
        level = [
            graph.add(
                name,
                worker,
                tasks.run_round,
                self._job,
                thread,
                parcels[worker],
                TaskRef(self._leases[worker].key),
            )
            for worker, threads in self._threads.items()
            for thread in range(threads)
        ]
        level = level if deal is None else self._dealt(graph, level, deal)
        merge = Round(this.kernel, (), this.rows, this.combine).merge
        while len(level) > FAN_IN:
            groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
            level = [
                graph.add("merge", graph.workers[g[0]], tasks.merge, merge, *map(TaskRef, g)) for g in groups
            ]
        return graph.submit(self._watch.client, level)

    def _dealt(self, graph: Graph, level: list[Key], deal: Deal) -> list[Key]:
        """The rows are pooled on a few workers, which send each share its part. So the tasks stay few."""
        workers = sorted(self._threads, key=lambda worker: -self._threads[worker])
        size = 1 if len(level) <= FAN_IN else math.ceil(len(level) / max(FAN_IN, deal.shares))
        groups = [level[i : i + size] for i in range(0, len(level), size)]
        pools = [graph.add("pool", graph.workers[g[0]], pooled, *map(TaskRef, g)) for g in groups]
        parcel, busy, results = Parcel.of(deal), Counter[str](), []
        whole = TaskRef(graph.add("parameters", workers[0], _first, DataNode(None, parcel)))
        for share in range(deal.shares):
            worker = min(workers, key=lambda name: busy[name] / self._threads[name])
            busy[worker] += 1
            cut = partial(of_share, deal.rows, deal.shares, share)
            parts = [TaskRef(graph.add("deal", graph.workers[pool], cut, TaskRef(pool))) for pool in pools]
            rows, own = TaskRef(graph.add("deal", worker, partial(dealt, deal.layout), *parts)), whole
            if parcel.weights and worker != workers[0]:
                used = TaskRef(graph.add("used-features", worker, tasks.share_features, rows))
                own = TaskRef(graph.add("parameters", workers[0], Parcel.cut_to, whole, used))
            results.append(graph.add(task_name(deal.work), worker, tasks.run_share, own, share, rows))
        return results


def _shares(assignments: Mapping[str, Assignment]) -> dict[str, dict[str, Any]]:
    """What a GPU keeps depends on its free memory, which only its worker can read."""
    sizes = {
        name: sum(own.loaders[i].nbytes * len(blocks) for i, blocks, _ in own.runs)
        for name, own in assignments.items()
    }
    return {
        name: {
            "threads": own.threads,
            "share": sizes[name] / (sum(sizes.values()) or 1),
            "bytes": sizes[name],
            "kept_bytes": None if own.loaders[0].on_gpu else own.residence().kept_bytes,
        }
        for name, own in assignments.items()
    }


def _release(futures: list[Future]) -> None:
    while futures:
        futures.pop().release()


def _first(value: T, *_: Any) -> T:
    return value

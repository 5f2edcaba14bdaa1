"""Runs rounds (passes over the data) on a dask cluster.

A round is one graph, with one task for each worker thread and a tree of tasks that merge the results. A task
carries only its job's id and its thread's number, and finds the blocks on its worker's shelf (a cache of
blocks; see `shelf.py`). So neither the graph nor the scheduler's work grows with the number of blocks.

A lease is the future of the task that created a shelf. The worker frees the shelf when the lease is released.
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

# A merge task, or the driver, combines at most this many partial results.
FAN_IN = 8
# Each task carries its own copy of a round's arguments, which saves a transfer between workers, if all the
# copies together have at most this many bytes.
INLINE_BYTES = 4_000_000
# An adaptive (autoscaling) cluster is asked for at most this many threads in total.
MAX_REQUESTED_THREADS = 2000


class ClusterEngine(Rounds):
    """Runs the rounds of one job on dask workers.

    `compute` is `ClusterBackend.compute`, which submits work again until the work succeeds.
    """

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
        # These are (worker, future) pairs from previous block assignments. Each future keeps the worker's old
        # block cache alive until the new cache has taken over its blocks.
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
        """Free the blocks that the workers cache for this job. A later round assigns and reads them again."""
        _release(self._running)
        self._drop_earlier(keep=())
        _release(list(self._leases.values()))
        self._leases, self._workers = {}, {}

    def _drop_earlier(self, keep: Collection[str]) -> None:
        """Release the leases from previous block assignments, except those of the workers in `keep`."""
        _release([lease for worker, lease in self._earlier if worker not in keep])
        self._earlier = [(worker, lease) for worker, lease in self._earlier if worker in keep]

    def _stock(self, workers: Mapping[str, Worker]) -> None:
        """Divide the blocks among `workers`, and submit a task to each worker that sets up its block cache."""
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
        self._request_workers(max(workers.values(), key=lambda worker: worker.memory))

    def _request_workers(self, like: Worker) -> None:
        """Ask an adaptive cluster for enough workers of the size of `like` to keep all blocks in memory."""
        room = budget(self._loaders, Worker(like.threads, like.memory), self._workspace).room
        nbytes = sum(loader.nbytes * len(loader.items) for loader in self._loaders)
        wanted = 1 if self._loaders[0].on_gpu else math.ceil(nbytes / max(room, 1))
        self._watch.demand(
            max(min(wanted, len(self._loaders[0].items), MAX_REQUESTED_THREADS // like.threads), 1),
            like.threads,
        )

    def _parcels(self, graph: Graph, parcel: Parcel) -> dict[str, Any]:
        """Return, for each worker, the graph node through which its tasks receive the round's arguments.

        A small `parcel` of arguments is embedded in every task. A large one is sent once, to the first
        worker. If it has weights of sparse features, that worker sends each other worker only the weights
        that its blocks use.
        """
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
            # This dependency makes the first worker prepare the other workers' parcels before it starts on
            # its own blocks.
            parcels[first] = TaskRef(graph.add("parameters", first, _first, *parcels.values()))
        return parcels

    def _submit(self, this: Round, deal: Deal | None) -> list[Future]:
        """Build and submit one round's graph, and return the futures of at most `FAN_IN` partial results."""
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
        level = level if deal is None else self._add_deal_tasks(graph, level, deal)
        merge = Round(this.kernel, (), this.rows, this.combine).merge
        while len(level) > FAN_IN:
            groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
            level = [
                graph.add("merge", graph.workers[g[0]], tasks.merge, merge, *map(TaskRef, g)) for g in groups
            ]
        return graph.submit(self._watch.client, level)

    def _add_deal_tasks(self, graph: Graph, level: list[Key], deal: Deal) -> list[Key]:
        """Add the tasks that regroup the rows from the tasks `level` into shares, and run the work on each.

        The rows are first concatenated on a few workers, which then send each share its rows. That needs far
        fewer tasks than sending from every thread to every share. Returns the key of each share's result.
        """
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
    """Summarise each worker's part of the job for the dashboard.

    `kept_bytes` is None for a job on GPUs, because it depends on the GPU's free memory, which only the worker
    can read.
    """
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
    """Return the first argument. As a dask task, this also waits for the tasks that give the other arguments."""
    return value

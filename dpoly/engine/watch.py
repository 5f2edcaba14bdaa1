"""Monitors a dask cluster from the driver: lists the usable workers, and waits for workers and for results.

Every wait reports what it is waiting for, and ends with an error if the cluster stops making progress.
"""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, wait
from dataclasses import replace
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Future
from distributed.scheduler import NoValidWorkerError, NoWorkerError

from dpoly.engine.census import PREFIX, census, forget
from dpoly.engine.health import Health
from dpoly.engine.protocol import Worker
from dpoly.engine.vetting import VERSION, Vetting, version_complaint
from dpoly.errors import ClusterError, DpolyError

# The scheduler is polled for the workers' state at this interval in seconds, or less often during a long
# wait.
POLL = 0.5
Tell = Callable[[str], None]
# If dask's no-workers-timeout is set, a task that waits too long for a worker fails with one of these errors.
NO_WORKER = (NoValidWorkerError, NoWorkerError)


class WorkersChanged(Exception):
    """A worker that the submitted tasks depend on is gone, or has been excluded from the job."""


def _seconds(name: str, default: str) -> float:
    """Return the duration in dask's configuration setting `name`, in seconds."""
    try:
        return parse_timedelta(value := dask.config.get(name, default))
    except (KeyError, ValueError, IndexError):
        raise DpolyError(
            f"dask's setting {name} needs a time such as 90s, 10m or 1h, not {value!r}."
        ) from None


class Watch:
    """The driver's view of the cluster's workers, through which it waits for them.

    `tell` is called with a message whenever a worker is excluded or readmitted, or a wait takes long.

    A job with memory requirements sets `unfit` to a function that returns why a worker is too small, or None.
    """

    def __init__(self, client: Client, tell: Tell | None = None) -> None:
        if client.asynchronous:
            raise ClusterError(
                "dpoly cannot wait on an asynchronous Client. Make one without asynchronous=True."
            )
        self.client, self._tell = client, tell or logging.getLogger("dpoly").warning
        self.timeout = _seconds("dpoly.timeout", "60s")
        self.health = Health(_seconds("dpoly.worker-silence", "20s"), _seconds("dpoly.stall", "10m"))
        self.vetting = Vetting(client, self.health.silence)
        self.unfit: Callable[[Worker], str | None] = lambda worker: None
        # A job sets this callback to free the blocks that it caches on the workers. Workers that dask has
        # paused for lack of memory may need that in order to resume.
        self.vacate: Callable[[], None] = lambda: None
        # This maps each worker's address to figures about its part of the current job, for the dashboard.
        self.shares: dict[str, dict[str, Any]] = {}
        self._waiting: str | None = None
        self._answered, self._silences = time.monotonic(), dict[str, float]()
        self._workers: dict[str, Worker] = {}
        self._left_out: dict[str, str] = {}
        self._polled_at, self._last_message = -math.inf, ""
        # The first counter changes whenever a worker finishes a block, and the second whenever any dask task
        # changes state.
        self._counters = 0, 0
        self._demand: list[Future] = []
        # Once the scheduler is lost, this holds the reason, so that later calls fail at once instead of
        # timing out.
        self._lost_reason = ""
        if complaint := version_complaint(self.ask(client.run_on_scheduler, eval, VERSION)):
            raise ClusterError(f"The scheduler {client.scheduler_info(0)['address']} {complaint}")

    def figures(self) -> dict[str, Any]:
        """Return the dashboard's status: what the job waits for, for how many seconds, and each worker's part.

        This method is safe to call from any thread.
        """
        shares, left_out = dict(self.shares), self._left_out
        workers = [
            {"worker": name, **shares.get(name, {}), "left_out": left_out.get(name)}
            for name in shares | left_out
        ]
        return {
            "waiting": self._waiting,
            "waiting_seconds": time.monotonic() - self._answered,
            "workers": workers,
        }

    def ask(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method of the dask client with a time limit. Raises ClusterError if the scheduler is lost."""

        # The client's methods return awaitables when they are called on the client's own event loop.
        async def call() -> Any:
            return await method(*args, **kwargs)

        if self._lost_reason or self.client.status != "running":
            raise self._lost(self._lost_reason or "the connection is closed")
        try:
            return self.client.sync(call, callback_timeout=self.timeout)
        except (OSError, RuntimeError, CancelledError) as error:
            raise self._lost(error) from error

    def workers(self, fresh: bool = False, strict: bool = False) -> dict[str, Worker]:
        """Return the usable workers by address, waiting up to `timeout` seconds if there is none.

        A recent list is reused unless `fresh` or `strict` is set. With `strict`, ClusterError is raised if
        any worker fails its checks, or if all workers are too small for the job.
        """
        if not (fresh or strict) and self._workers and time.monotonic() - self._polled_at < POLL:
            return self._workers
        start = time.monotonic()
        while not self._poll(strict):
            self.vacate()
            self.demand(len(self._left_out) + 1, 1)
            reasons = "".join(
                f" Worker {address} {why.removesuffix('.')}."
                for address, why in list(self._left_out.items())[:3]
            )
            self._waiting = f"Waiting up to {self.timeout:g} s for a worker.{reasons}"
            if time.monotonic() - start > self.timeout:
                raise ClusterError(
                    f"The cluster has had no workers for {self.timeout:g} s{' that can be used' * bool(reasons)}."
                    f"{reasons} Start some and run the command again, or wait longer with DASK_DPOLY__TIMEOUT=10m."
                )
            if time.monotonic() - start > 2 * POLL:
                self._say(f"Waiting up to {self.timeout:g} s for a worker.")
            time.sleep(POLL / 2)
        self._waiting = None
        return self._workers

    def require(self, check: Callable[..., str | None], *args: Any) -> None:
        self.vetting.add(check, *args)
        self.workers(strict=True)

    def demand(self, workers: int, threads: int) -> None:
        """Make an adaptive cluster grow to `workers` workers of `threads` threads each, until `end_job`.

        dask scales such a cluster by the estimated duration of its pending tasks. So this method submits
        placeholder tasks, which stay pending because they require a resource that no worker has.
        """
        # This is the number of pending tasks for which dask asks for one more thread.
        each = _seconds("distributed.adaptive.target-duration", "5s") / _seconds(
            "distributed.scheduler.unknown-task-duration", "500ms"
        )
        # The request is half a worker short, because dask rounds up and also counts the job's real tasks.
        if (more := math.ceil((workers - 0.5) * threads * each) - len(self._demand)) > 0:
            name = f"{PREFIX}wants-workers-{uuid.uuid4().hex}"
            keys = [(name, i) for i in range(more)]
            self._demand += self.client.map(int, range(more), key=keys, resources={name: 1})

    def end_job(self) -> None:
        """Drop the finished job's requirements on workers, and its request for a larger cluster."""
        self.unfit, self.vacate = lambda worker: None, lambda: None
        self.vetting.forget_checks()
        while self._demand:
            self._demand.pop().release()

    def gather(self, futures: Sequence[Future], relying_on: Collection[str]) -> list[Any]:
        """Wait for `futures` and return their results.

        Raises WorkersChanged if one of the workers in `relying_on` becomes unusable in the meantime.
        """
        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        pending = asyncio.run_coroutine_threadsafe(_results(futures), loop)

        def relied_on() -> None:
            if not self._poll(strict=False).keys() >= set(relying_on):
                raise WorkersChanged
            for held_up_by in self.health.waits(time.monotonic())[:1]:
                self._waiting = f"Waiting for {held_up_by}."
                self._say(self._waiting)
            for address in self._silences.keys() & set(relying_on):
                seconds = self._silences[address]
                self._waiting = f"Waiting for worker {address}, which has been silent for {seconds:.0f} s."

        try:
            self._wait(
                lambda seconds: bool(wait([pending], seconds).done) or pending.cancelled(), relied_on, 0
            )
            self._waiting, self._answered = None, time.monotonic()
            return pending.result()
        except CancelledError as error:
            # If the futures were cancelled because the scheduler is gone, this poll raises ClusterError.
            self._poll(strict=False)
            raise WorkersChanged from error
        finally:
            pending.cancel()

    def await_arrays(self, futures: Collection[Future]) -> None:
        """Wait until dask has computed the chunks of the user's arrays, and raise any error in them."""
        pending, start = list(futures), time.monotonic()

        def computed(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while pending and time.monotonic() < deadline:
                if pending[-1].done():
                    pending.pop()
                else:
                    time.sleep(0.005)
            return not pending

        def drop_silent_workers() -> None:
            """Remove unresponsive workers, so that dask recomputes their chunks, and report a long wait."""
            self.workers(fresh=True)
            if silent := [
                address for address, seconds in self._silences.items() if seconds >= self.health.silence
            ]:
                self.ask(self.client.run_on_scheduler, forget, silent)
            if time.monotonic() - start > self.health.silence / 2:
                self._waiting = "Waiting for dask to compute the arrays."
                self._say(self._waiting)

        if pending:
            drop_silent_workers()
        self._wait(computed, drop_silent_workers, 1)
        for future in futures:
            if future.status == "cancelled":
                raise ClusterError(
                    "Part of a dask array was lost with its worker, and dask cannot compute it again."
                )
            if future.status == "error" and not isinstance(future.exception(), NoWorkerError):
                future.result()
        if given_up := [future for future in futures if future.status == "error"]:
            self.workers(fresh=True)
            self.ask(self.client.retry, given_up)
            self.await_arrays(futures)

    def _wait(self, done_within: Callable[[float], bool], check: Callable[[], Any], counter: int) -> None:
        """Wait until `done_within(seconds)` returns true, and call `check` between the attempts.

        Raises ClusterError if the progress counter `self._counters[counter]` stops changing for too long.
        """
        start = moved = time.monotonic()
        while not done_within(min(POLL + (time.monotonic() - start) / 4, max(self.health.silence / 8, POLL))):
            before = self._counters[counter]
            check()
            moved = moved if self._counters[counter] == before else time.monotonic()
            if time.monotonic() - moved > self.health.stall + self.health.silence:
                raise ClusterError(
                    f"Nothing has advanced on the cluster for {self.health.stall:g} s. Its dashboard shows what the "
                    "workers are doing. To wait longer, set DASK_DPOLY__STALL=1h."
                )

    def _poll(self, strict: bool) -> dict[str, Worker]:
        """Fetch the workers' state from the scheduler, check any new workers, and return the usable ones."""
        sightings, transitions = self.ask(self.client.run_on_scheduler, census)
        if given_up := [future for future in self._demand if future.status == "error"]:
            self.ask(self.client.retry, given_up)
        self._counters = sum(seen.progress for seen in sightings.values()), transitions
        faults = self.health.update(sightings, time.monotonic())
        self._silences = {
            a: seen.silent for a, seen in sightings.items() if seen.silent >= self.health.silence / 4
        }
        healthy = {address: self.health.worker(address) for address, fault in faults.items() if not fault}
        verdicts = self.vetting.verdicts(
            list(healthy), patient=strict or not self._workers.keys() & healthy.keys()
        )
        for address, complaint in verdicts.items():
            if complaint and strict:
                raise ClusterError(f"Worker {address} {complaint}")
            faults[address] = complaint or self.unfit(healthy[address])
        self._workers = {
            address: replace(healthy[address], card=self.vetting.cards[address])
            for address in sorted(verdicts)
            if not faults[address]
        }
        if strict and len(verdicts) == len(sightings) and not self._workers:
            for address in verdicts:
                raise ClusterError(f"Worker {address} {faults[address]}")
        self._announce(
            {
                a: fault
                for a, fault in faults.items()
                if fault and sightings[a].status in ("running", "paused")
            }
        )
        self._polled_at = time.monotonic()
        return self._workers

    def _announce(self, left_out: dict[str, str]) -> None:
        """Tell the user which workers have been excluded or readmitted since the previous poll."""
        for address in left_out.keys() - self._left_out.keys():
            self._say(f"Worker {address} {left_out[address].removesuffix('.')}. It is left out.")
        for address in self._left_out.keys() & self._workers.keys():
            self._say(f"Worker {address} has recovered, and is taken back.")
        self._left_out = left_out

    def _say(self, text: str) -> None:
        if text != self._last_message:
            self._last_message = text
            self._tell(text)

    def _lost(self, cause: object) -> ClusterError:
        """Record that the scheduler is lost, and return the error to raise."""
        self._lost_reason = cause = str(cause) or f"no answer in {self.timeout:g} s"
        return ClusterError(f"Lost the scheduler ({cause}). Start it again, and run the same command.")


async def _results(futures: Sequence[Future]) -> list[Any]:
    """Return the futures' results, each of which is fetched as soon as it is ready.

    Unlike `Client.gather`, this coroutine can be cancelled without errors being logged.
    """
    return await asyncio.gather(*futures)

"""Which workers can be used, and waiting for them and for their results. Every wait says what it is for, and ends."""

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

POLL = 0.5  # The list of workers is read again after this many seconds, or less often during a long wait.
Tell = Callable[[str], None]
# With its setting no-workers-timeout, dask fails a task that waits for a worker with one of these errors.
NO_WORKER = (NoValidWorkerError, NoWorkerError)


class WorkersChanged(Exception):
    """A worker that the job counted on is gone, or has been left out."""


def _seconds(name: str, default: str) -> float:
    try:
        return parse_timedelta(value := dask.config.get(name, default))
    except (KeyError, ValueError, IndexError):
        raise DpolyError(
            f"dask's setting {name} needs a time such as 90s, 10m or 1h, not {value!r}."
        ) from None


class Watch:
    """`tell` gets a sentence whenever a worker is left out or taken back, or a wait goes on.

    `unfit` is set by a job that not every worker is large enough for. It gives the reason against one, or None.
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
        # This frees what the job keeps on the workers. Paused workers may need that in order to recover.
        self.vacate: Callable[[], None] = lambda: None
        self.shares: dict[str, dict[str, Any]] = {}  # For each worker, this has its part in the present job.
        self._waiting: str | None = None
        self._answered, self._quiet = time.monotonic(), dict[str, float]()
        self._workers: dict[str, Worker] = {}
        self._left_out: dict[str, str] = {}
        self._looked, self._told = -math.inf, ""
        # The first number changes when a block is finished, and the second when any task changes.
        self._pulse = 0, 0
        self._demand: list[Future] = []
        # Once the scheduler is lost, this holds the reason, so that no later call waits for it.
        self._gone = ""
        if complaint := version_complaint(self.ask(client.run_on_scheduler, eval, VERSION)):
            raise ClusterError(f"The scheduler {client.scheduler_info(0)['address']} {complaint}")

    def figures(self) -> dict[str, Any]:
        """What the job waits for, if anything, since when, and its workers. Any thread may call this."""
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
        """Call a method of the client with a time limit."""

        async def call() -> Any:  # on the client's loop, its methods return awaitables
            return await method(*args, **kwargs)

        if self._gone or self.client.status != "running":
            raise self._lost(self._gone or "the connection is closed")
        try:
            return self.client.sync(call, callback_timeout=self.timeout)
        except (OSError, RuntimeError, CancelledError) as error:
            raise self._lost(error) from error

    def workers(self, fresh: bool = False, strict: bool = False) -> dict[str, Worker]:
        """The workers that can be used now, waiting for one if there is none.

        With `strict`, it is an error that one fails its checks, or that all are unfit.
        """
        if not (fresh or strict) and self._workers and time.monotonic() - self._looked < POLL:
            return self._workers
        start = time.monotonic()
        while not self._look(strict):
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
        """Make an adaptive cluster grow to so many workers of so many threads, and stay so until `end_job`.

        It grows by the time that waiting tasks would take. These wait for a resource that no worker has.
        """
        each = _seconds("distributed.adaptive.target-duration", "5s") / _seconds(
            "distributed.scheduler.unknown-task-duration", "500ms"
        )
        # Half a worker less leaves room for the job's own tasks, since the cluster rounds up.
        if (more := math.ceil((workers - 0.5) * threads * each) - len(self._demand)) > 0:
            name = f"{PREFIX}wants-workers-{uuid.uuid4().hex}"
            keys = [(name, i) for i in range(more)]
            self._demand += self.client.map(int, range(more), key=keys, resources={name: 1})

    def end_job(self) -> None:
        """Stop asking workers for what a job needed."""
        self.unfit, self.vacate = lambda worker: None, lambda: None
        self.vetting.forget_checks()
        while self._demand:
            self._demand.pop().release()

    def gather(self, futures: Sequence[Future], relying_on: Collection[str]) -> list[Any]:
        """The results of futures. Raises WorkersChanged if one of `relying_on` is lost meanwhile."""
        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        pending = asyncio.run_coroutine_threadsafe(_results(futures), loop)

        def relied_on() -> None:
            if not self._look(strict=False).keys() >= set(relying_on):
                raise WorkersChanged
            for held_up_by in self.health.waits(time.monotonic())[:1]:
                self._waiting = f"Waiting for {held_up_by}."
                self._say(self._waiting)
            for address in self._quiet.keys() & set(relying_on):
                self._waiting = (
                    f"Waiting for worker {address}, which has been silent for {self._quiet[address]:.0f} s."
                )

        try:
            self._wait(
                lambda seconds: bool(wait([pending], seconds).done) or pending.cancelled(), relied_on, 0
            )
            self._waiting, self._answered = None, time.monotonic()
            return pending.result()
        except CancelledError as error:
            self._look(strict=False)  # This raises if it is the scheduler that is gone.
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

        def release_chunks() -> None:
            self.workers(fresh=True)
            if silent := [
                address for address, seconds in self._quiet.items() if seconds >= self.health.silence
            ]:
                self.ask(self.client.run_on_scheduler, forget, silent)
            if time.monotonic() - start > self.health.silence / 2:
                self._waiting = "Waiting for dask to compute the arrays."
                self._say(self._waiting)

        if pending:
            release_chunks()
        self._wait(computed, release_chunks, 1)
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

    def _wait(self, done_within: Callable[[float], bool], check: Callable[[], Any], pulse: int) -> None:
        """Wait for as long as that part of the pulse keeps changing, and call `check` now and then."""
        start = moved = time.monotonic()
        while not done_within(min(POLL + (time.monotonic() - start) / 4, max(self.health.silence / 8, POLL))):
            before = self._pulse[pulse]
            check()
            moved = moved if self._pulse[pulse] == before else time.monotonic()
            if time.monotonic() - moved > self.health.stall + self.health.silence:
                raise ClusterError(
                    f"Nothing has advanced on the cluster for {self.health.stall:g} s. Its dashboard shows what the "
                    "workers are doing. To wait longer, set DASK_DPOLY__STALL=1h."
                )

    def _look(self, strict: bool) -> dict[str, Worker]:
        sightings, transitions = self.ask(self.client.run_on_scheduler, census)
        if given_up := [future for future in self._demand if future.status == "error"]:
            self.ask(self.client.retry, given_up)
        self._pulse = sum(seen.progress for seen in sightings.values()), transitions
        faults = self.health.update(sightings, time.monotonic())
        self._quiet = {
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
        self._looked = time.monotonic()
        return self._workers

    def _announce(self, left_out: dict[str, str]) -> None:
        for address in left_out.keys() - self._left_out.keys():
            self._say(f"Worker {address} {left_out[address].removesuffix('.')}. It is left out.")
        for address in self._left_out.keys() & self._workers.keys():
            self._say(f"Worker {address} has recovered, and is taken back.")
        self._left_out = left_out

    def _say(self, text: str) -> None:
        if text != self._told:
            self._told = text
            self._tell(text)

    def _lost(self, cause: object) -> ClusterError:
        self._gone = cause = str(cause) or f"no answer in {self.timeout:g} s"
        return ClusterError(f"Lost the scheduler ({cause}). Start it again, and run the same command.")


async def _results(futures: Sequence[Future]) -> list[Any]:
    """Each is fetched as soon as it is ready. Unlike `Client.gather`, this can be cancelled quietly."""
    return await asyncio.gather(*futures)

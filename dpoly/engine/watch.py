"""Knowing which workers are alive, and never waiting on a cluster for ever."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Future

from dpoly import __version__
from dpoly.engine.protocol import Worker
from dpoly.errors import ClusterError

POLL = 0.5  # The list of workers is read again after this many seconds.

# Sent as text, so that it also runs where dpoly cannot be imported.
_VERSION = "__import__('importlib.util').util.find_spec('dpoly') and __import__('dpoly').__version__"


class WorkersChanged(Exception):
    """A worker that the job counted on is gone or silent."""


class Watch:
    """The usable workers of a cluster. Each is vetted once, when it is first seen."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.timeout = parse_timedelta(dask.config.get("dpoly.timeout", "60s"))
        self.silence = parse_timedelta(dask.config.get("dpoly.worker-silence", "20s"))
        self._workers: dict[str, Worker] = {}
        self._vetted: set[str] = set()
        self._checks: list[Callable[[list[str]], None]] = [self._check_versions]
        self._looked = -float("inf")
        # Once the scheduler is lost, this holds the reason, so that no later call waits for it.
        self._gone = ""
        version = self.ask(client.run_on_scheduler, eval, _VERSION)
        _check_version(f"The scheduler {client.scheduler_info(0)['address']}", version)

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

    def workers(self, fresh: bool = False) -> dict[str, Worker]:
        """The workers now, waiting for one if there is none."""
        if not fresh and time.monotonic() - self._looked < POLL:
            return self._workers
        deadline = time.monotonic() + self.timeout
        while not self._look():
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster has had no workers for {self.timeout:g} s. Start some and run the command "
                    "again, or wait longer with DASK_DPOLY__TIMEOUT=10min."
                )
            time.sleep(POLL / 2)
        return self._workers

    def require(self, check: Callable[[list[str]], None]) -> None:
        """Run `check` on the workers now, and on each that joins later. It raises to refuse one."""
        check(list(self.workers(fresh=True)))
        self._checks.append(check)

    def forget_checks(self) -> None:
        """Stop asking new workers for what an ended job needed."""
        del self._checks[1:]

    def run(self, workers: list[str], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """`function(*args)` on these workers, leaving out any that has just died."""
        return self.ask(self.client.run, function, *args, workers=workers, on_error="ignore")

    def gather(self, futures: Sequence[Future], relying_on: frozenset[str] = frozenset()) -> list[Any]:
        """The results of futures. Raises WorkersChanged if one of `relying_on` is lost meanwhile."""
        loop = self.client.loop.asyncio_loop  # type: ignore[union-attr]
        pending = asyncio.run_coroutine_threadsafe(_results(futures), loop)
        try:
            while not wait([pending], POLL).done and not pending.cancelled():
                if not relying_on <= self.workers(fresh=True).keys():
                    raise WorkersChanged
            return pending.result()
        except CancelledError as error:
            self.workers(fresh=True)  # raises if it is the scheduler that is gone
            raise WorkersChanged from error
        finally:
            pending.cancel()

    def _look(self) -> dict[str, Worker]:
        info = self.ask(lambda: self.client.scheduler.identity(n_workers=-1))["workers"]
        now = self.ask(self.client.run_on_scheduler, time.time)  # `last_seen` is on the scheduler's clock
        self._workers = {
            address: Worker(worker["nthreads"], worker["memory_limit"] or 0)
            for address, worker in info.items()
            if worker["status"] in ("running", "paused") and now - worker["last_seen"] < self.silence
        }
        if new := sorted(self._workers.keys() - self._vetted):
            for check in self._checks:
                check(new)
            self._vetted.update(new)
        self._looked = time.monotonic()
        return self._workers

    def _check_versions(self, workers: list[str]) -> None:
        for address, version in self.run(workers, eval, _VERSION).items():
            _check_version(f"Worker {address}", version)

    def _lost(self, cause: object) -> ClusterError:
        self._gone = cause = str(cause) or f"no answer in {self.timeout:g} s"
        return ClusterError(f"Lost the scheduler ({cause}). Start it again, and run the same command.")


async def _results(futures: Sequence[Future]) -> list[Any]:
    """Each is fetched as soon as it is ready. Unlike `Client.gather`, this can be cancelled quietly."""
    return await asyncio.gather(*futures)


def _check_version(host: str, version: str | None) -> None:
    if version != __version__:
        has = f"has dpoly {version}" if version else "does not have dpoly"
        raise ClusterError(f"{host} {has}. Install dpoly {__version__} there, as on this machine.")

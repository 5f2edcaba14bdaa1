"""Sending a run's progress to the dashboard on the scheduler. If that fails, the run goes on without it."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client

from dpoly.errors import ClusterError
from dpoly.monitor.dashboard import TOPIC, Runs
from dpoly.monitor.record import Record
from dpoly.monitor.run import Run

# The seconds between two updates that the driver sends to the scheduler.
UPDATE_SECONDS = 0.5
# The seconds that the driver waits for the scheduler to accept an update.
ANSWER_SECONDS = 3.0


@contextmanager
def published(client: Client, ask: Callable[..., Any], run: Run) -> Iterator[None]:
    """Keeps the run up to date on the dashboard until the `with` block ends.

    `ask(method, *args)` must call a method of the client with a time limit.
    """
    try:
        ask(client.register_plugin, Runs())
    # Registering the plugin uses dask's internals, so any type of exception is possible.
    except Exception as error:
        # No warning is given for a lost scheduler, because the engine reports that error.
        if not isinstance(error, ClusterError):
            warnings.warn(f"The /dpoly page is not available ({error}). Training goes on.", stacklevel=1)
        publisher = None
    else:
        (publisher := _Publisher(client, run)).start()
    try:
        yield
    finally:
        if publisher is not None:
            publisher.ended.set()
            publisher.join(2 * ANSWER_SECONDS)


class _Publisher(threading.Thread):
    """A thread that sends the run's state to the scheduler at fixed intervals, whatever the run is doing.

    The dashboard can therefore take silence to mean that the driver is unreachable.
    """

    def __init__(self, client: Client, run: Run) -> None:
        super().__init__(name="dpoly-publisher", daemon=True)
        self._client, self._run, self.ended = client, run, threading.Event()
        self._sent: list[Record] | None = []

    def run(self) -> None:
        self._send()
        while not self.ended.wait(UPDATE_SECONDS):
            self._send()
        self._send()

    def _send(self) -> None:
        # Normally only the new records are sent. All are sent again if the last send failed, or if those
        # already sent are not a prefix of the list, as when a resumed fit inserts its earlier records first.
        records, sent, self._sent = list(self._run.records), self._sent, None
        first = len(sent) if sent and records[: len(sent)] == sent else 0
        news: dict[str, Any] = self._run.figures(first) | {"client": self._client.id, "first_record": first}
        news["records"] = news["records"][: len(records) - first]

        async def log() -> None:
            await self._client.log_event(TOPIC, news)

        # Errors are ignored here, because the engine reports a lost scheduler.
        with suppress(Exception):
            if self._client.status == "running":
                self._client.sync(log, callback_timeout=ANSWER_SECONDS)
                self._sent = records

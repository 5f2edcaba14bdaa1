"""Sending a run's figures to the scheduler's page. If that fails, the run goes on without the page."""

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

NEWS_SECONDS = 0.5
ANSWER_SECONDS = 3.0


@contextmanager
def published(client: Client, ask: Callable[..., Any], run: Run) -> Iterator[None]:
    """Shows the run on the page until the block ends. `ask(method, *args)` calls the client with a time limit."""
    try:
        ask(client.register_plugin, Runs())
    except Exception as error:  # This or a future dask may raise anything.
        if not isinstance(error, ClusterError):  # A lost scheduler is the engine's to report.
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
    """News goes out at a steady pace, whatever the run is doing, so silence means that the driver is out of reach."""

    def __init__(self, client: Client, run: Run) -> None:
        super().__init__(name="dpoly-publisher", daemon=True)
        self._client, self._run, self.ended = client, run, threading.Event()
        self._sent: list[Record] | None = []

    def run(self) -> None:
        self._send()
        while not self.ended.wait(NEWS_SECONDS):
            self._send()
        self._send()

    def _send(self) -> None:
        # A resumed fit puts earlier records first, and after a failure it is unknown what has arrived.
        records, sent, self._sent = list(self._run.records), self._sent, None
        first = len(sent) if sent and records[: len(sent)] == sent else 0
        news: dict[str, Any] = self._run.figures(first) | {"client": self._client.id, "first_record": first}
        news["records"] = news["records"][: len(records) - first]

        async def log() -> None:
            await self._client.log_event(TOPIC, news)

        with suppress(Exception):  # A lost scheduler is the engine's to report.
            if self._client.status == "running":
                self._client.sync(log, callback_timeout=ANSWER_SECONDS)
                self._sent = records

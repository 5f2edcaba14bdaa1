"""A fit's records, and who is told of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend, Engine
from dpoly.monitor.record import Record

Observer = Callable[[Record], None]


class Log:
    """Seconds and rounds count from the start of the fit, through any resumption."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self.records: list[Record] = []
        self._observers, self._start = observers, time.perf_counter()
        self._earlier_rounds, self._earlier_passes, self._mark = 0, 0, (self._start, 0)

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def rounds(self, engine: Engine) -> int:
        return self._earlier_rounds + engine.rounds

    def record(self, engine: Engine, phase: str, **figures: Any) -> Record:
        now, (before, visited) = time.perf_counter(), self._mark
        rate = (engine.rows_visited - visited) / max(now - before, 1e-9)
        self._mark = (now, engine.rows_visited)
        passes = self._earlier_passes + engine.passes
        self.records.append(
            Record(phase, self.seconds(), self.rounds(engine), rate, passes=passes, **figures)
        )
        return self.records[-1]

    def tell(self, record: Record) -> None:
        for observer in self._observers:
            observer(record)

    def add(self, engine: Engine, phase: str, **figures: Any) -> None:
        self.tell(self.record(engine, phase, **figures))

    def count_earlier(self, engine: Engine) -> None:
        """Add the work of an engine that the fit has given up."""
        self._earlier_rounds += engine.rounds
        self._earlier_passes += engine.passes
        self._mark = (self._mark[0], 0)

    def insert_earlier(self, records: Sequence[Record]) -> None:
        """Put the records of the run that this one resumes before its own."""
        last = records[-1]
        self._start -= last.seconds
        self._earlier_rounds += last.rounds
        self._earlier_passes += last.passes
        own = [
            replace(
                r,
                seconds=r.seconds + last.seconds,
                rounds=r.rounds + last.rounds,
                passes=r.passes + last.passes,
            )
            for r in self.records
        ]
        self.records = [*records, *own]


@contextmanager
def announced(backend: Backend, name: str, settings: dict[str, Any]) -> Iterator[list[Observer]]:
    """On a cluster, a span for the run's tasks, and an observer that shows it on the dashboard."""
    if isinstance(backend, LocalBackend):
        yield []
        return
    from distributed import span

    from dpoly.engine.cluster import ClusterBackend
    from dpoly.monitor.dashboard import published

    assert isinstance(backend, ClusterBackend)
    with published(backend.client, backend.watch.ask, name, settings) as observer, span(f"dpoly {name}"):
        yield [observer]

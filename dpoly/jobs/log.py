"""Recording a run: a fit's progress records, the observers that receive them, and the run's final status."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend, Engine
from dpoly.files import text_without_secrets
from dpoly.monitor.record import Record
from dpoly.monitor.run import Run

Observer = Callable[[Record], None]


class Log:
    """Adds a fit's progress records to its `Run`, and passes each to the observers.

    A record's seconds, rounds and passes are totals since the fit began, including any work before a
    checkpoint.
    """

    def __init__(self, observers: Sequence[Observer], run: Run | None = None) -> None:
        self.run = run or Run("train", "fit")
        self.run.gauges.append(self._totals)
        self._observers, self._start = observers, time.perf_counter()
        self._engine: Engine | None = None
        self._earlier_rounds, self._earlier_passes, self._mark = 0, 0, (self._start, 0)

    def follow(self, engine: Engine | None) -> None:
        """Start counting the rounds and passes of `engine`, on top of the totals of the engines used before it."""
        totals = self._totals()
        self._engine, self._earlier_rounds, self._earlier_passes = engine, totals["rounds"], totals["passes"]
        self._mark = (self._mark[0], 0)

    def _totals(self) -> dict[str, Any]:
        engine = self._engine
        return {
            "seconds": time.perf_counter() - self._start,
            "rounds": self._earlier_rounds + (engine.rounds if engine else 0),
            "passes": self._earlier_passes + (engine.passes if engine else 0),
        }

    def record(self, phase: str, **figures: Any) -> Record:
        """Build a record with the current totals and the rows per second since the last record. `add` logs it."""
        assert self._engine is not None
        now, (before, visited) = time.perf_counter(), self._mark
        rate = (self._engine.rows_visited - visited) / max(now - before, 1e-9)
        self._mark = (now, self._engine.rows_visited)
        return Record(phase, rows_per_second=rate, **self._totals(), **figures)

    def add(self, record: Record) -> None:
        self.run.records.append(record)
        for observer in self._observers:
            observer(record)

    def insert_earlier(self, records: Sequence[Record]) -> None:
        """Put the records from a checkpoint before this run's records, and continue the totals from them."""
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
            for r in self.run.records
        ]
        self.run.records = [*records, *own]


@contextmanager
def announced(backend: Backend, run: Run) -> Iterator[Run]:
    """Track `run` for the duration of a `with` block, and set its final status when the block ends.

    On a cluster the run is also published to the dashboard, and its tasks are grouped in a dask span.
    """
    with ExitStack() as stack:
        if not isinstance(backend, LocalBackend):
            from distributed import span

            from dpoly.engine.cluster import ClusterBackend
            from dpoly.monitor.publisher import published

            assert isinstance(backend, ClusterBackend)
            run.gauges.append(backend.watch.figures)
            stack.enter_context(published(backend.client, backend.watch.ask, run))
            stack.enter_context(span(f"dpoly {run.name}"))
        try:
            yield run
        except BaseException as error:
            reason = text_without_secrets(str(error) or type(error).__name__)
            run.notes = [text_without_secrets(note) for note in getattr(error, "__notes__", [])]
            run.status = "interrupted" if isinstance(error, KeyboardInterrupt) else f"failed: {reason}"
            raise
        run.status, run.progress = "finished", 1.0

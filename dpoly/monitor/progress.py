"""Progress on standard error: a live line on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import Progress as LiveProgress
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from dpoly.monitor.record import Record
from dpoly.monitor.run import Run

T = TypeVar("T")
# Outside a terminal, progress on one activity is printed at most once in this many seconds. An estimate of
# the time left is shown only if it is longer than this.
PLAIN_SECONDS = 2.0
_TOPICS = {
    "loaded": "whitening",
    "whitened": "fitting the affine part",
    "search": "choosing alpha",
    "fit": "fitting",
    "layers": "training product layers",
}


class Progress:
    """Shows progress on standard error. If `run` is set, each status is also copied to that `Run`."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        live = self._console.is_terminal and not quiet
        self._live = LiveProgress(
            *columns, console=self._console, transient=True, disable=not live, redirect_stdout=False
        )
        self._task = self._live.add_task("")
        self._topic, self._printed = "", 0.0
        self.run: Run | None = None

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._live.disable:
            self._live.stop()

    def say(self, text: str) -> None:
        """Prints a permanent line, which later progress does not overwrite."""
        self._console.print(text)

    def status(self, topic: str, detail: str = "") -> None:
        if self.run is not None:
            self.run.activity, self.run.detail = topic, detail
        self._show(topic, detail)

    def _show(self, topic: str, detail: str) -> None:
        if self.run is not None and (left := self.run.seconds_left) and left > PLAIN_SECONDS:
            detail += f", about {left:.0f} s left" if left < 100 else f", about {left / 60:.0f} min left"
        text = f"{topic}: {detail}" if detail else topic
        self._live.update(self._task, description=text)
        if self._live.disable and (topic != self._topic or time.monotonic() - self._printed > PLAIN_SECONDS):
            self._topic, self._printed = topic, time.monotonic()
            self.say(text)

    def track(self, topic: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yields the `items`, and shows how many of the `total` have arrived."""
        self.status(topic)
        since = time.monotonic(), 0.0
        for done, item in enumerate(items, 1):
            if self.run is not None:
                self.run.advance(done / total, since)
            self.status(topic, f"{done:,} of {total:,}")
            yield item

    def __call__(self, record: Record) -> None:
        if record.phase == "done":
            return
        parts = [
            record.layers and f"{record.layers} layers on {record.rows:,} rows",
            record.neurons is not None and f"{record.neurons} neurons on {record.rows:,} rows",
            record.alpha is None
            and record.linear_alpha is not None
            and f"linear alpha {record.linear_alpha:.3g}",
            record.alpha is not None and f"alpha {record.alpha:.3g}",
            record.cube_alpha is not None and f"cube alpha {record.cube_alpha:.3g}",
            record.objective is not None and f"objective {record.objective:.5g}",
            record.validation_error is not None and f"validation error {record.validation_error:.2%}",
            record.validation_error is None
            and record.validation_loss
            and f"validation loss {record.validation_loss:.4g}",
            record.step and f"step {record.step}, round {record.rounds}",
        ]
        self._show(_TOPICS[record.phase], ", ".join(str(part) for part in parts if part))

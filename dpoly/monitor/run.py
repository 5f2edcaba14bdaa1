"""`Run`, the one description of a command's progress and result.

The terminal's progress line, the JSON result, the dashboard and the report all read it.
"""

import itertools
import json
import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dpoly.monitor.record import Record

# The explanation that the dashboard and the report show for each stop reason.
ADVICE = {
    "converged": "No new neuron pays for its penalty, and descent has settled.",
    "max_neurons": "Every neuron is in use. More (--neurons, n_neurons) may fit better.",
    "max_iter": "The iterations ran out before descent settled. Allow more (--max-iter), or raise alpha.",
    "max_seconds": "The time limit cut the fit short. Allow more (--max-seconds); "
    "with a checkpoint, the fit goes on from here.",
    "early_stopping": "The validation score had stopped improving, so the best step was kept.",
}
# The time left is estimated only once this fraction of the work has been timed.
LEAST_SHARE = 0.08
_SHOWN: tuple[str, ...] = (
    "id",
    "command",
    "name",
    "data",
    "output",
    "settings",
    "data_options",
    "checkpoint",
    "started",
    "status",
    "activity",
    "detail",
)
_SHOWN += ("stage", "stages", "progress", "validation", "result", "notes")
_PHASES = {"loaded": "load", "whitened": "whiten", "search": "choose alpha", "fit": "fit", "layers": "layers"}


@dataclass
class Run:
    """The state of one command, or of one estimator's fit. No URL in it has a password or a query string.

    - data_options: the options given for reading the data, with any validation set and warm start.
    - checkpoint: the folder given for checkpoints.
    - status: "running", "finished", "interrupted", or "failed: " followed by the reason.
    - notes: the notes of the exception that ended the run, which tell where a checkpoint was saved.
    - progress: the fraction of the work that is done.
    - finish: the expected time of the end, on the clock of `time.monotonic`.
    - validation: the validation scores of the best model so far.
    - result: what the command prints when it ends.
    - gauges: functions that return further live values, which change between one record and the next.
    """

    command: str
    name: str
    data: str | None = None
    output: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    data_options: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.time)
    status: str = "running"
    notes: list[str] = field(default_factory=list)
    activity: str = "starting"
    detail: str = ""
    stage: int = 0
    stages: int = 0
    progress: float | None = None
    finish: float | None = None
    records: list[Record] = field(default_factory=list)
    score_seconds: float = 0.0
    validation: dict[str, Any] | None = None
    result: dict[str, Any] | None = None
    gauges: list[Callable[[], dict[str, Any]]] = field(default_factory=list)

    def advance(self, share: float, since: tuple[float, float], deadline: float = math.inf) -> None:
        """Records that the fraction `share` of the work is done, and updates the expected time of the end.

        `since` is an earlier time and the fraction that was done then, from which the speed is measured.
        """
        now, self.progress = time.monotonic(), max(share, self.progress or 0) if self.stages else share
        if share > since[1] + LEAST_SHARE:
            self.finish = min(now + (now - since[0]) * (1 - share) / (share - since[1]), deadline)

    @property
    def seconds_left(self) -> float | None:
        """The estimated seconds left, or None without an estimate, after the estimated end, or once ended."""
        left = (self.finish or 0) - time.monotonic()
        return left if left > 0 and self.status == "running" else None

    def figures(self, first_record: int = 0) -> dict[str, Any]:
        """The run as plain JSON values, with only the records from the index `first_record` on."""
        records, result = list(self.records), self.result or {}
        found = {name: getattr(self, name) for name in _SHOWN}
        found |= {"seconds": time.time() - self.started, "seconds_left": self.seconds_left}
        for gauge in self.gauges:
            found |= gauge()
        if "fit_seconds" in result:
            found |= {"seconds": result["fit_seconds"], "rounds": result["rounds"]}
        found |= {
            "advice": ADVICE.get(result.get("stop_reason", "")),
            "phase_seconds": _phase_seconds(records, self.score_seconds),
            "records": [asdict(record) for record in records[first_record:]],
        }
        # NaN and infinity become None, because a browser's JSON parser rejects them.
        return json.loads(json.dumps(found, default=_plain), parse_constant=lambda name: None)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def _phase_seconds(records: Sequence[Record], score_seconds: float) -> dict[str, float]:
    """The seconds spent in each phase of the fit, with the final scoring as a phase of its own."""
    phases: dict[str, float] = {}
    for record, (start, end) in zip(
        records, itertools.pairwise([0.0, *(r.seconds for r in records)]), strict=True
    ):
        name = _PHASES.get(record.phase, "layers" if "layers" in phases else "fit")
        phases[name] = phases.get(name, 0.0) + end - start - score_seconds * (record.phase == "done")
    return phases | ({"score": score_seconds} if score_seconds else {})

"""The one record of a run, from which the terminal, the JSON result, the page and the report take their figures."""

import itertools
import json
import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dpoly.monitor.record import Record

ADVICE = {
    "converged": "No new neuron pays for its penalty, and descent has settled.",
    "max_neurons": "Every neuron is in use. More (--neurons, n_neurons) may fit better.",
    "max_iter": "The iterations ran out before descent settled. Allow more (--max-iter), or raise alpha.",
    "max_seconds": "The time limit cut the fit short. Allow more (--max-seconds); "
    "with a checkpoint, the fit goes on from here.",
    "early_stopping": "The validation score had stopped improving, so the best step was kept.",
}
LEAST_SHARE = 0.08  # The time left is not estimated from a smaller share of the work.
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
    """A command, or an estimator's fit. `status` is "running", "finished", "interrupted", or "failed: " and why.

    `progress` is the share of the work that is done, and `finish` the expected end, by `time.monotonic`. `validation`
    is the score of the best model so far, and `result` what the command prints. Each of `gauges` gives further
    figures that change between records. `data_options` are those given for reading the data, with any validation set
    and warm start, and `checkpoint` is the folder given for checkpoints. No URL in a run has a password or a query.
    `notes` are those of the error or interruption that ended the run, which tell where a checkpoint was saved.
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
        """`since` is an earlier time and the share that was done then, which give the pace."""
        now, self.progress = time.monotonic(), max(share, self.progress or 0) if self.stages else share
        if share > since[1] + LEAST_SHARE:
            self.finish = min(now + (now - since[0]) * (1 - share) / (share - since[1]), deadline)

    @property
    def seconds_left(self) -> float | None:
        """None also once the estimate has proved too short."""
        left = (self.finish or 0) - time.monotonic()
        return left if left > 0 and self.status == "running" else None

    def figures(self, first_record: int = 0) -> dict[str, Any]:
        """Plain JSON values, with the records from that one on."""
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
        # A browser reads no NaN or infinity.
        return json.loads(json.dumps(found, default=_plain), parse_constant=lambda name: None)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def _phase_seconds(records: Sequence[Record], score_seconds: float) -> dict[str, float]:
    phases: dict[str, float] = {}
    for record, (start, end) in zip(
        records, itertools.pairwise([0.0, *(r.seconds for r in records)]), strict=True
    ):
        name = _PHASES.get(record.phase, "layers" if "layers" in phases else "fit")
        phases[name] = phases.get(name, 0.0) + end - start - score_seconds * (record.phase == "done")
    return phases | ({"score": score_seconds} if score_seconds else {})

"""The figures of a fit at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Record:
    """`phase` is "loaded", "whitened", "search", "fit", "layers" or "done". `seconds` and `rounds` are totals.

    `rows` is how many the step used. A figure that the step did not compute is None. `validation_score`
    is an accuracy, or for amounts the share of a constant's loss that is explained. `kept` tells that the step's trial
    was the best so far.
    """

    phase: str
    seconds: float
    rounds: int
    rows_per_second: float
    step: int = 0
    rows: int | None = None
    neurons: int | None = None
    alpha: float | None = None
    objective: float | None = None
    leading_eigenvalue: float | None = None
    validation_loss: float | None = None
    validation_error: float | None = None
    gap: float | None = None
    linear_alpha: float | None = None
    cube_alpha: float | None = None
    passes: int = 0
    validation_score: float | None = None
    kept: bool = False
    layers: int = 0

"""A progress record: the measurements of a fit at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Record:
    """The measurements after one step of a fit. Any that the step did not compute is None.

    - phase: "loaded", "whitened", "search", "fit", "layers" or "done".
    - seconds, rounds: totals since the fit began. A round is a pass over the data that runs on the workers.
    - rows: the number of rows that the step used.
    - gap: the duality gap.
    - validation_score: the accuracy, or in a regression the fraction of a constant prediction's loss that the
      model explains.
    - kept: whether the model that the step tried was the best so far.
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

"""The values that a fit passes along. A `State` holds all that is needed to go on from it."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.linalg.krylov import Floats
from dpoly.linalg.lbfgs import Descent
from dpoly.models.network import Network


@dataclass(frozen=True)
class Penalty:
    """The ridge on the linear weights, and the penalties on squares and cubes. Infinity admits no such unit.

    In a unit, a sparse count's weight is penalised by its frequency to the power `frequency_power`.
    """

    linear: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0
    frequency_power: float = 0.0

    @property
    def admits_units(self) -> bool:
        return min(self.squares, self.cubes) < math.inf

    def times(self, factor: float) -> "Penalty":
        return replace(
            self, linear=self.linear * factor, squares=self.squares * factor, cubes=self.cubes * factor
        )

    def up_to(self, degree: int) -> "Penalty":
        """The penalty that admits no unit of a higher degree."""
        return replace(
            self,
            squares=self.squares if degree > 1 else math.inf,
            cubes=self.cubes if degree > 2 else math.inf,
        )

    def finite(self) -> dict[str, float | None]:
        """The terms by name, with None for infinity, which JSON cannot hold."""
        return {term: float(value) if math.isfinite(value) else None for term, value in asdict(self).items()}

    def costs(self, network: Network, scales: Floats | float = 1.0) -> dict[str, float]:
        """What each term adds to the objective of the refined solver. `scales` are those of `Problem.rescaled`."""
        linear, rescaled = network.layer[: network.n_outputs], replace(network, layer=network.layer / scales)
        squares, cubes = np.split(self.on_units(network) * rescaled.strengths(), [network.n_squares])
        return {
            "linear": self.linear / 2 * float(np.sum(linear**2)),
            "squares": squares.sum(),
            "cubes": cubes.sum(),
        }

    def on_units(self, network: Network) -> Floats:
        return np.repeat([self.squares, self.cubes], [network.n_squares, network.n_cubes])


@dataclass(frozen=True)
class Sweep:
    """Stochastic descent for `rounds` rounds, in each of which `shares` shares take `steps` steps.

    The rows' keys are cut into `windows`, and each round takes the next of those, from the one numbered `first` on.
    If the sweep `anneals`, its rate falls steadily to 0. Greedy steps run on a sample of `sample_rows` rows, and
    any validation on at most `scored_rows`.
    """

    shares: int
    steps: int
    rounds: int
    windows: int
    first: int
    anneals: bool
    sample_rows: float
    scored_rows: float

    def __str__(self) -> str:
        rate = "falling" if self.anneals else "steady"
        return f"{self.rounds / self.windows:.2g} passes in {self.rounds} rounds, at a {rate} rate"

    def window(self, rows: Rows, turn: int) -> Rows:
        return rows.window((self.first + turn) / self.windows, 1 / self.windows)

    def paces(self, turn: int) -> Floats:
        """For each step of a round, its part of the full rate."""
        return 1 - self.anneals * (turn + (np.arange(self.steps) + 0.5) / self.steps) / self.rounds


@dataclass(frozen=True)
class Effort:
    """How much work one step of a solver does.

    It adds up to `block` units, and with `exchange` they may take the place of weaker ones. It then descends
    for at most `iterations`, while each gains `tol` of the objective. With `focus` it looks for units on the
    rows that matter, and also descends on those unless it is `exact`. With `restart`, a trial first drops the
    units that it was given. With `integers`, products with rows of bytes may be rounded too. With a `sweep`,
    the descent is stochastic, and counts as one iteration.
    """

    iterations: int
    tol: float
    block: int
    focus: bool = False
    exact: bool = False
    exchange: bool = False
    restart: bool = False
    integers: bool = False
    sweep: Sweep | None = None


@dataclass(frozen=True)
class Progress:
    """How far a step got. `leading` is its best candidate's score, if it looked for any.

    `complete` tells that no further unit is worth adding, or that there is no room for one. The other figures
    are those of the step's `Descent`.
    """

    objective: float | None = None
    leading: float | None = None
    complete: bool = False
    iterations: int = 0
    converged: bool = False
    rate: float = 0.0

    @classmethod
    def of(cls, descent: Descent, leading: float | None, complete: bool) -> "Progress":
        return cls(descent.value, leading, complete, descent.iterations, descent.converged, descent.rate)

    @property
    def settled(self) -> bool:
        return self.complete and self.converged


Step = tuple[Network, Progress]


@dataclass(frozen=True)
class Validation:
    """Means over about `rows` validation rows: the loss, the loss's metric, and for classes the error rate.

    `constant_score` is the metric of a constant prediction. `lead` is what the score gains over that of the best trial
    before, on the same rows, with each row's part limited so that none decides it. `standard_error` is the lead's.
    """

    rows: float
    loss: float
    score: float
    constant_score: float
    standard_error: float
    error: float | None = None
    lead: float = 0.0


@dataclass(frozen=True)
class Trial:
    """A penalty, and the network that was fitted with it for each validation split.

    `penalty` is the one for all rows, which the stage multiplied by `penalty_factor`. `rows`, `progress` and
    the penalty's `costs` are those of the first network, and `validation` is over all splits. A network may have
    up to `room` units, or where that is 0 as many as the settings give.
    """

    penalty: Penalty
    networks: tuple[Network, ...]
    penalty_factor: float = 1.0
    rows: int = 0
    progress: Progress = Progress()
    validation: Validation | None = None
    costs: dict[str, float] = field(default_factory=dict)
    room: int = 0

    @property
    def network(self) -> Network:
        return self.networks[0]

    def share_of(self, term: str) -> float:
        """The share of the objective that one term of the penalty makes up."""
        return self.costs.get(term, 0.0) / self.progress.objective if self.progress.objective else 0.0

    @property
    def score(self) -> float:
        return math.inf if self.validation is None else self.validation.score


@dataclass(frozen=True)
class State:
    """A fit after `step` trials. Networks are in whitened coordinates.

    `chosen` is the best trial so far, and `latest` the last. `stage` indexes the plan's stages, and within
    that stage the fit has used `trials` and `iterations`, and has had `misses` trials without a gain.
    `last_gain` is the share of the validation score that the last trial gained, or the best one so far while a walk
    waits for its first units.
    `searched` is the trial that the search chose. Each of its networks never saw the validation rows of its split.
    `entry_alpha` is the alpha at which a first square would have entered.
    """

    chosen: Trial
    latest: Trial
    phase: str = "fit"
    step: int = 0
    stage: int = 0
    trials: int = 0
    iterations: int = 0
    misses: int = 0
    last_gain: float = 0.0
    searched: Trial | None = None
    entry_alpha: float | None = None
    gap: float | None = None
    stop_reason: str | None = None

    def next_stage(self) -> "State":
        return replace(self, stage=self.stage + 1, trials=0, iterations=0, misses=0, last_gain=0.0)

    def with_networks(self, change: Callable[[Network], Network]) -> "State":
        def changed(trial: Trial) -> Trial:
            return replace(trial, networks=tuple(map(change, trial.networks)))

        searched = self.searched and changed(self.searched)
        return replace(self, chosen=changed(self.chosen), latest=changed(self.latest), searched=searched)

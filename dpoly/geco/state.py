"""The immutable values that a fit passes along. A `State` holds everything needed to resume the fit."""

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
    """The regularisation strengths of a fit.

    `linear` is the ridge on the linear weights, `squares` is alpha, and `cubes` is cube_alpha. An infinite
    strength means that no unit of that kind may be added. Within a unit, the penalty on a sparse count
    feature's weight grows with the feature's frequency to the power `frequency_power`.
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
        """A copy with infinite strength for units of a higher degree than `degree`, which excludes those units."""
        return replace(
            self,
            squares=self.squares if degree > 1 else math.inf,
            cubes=self.cubes if degree > 2 else math.inf,
        )

    def finite(self) -> dict[str, float | None]:
        """The terms by name, with None for infinity, which JSON cannot hold."""
        return {term: float(value) if math.isfinite(value) else None for term, value in asdict(self).items()}

    def costs(self, network: Network, scales: Floats | float = 1.0) -> dict[str, float]:
        """What each term adds to the refined solver's objective, by the term's name.

        `scales` are the factors on the coordinates that `Problem.rescaled` returns.
        """
        linear, rescaled = network.layer[: network.n_outputs], replace(network, layer=network.layer / scales)
        squares, cubes = np.split(self.on_units(network) * rescaled.strengths(), [network.n_squares])
        return {
            "linear": self.linear / 2 * float(np.sum(linear**2)),
            "squares": squares.sum(),
            "cubes": cubes.sum(),
        }

    def on_units(self, network: Network) -> Floats:
        """The regularisation strength of each of the network's units, squares first."""
        return np.repeat([self.squares, self.cubes], [network.n_squares, network.n_cubes])


@dataclass(frozen=True)
class Sweep:
    """The schedule of a stochastic descent (local SGD).

    It has `rounds` rounds. In each, `shares` disjoint subsets of the rows take `steps` minibatch steps in
    parallel from the same weights, and the results are merged.

    Every row has a pseudo-random key. The range of keys is cut into `windows` equal intervals, and each round
    uses the rows of the next interval, starting with number `first`. So `rounds / windows` is the number of
    epochs.

    If `anneals` is true, the learning rate falls linearly to 0. The greedy step runs on a sample of
    `sample_rows` rows, and validation on at most `scored_rows` rows.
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
        """The subset of `rows` that the round numbered `turn` trains on."""
        return rows.window((self.first + turn) / self.windows, 1 / self.windows)

    def paces(self, turn: int) -> Floats:
        """The multiplier on the learning rate, from 0 to 1, for each step of the round numbered `turn`."""
        return 1 - self.anneals * (turn + (np.arange(self.steps) + 0.5) / self.steps) / self.rounds


@dataclass(frozen=True)
class Effort:
    """How much work one solver step does, and which shortcuts it may take.

    iterations, tol: descent runs for at most `iterations`, and stops once an iteration lowers the objective
        by less than the fraction `tol`.
    block: the most units that the step adds.
    focus: whether new units are sought on an importance sample of the rows (`steps/focus.py`). Descent uses
        the same sample, unless `exact` is true.
    exchange: whether new units may replace weaker ones when the network is full.
    restart: whether a trial first drops the units of the network that it starts from.
    integers: whether products with features stored as bytes may use weights rounded to integers.
    sweep: if set, descent is stochastic with this schedule, and counts as one iteration.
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
    """The outcome of a solver step.

    `leading` is the score of the best candidate unit, or None if the step looked for none. `complete` means
    that no further unit is worth adding, or that the network is full. The other fields are copied from the
    step's `Descent`.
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
        """Whether training is finished: no unit remains to be added, and descent has converged."""
        return self.complete and self.converged


Step = tuple[Network, Progress]


@dataclass(frozen=True)
class Validation:
    """A trial's results, as means over the validation rows.

    rows: the total weight of those rows, which is about their number.
    loss, score: the mean loss, and the mean of `Loss.metric`, by which trials are compared. Lower is better.
    constant_score: the score of a constant prediction.
    error: the error rate for classes, and otherwise None.
    lead: the best earlier trial's score minus this one's, on the same rows. In regression each row's
        difference is clipped, so that no single row decides the comparison.
    standard_error: the standard error of `lead`.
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
    """One penalty, and the network that was fitted with it on each validation split.

    penalty: the penalty as it would apply to all rows. The stage trained with `penalty_factor` times this.
    rows, progress, costs: for the first split, the number of training rows, the solver's outcome, and what
        each term of the penalty adds to the objective.
    validation: the results over all splits, or None if the trial was not validated.
    room: the limit on the number of units, or 0 for the limit in the settings.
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
        """The network of the first validation split."""
        return self.networks[0]

    def share_of(self, term: str) -> float:
        """The fraction of the objective that comes from the penalty term named `term`."""
        return self.costs.get(term, 0.0) / self.progress.objective if self.progress.objective else 0.0

    @property
    def score(self) -> float:
        """The validation score, where lower is better, or infinity if the trial was not validated."""
        return math.inf if self.validation is None else self.validation.score


@dataclass(frozen=True)
class State:
    """The state of a fit after `step` trials. Its networks are in whitened coordinates.

    chosen, latest: the best trial so far, and the most recent one.
    phase: the phase of the latest trial's stage ("search" or "fit"), or "done".
    stage: the index of the current stage in the plan.
    trials, iterations, misses: within the current stage, the number of trials, of descent iterations, and of
        consecutive trials without a gain.
    last_gain: the fraction by which the latest trial improved the validation score. While a `Walk` has not
        yet accepted any units, it is the largest such fraction so far.
    searched: the trial that the search chose. None of its networks trained on its own split's validation
        rows.
    entry_alpha: the alpha at which the first square would enter the linear model.
    gap: the duality gap, if it was computed.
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
        """A copy of the state with `change` applied to every network in it."""

        def changed(trial: Trial) -> Trial:
            return replace(trial, networks=tuple(map(change, trial.networks)))

        searched = self.searched and changed(self.searched)
        return replace(self, chosen=changed(self.chosen), latest=changed(self.latest), searched=searched)

"""The values that a fit passes along. A `State` holds all that is needed to go on from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dpoly.geco.problem import Problem
from dpoly.models.network import Network


@dataclass(frozen=True)
class Effort:
    """How far one step may descend: at most `iterations`, and while each gains `tol` of the objective.

    With `focus`, the gain of `focus.focused`, the greedy step uses the rows that matter, and so does
    the descent unless it is `exact`. With several outputs, the greedy step alternates `cycles` times.
    """

    iterations: int
    tol: float
    focus: float | None = None
    exact: bool = False
    cycles: int = 2


@dataclass(frozen=True)
class Step:
    """What one step of a solver reached. `leading` is its best candidate's score, if it looked for any."""

    network: Network
    objective: float
    leading: float | None
    iterations: int
    settled: bool  # another step would gain nothing worth its cost


@dataclass(frozen=True)
class Trial:
    """A penalty, the network fitted with it without each validation fold, and how those scored."""

    alpha: float
    ridge: float
    networks: tuple[Network, ...]
    score: float


@dataclass(frozen=True)
class State:
    """A fit after some steps. Networks are in whitened coordinates.

    `phase` is "search" while alpha is being chosen, then "fit", then "done". `stage` counts the
    phase's stages, and `count` what the stage has used up: misses, steps or iterations.
    """

    network: Network
    alpha: float
    ridge: float
    phase: str
    step: int = 0
    stage: int = 0
    count: int = 0
    rows: int = 0
    objective: float | None = None
    leading: float | None = None
    validation_loss: float | None = None
    validation_error: float | None = None
    gap: float | None = None
    stop_reason: str | None = None
    latest: Trial | None = None  # of the search
    chosen: Trial | None = None
    best: Trial | None = None  # for early stopping
    stale: int = 0

    def after(self, step: Step, problem: Problem) -> "State":
        return replace(
            self,
            network=step.network,
            alpha=problem.alpha,
            ridge=problem.ridge,
            step=self.step + 1,
            rows=round(problem.n_rows),
            objective=step.objective,
            leading=step.leading,
            validation_loss=None,
            validation_error=None,
            gap=None,
        )

    def with_networks(self, change: Callable[[Network], Network]) -> "State":
        def changed(trial: Trial | None) -> Trial | None:
            return trial and replace(trial, networks=tuple(map(change, trial.networks)))

        return replace(
            self,
            network=change(self.network),
            latest=changed(self.latest),
            chosen=changed(self.chosen),
            best=changed(self.best),
        )

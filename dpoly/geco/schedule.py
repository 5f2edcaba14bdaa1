"""How many rows each stage of a fit uses, and how hard it works, from the cost of a pass.

Small problems are solved to the last digits, since that is cheap. Large ones stop where further
descent is lost in the statistical error.
"""

from dataclasses import dataclass, replace

import numpy as np

from dpoly.geco.moments import DENSE_WIDTH, Summary
from dpoly.geco.settings import Settings
from dpoly.geco.solvers import SOLVERS, Solver
from dpoly.geco.state import Effort

FIRST_SAMPLE_ROWS = 6000
FIRST_SAMPLE_WORK = 3e8
GROWTH = 3.5  # of the sample, from stage to stage
FOCUS_WORK = 5e8
FINE_GAIN = 10  # of `focus.focused`, in the last stages
HUGE_WORK = 5e10  # such data may not be in memory, where a focused round costs as much as a whole one


@dataclass(frozen=True)
class Stage:
    """Up to `steps` steps on about so many rows. Fewer rows need more penalty, which `boost` multiplies."""

    rows: float
    effort: Effort
    steps: int = 1
    boost: float = 1.0


@dataclass(frozen=True)
class Schedule:
    """`flat_loss` tells that the loss is nearly flat at rows that are predicted well."""

    settings: Settings
    summary: Summary
    n_outputs: int
    flat_loss: bool = False

    @property
    def solver(self) -> Solver:
        return SOLVERS[self.settings.solver]

    @property
    def convex(self) -> bool:
        return self.n_outputs == 1 and self.settings.depth == 2

    def work(self, rows: float) -> float:
        """About the multiplications of a pass forward over this many rows."""
        width, units = len(self.summary.mean), self.settings.n_neurons
        vectors = min(units, width) if self.convex else units * (self.settings.depth - 1)
        return rows * (self.summary.cells_per_row + 30) * (self.n_outputs + vectors)

    def sizes(self, rows: float) -> list[float]:
        """The rows of each stage, ending with all of them."""
        first = max(FIRST_SAMPLE_ROWS, FIRST_SAMPLE_WORK / self.work(1), 2 * len(self.summary.mean))
        stages = round(np.log(max(rows / first, 1)) / np.log(GROWTH))
        return [first * (rows / first) ** (i / stages) for i in range(stages)] + [rows]

    def stages(self, rows: float) -> list[Stage]:
        """The stages of a fit on so many rows. The last has them all, and repeats until it has settled."""
        if not self.solver.revises:
            return [Stage(rows, self.final(rows))]
        *samples, _ = self.sizes(rows)
        power = 0.5 if self.convex else 0.75  # several outputs overfit a sample sooner
        stages = [
            Stage(size, self.rough(size, focus=i > 0), 1, (rows / size) ** power)
            for i, size in enumerate(samples)
        ]
        if stages:
            stages[0] = replace(stages[0], steps=1 if self._focuses(rows) else 3)
        if self._focuses(rows) and self.work(rows) < HUGE_WORK:
            rough = self.rough(rows, focus=True)
            fine = replace(self.final(rows), focus=FINE_GAIN, exact=False)
            if self.convex:
                stages += [Stage(rows, rough), Stage(rows, fine)]
            else:
                stages += [Stage(rows, replace(rough, iterations=10), boost=1.4), Stage(rows, fine, steps=2)]
        return [*stages, Stage(rows, self.final(rows))]

    def stage_after(self, searched: float) -> int:
        """The stage to go on with from a network fitted on so many rows.

        It is the first with half as many again, or else the last two on all rows.
        """
        rows = [stage.rows for stage in self.stages(self.summary.rows)]
        first_on_all = rows.index(self.summary.rows)
        return min(sum(each < 1.5 * searched for each in rows), max(first_on_all, len(rows) - 2))

    def final(self, rows: float) -> Effort:
        """The effort of a step on all rows."""
        work, tol = self.work(rows), self.settings.tol
        if tol == "auto":
            lowest = 1e-7 if self.summary.dtype == np.float32 else 1e-12 if work > 2e5 else 1e-21
            tol = np.clip((work / 1e8) ** 1.5 * 1e-5, lowest, 4e-3 if self.convex else 2.5e-4)
            tol = 2.0 ** np.round(np.log2(tol)) if work > 1e6 else lowest
        iterations = 100 if work < 1e8 else 20 if work < HUGE_WORK else 10
        if not self.solver.revises:
            return Effort(self.settings.max_iter, float(tol) / 10)
        iterations = min(10 if self.settings.early_stopping else iterations, self.settings.max_iter)
        focus = FINE_GAIN if self._focuses(rows) and float(tol) > 1e-4 else None
        return Effort(iterations, float(tol), focus, exact=True)

    def rough(self, rows: float, focus: bool = False) -> Effort:
        """The effort of a step that later ones will improve on."""
        work = self.work(rows)
        tol = float(np.clip(work * 1e-11, 3e-4, 5e-3))
        if self._focuses(rows):
            iterations, gain = (4, 3) if self.convex else (7, 8)
            return Effort(iterations, tol, gain if focus else None, cycles=1)
        return Effort(40 if work < 2e7 else 20 if work < 1e8 else 5 if self.convex else 8, tol)

    def _focuses(self, rows: float) -> bool:
        return self.flat_loss and self.work(rows) >= FOCUS_WORK


def workspace(settings: Settings, n_outputs: int, width: int) -> int:
    """The bytes that a kernel needs beside its block: copies of the layer, a covariance, and tiles."""
    vectors = n_outputs + max(settings.n_neurons, 24) * (3 if settings.depth == 3 else 1)
    covariance = 0 if width > DENSE_WIDTH else 24 * width**2
    return max(40 * vectors * width + 32 * vectors**2, covariance) + 100_000 * vectors + 20_000_000

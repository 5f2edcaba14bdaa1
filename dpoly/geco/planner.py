"""The plan of GECO's fit, as a pure function of the data's shape."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dpoly.errors import DpolyError
from dpoly.geco import plan as constants
from dpoly.geco.plan import (
    Plan,
    Residency,
    Shape,
    Stage,
    block_size,
    matrix_work,
    penalty_factor,
    row_work,
    share_count,
    tolerance,
    widest,
)
from dpoly.geco.rules import (
    AsPrior,
    EarlyStopping,
    HoldPenalty,
    Once,
    Rule,
    UnlessFull,
    UntilSettled,
    Walk,
    Widen,
)
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.geco.state import Effort, Sweep


def plan(shape: Shape, settings: Settings, residency: Residency) -> Plan:
    """The stages of a fit. Refuses settings that cannot apply to data of this shape."""
    _check(shape, settings)
    planner = _Planner(shape, settings, residency)
    can_validate = shape.held_out_rows or shape.folds and shape.rows >= constants.FEWEST_VALIDATED_ROWS
    search = planner.search() if settings.alpha == "auto" and can_validate else []
    stages = *search, *planner.fit(search)
    dealt = (stage.rows / sweep.windows / sweep.shares for stage in stages if (sweep := stage.effort.sweep))
    share_bytes = max(dealt, default=0) * shape.dealt_bytes
    return Plan(
        stages, planner.driver_share(), _certifies(shape, settings), planner.frequent_share(), share_bytes
    )


def _sample_sizes(start: float, end: float) -> list[float]:
    """Sizes that grow by about constants.SAMPLE_GROWTH from `start` to `end`. A start near the end is left out."""
    count = round(math.log(max(end / start, 1), constants.SAMPLE_GROWTH))
    return [start * (end / start) ** (i / count) for i in range(count)] + [end]


@dataclass(frozen=True)
class _Planner:
    shape: Shape
    settings: Settings
    residency: Residency

    @property
    def revises(self) -> bool:
        return SOLVERS[self.settings.method].revises

    @property
    def vectors(self) -> int:
        """The weight vectors of a full network. One output at depth 2 needs no more squares than features."""
        shape, units = self.shape, self.settings.neurons
        return shape.n_outputs + (min(units, shape.width) if _convex(shape, self.settings) else units)

    @property
    def free_rows(self) -> float:
        """A pass over this many rows takes no longer than a round trip."""
        return constants.ROUND_WORK / row_work(self.shape.cells_per_row, self.vectors)

    @property
    def first_rows(self) -> float:
        """The smallest sample. It has two rows for each feature, and a rare class in every fold.

        Before a sweep on counts, it is as large as the driver can hold, and its rare features are left out.
        """
        if self.sweeps_counts:
            return min(
                0.99 * constants.DRIVER_BYTES / self.shape.copy_bytes * self.shape.split_rows[0],
                constants.SAMPLE_ROWS,
            )
        rare = self.shape.folds * constants.VALIDATION_ROWS / self.shape.informative_share
        haste = (
            min((self.settings.max_seconds or math.inf) / constants.BRIEF_SECONDS, 1) if self.is_brief else 1
        )
        return max(constants.FIRST_SAMPLE_ROWS, 2 * self.shape.width, rare, haste * self.free_rows)

    @property
    def is_brief(self) -> bool:
        """Whether the network mainly starts a stack off, and so is not worth its last gains."""
        return self.shape.before_stack and self.settings.tol == "auto" and not self.shape.counts

    @property
    def sample_rows(self) -> float:
        """The largest sample."""
        rows = constants.SEARCH_CELLS / max(self.shape.cells_per_row, 1)
        return max(min(rows, constants.SAMPLE_ROWS) if self.may_sweep else rows, self.first_rows)

    @property
    def may_sweep(self) -> bool:
        residency = self.residency
        return self.revises and self.settings.whiten and residency.threads > 0 and not residency.on_gpu

    @property
    def sweeps_counts(self) -> bool:
        """Whether the descent on all rows is stochastic, and touches only the features that a batch uses.

        A batch is centred on its own mean, so its rows must not be so uneven that a few of them make up that.
        """
        shape = self.shape
        is_large = (
            shape.rows * shape.cells_per_row > constants.COUNT_CELLS
            and shape.copy_bytes > constants.DRIVER_BYTES
        )
        is_even = shape.evidence >= constants.EVEN_SHARE * shape.rows
        has_loops = shape.cells_per_row < shape.width and shape.itemsize == 4 and self.settings.degree == 2
        # Those loops know no constraints.
        has_loops &= not self.settings.restricts_units
        return self.may_sweep and shape.counts and is_large and is_even and has_loops

    @property
    def sweeps(self) -> bool:
        """Whether the descent on all rows is stochastic. A round must have several steps."""
        has_steps = (
            constants.FEWEST_ROUND_STEPS * self.batch * self.shape.dealt_bytes <= constants.WIDE_ROUND_BYTES
        )
        return (
            self.sweeps_counts
            or self.may_sweep
            and not self.shape.counts
            and has_steps
            and self.shape.evidence > 2 * self.sample_rows
        )

    @property
    def batch(self) -> float:
        shape = self.shape
        usual = max(constants.STEP_WORK / row_work(shape.cells_per_row, self.vectors), 2 * shape.width)
        return max(usual, constants.BATCH_EVIDENCE * shape.rows / shape.evidence)

    @property
    def final_folds(self) -> int:
        """1 if some rows are still held out in the last stage, and otherwise 0."""
        return int(self.settings.early_stopping or self.shape.held_out_rows > 0)

    def available_rows(self, folds: int) -> float:
        return self.shape.split_rows[0] if folds else self.shape.rows

    def driver_share(self) -> float:
        # The small surplus covers the rounding of the stages' shares.
        available = self.shape.split_rows[0]
        sizes = _sample_sizes(self.first_rows, self.search_rows)
        shares = (
            min(1.001 * rows / available, 1.0)
            for rows in (sizes[0], sizes[-1 if self.sweeps or self.is_brief else 0])
        )
        fitting = (share for share in shares if share * self.shape.copy_bytes <= constants.DRIVER_BYTES)
        return 0.0 if self.residency.on_gpu else max(fitting, default=0.0)

    @property
    def search_rows(self) -> float:
        """Those of the search's largest exact trials."""
        if self.sweeps_counts:
            return self.first_rows
        rows = constants.SEARCH_CELLS / max(self.shape.cells_per_row, 1)
        return self.sample_rows if self.sweeps else min(self.shape.split_rows[0], max(rows, self.first_rows))

    def frequent_share(self) -> float:
        return 1.001 * self.first_rows / self.shape.split_rows[0] if self.sweeps_counts else 0.0

    def stage(self, phase: str, rows: float, folds: int, degree: int, rule: Rule, **effort: Any) -> Stage:
        settings, shape = self.settings, self.shape
        share, large_block = (
            rows / self.available_rows(folds),
            math.ceil(settings.neurons / constants.GROWTH_STEPS),
        )
        usual = Effort(
            iterations=constants.TRIAL_ITERATIONS if self.revises else constants.HISTORY,
            tol=tolerance(
                rows * shape.informative_share,
                self.vectors * (shape.curve_inputs or shape.width),
                shape.n_outputs,
            ),
            block=settings.block(
                max(block_size(settings.neurons, shape.width), large_block) if self.revises else 1
            ),
            # A sample would leave a rare count with too few rows, or none.
            focus=shape.flat_loss
            and self.revises
            and degree > 1
            and rows > self.first_rows
            and not shape.counts,
            exchange=degree == 3,
            integers=self.revises,
        )
        factor = penalty_factor(rows, self.available_rows(self.final_folds))
        stage = Stage(phase, rows, share, folds, degree, factor, replace(usual, **effort), rule)
        if phase == "search" and not self.revises:
            # Units cannot move, so each trial grows its network anew, in a few large steps.
            return replace(
                stage, effort=replace(usual, block=large_block, restart=True), steps=constants.GROWTH_STEPS
            )
        return stage

    def search(self) -> list[Stage]:
        """The ridge first, then alpha on a sample and again on more rows, and then the cubes' penalty."""
        shape, settings = self.shape, self.settings
        available, held = shape.split_rows
        sizes = _sample_sizes(self.first_rows, self.search_rows)
        first, last = sizes[0], sizes[-1] if self.revises else sizes[:2][-1]
        small = shape.rows <= min(constants.FIRST_SAMPLE_ROWS, self.free_rows / max(shape.folds, 1))
        rare = held * shape.informative_share < constants.VALIDATION_ROWS
        wanted = shape.folds if rare else math.ceil(constants.SMALL_VALIDATION_ROWS / held) if small else 1
        folds = 1 if shape.held_out_rows else min(wanted, shape.folds)
        given = {"linear": settings.linear_alpha, "squares": "auto", "cubes": settings.cube_alpha}
        free = tuple(term for term, value in given.items() if value == "auto")
        degree = 2 if settings.neurons else 1

        def walk(rows: float, degree: int, term: str) -> list[Stage]:
            is_ridge = term == "linear" or not self.revises
            rule = Walk(
                term,
                below=free[: free.index(term)] if term in free else (),
                factor=constants.PATH_FACTOR ** (-2 if is_ridge else -1),
                linear_share=math.inf if shape.counts else constants.LINEAR_SHARE,
                significance=constants.SIGNIFICANCE,
                margin=constants.BRIEF_MARGIN
                if self.is_brief
                else constants.MARGIN
                if rows >= last
                else constants.SAMPLE_MARGIN,
                cautious=shape.rows < constants.VALIDATION_ROWS,
                patience=constants.PATIENCE,
                hasty=self.is_brief
                or max(last, rows) > (self.free_rows if shape.counts else self.first_rows),
                until_full=self.is_brief and self.sweeps,
                full_step_gain=constants.SAMPLE_MARGIN if shape.counts and rows <= last else None,
            )
            return [self.stage("search", rows, folds, degree, rule)] if term in free else []

        stages = [self.stage("search", first, folds, 1, Once()), *walk(first, 1, "linear")]
        if degree == 2:
            stages += walk(first, 2, "squares")
        if self.sweeps_counts:
            # The rare features, which the sample lacks, may ask for other penalties, so these are tried on all rows.
            prior = AsPrior(1 / penalty_factor(first, available), free)
            trials = [
                self.stage("search", available, folds, degree, prior),
                *walk(available, degree, "squares" if degree == 2 else "linear"),
            ]
            return [*stages, *(self.swept(each, self.sweep(available, available)) for each in trials)]
        # A table's network that fills its room on the first sample is limited by that room, and not by noise.
        may_stay = self.sweeps and shape.curve_inputs > 0 and settings.degree == 2
        if last > first:
            # The walk goes on from the sample's own penalty, and so tests the law and does not rely on it.
            again = [
                self.stage("search", last, folds, degree, Once(penalty_factor(first, last), free)),
                *walk(last, degree, "squares" if degree == 2 else "linear"),
            ]
            if self.is_brief:
                again = [self.stage("search", last, folds, degree, Once())]
            stages += (
                [replace(each, rule=UnlessFull(each.rule, first)) for each in again] if may_stay else again
            )
        # One output of image features gains less from more units than a change of seed moves it, at a high cost.
        is_dense = shape.cells_per_row == shape.width > constants.SPECTRUM_WIDTH
        if (most_units := widest(settings, shape.width)) > settings.neurons and not (
            is_dense and shape.n_outputs == 1 or self.is_brief
        ):
            margin = (
                constants.TABLE_WIDENING_MARGIN
                if shape.curve_inputs and not shape.counts
                else constants.WIDENING_MARGIN
            )
            widening = self.stage(
                "search", sizes[0] if may_stay else last, folds, 2, Widen(most_units, margin)
            )
            stages.append(replace(widening, steps=2 if is_dense else 1))
        if degree == 2 and settings.degree == 3:
            stages += walk(last, 3, "cubes") or [self.stage("search", last, folds, 3, Once())]
            stages += walk(last, 3, "squares")
        if shape.grouped and self.revises and (larger := _sample_sizes(last, available)[1:]):
            # The law counts rows, and more rows of the same groups may be no more evidence.
            rest, top = penalty_factor(larger[0], self.available_rows(self.final_folds)), stages[-1].degree
            rules = Once(), HoldPenalty(free, penalty_factor(last, larger[0]), rest, constants.MARGIN)
            stages += [self.stage("search", larger[0], folds, top, rule) for rule in rules]
        return stages

    def fit(self, search: list[Stage]) -> list[Stage]:
        """Growing samples, and then all rows until the objective has settled."""
        settings, folds, depth = self.settings, self.final_folds, self.settings.degree
        rows = self.available_rows(folds)
        limit = settings.max_iter if self.revises else None
        rule = EarlyStopping(limit, constants.PATIENCE) if settings.early_stopping else UntilSettled(limit)
        usual = self.stage("fit", rows, folds, depth, rule).effort
        tol = usual.tol if settings.tol == "auto" else float(settings.tol)
        if settings.tol == "auto" and settings.certify is True and rows <= self.free_rows:
            tol = 0.0  # The user wants a small gap, and here the last digits are cheap.
        if settings.tol == "auto" and settings.is_exact_table:
            tol = constants.TABLE_TOLERANCE
        if not self.revises:
            refit = {"iterations": settings.max_iter, "tol": tol}
            affine = self.stage("fit", rows, folds, 1, Once(), restart=True, **refit)
            return [affine, self.stage("fit", rows, folds, depth, rule, **refit)]

        start = max(stage.rows for stage in search) if search else self.first_rows
        sizes, stages = _sample_sizes(start, rows), []
        if not search:
            stages.append(self.stage("fit", sizes[0], folds, 1, Once()))
        if not search and (depth == 3 or sizes[0] < rows):
            stages.append(
                replace(self.stage("fit", sizes[0], folds, 2, Once()), steps=constants.GROWTH_STEPS)
            )
        if self.sweeps:
            if not search and self.search_rows > start:
                stages.append(self.stage("fit", self.search_rows, folds, depth, Once()))
            stages += self.sweeping(rows, folds)
            if not self.finishes_exactly():
                return [*stages[:-1], replace(stages[-1], rule=rule)]
        else:
            stages += [self.stage("fit", size, folds, depth, Once()) for size in sizes[1:-1]]
        if usual.focus and not self.sweeps and not self.is_brief:
            focused = self.stage("fit", rows, folds, depth, Once(), exchange=True)
            stages.append(replace(focused, steps=constants.GROWTH_STEPS))
        iterations = constants.TRIAL_ITERATIONS if settings.early_stopping else constants.HISTORY
        exchange = usual.exchange or not usual.focus
        is_finish = self.sweeps and settings.tol == "auto"
        tol *= constants.FINISH_TOLERANCE if is_finish else 1
        # Rounded coefficients blur the gradient by about the usual tolerance, so a lower one needs exact products.
        effort = {"iterations": iterations, "tol": tol, "exchange": exchange, "integers": tol >= usual.tol}
        last = self.stage("fit", rows, folds, depth, rule, exact=True, **effort)
        return [*stages, last]

    def finishes_exactly(self) -> bool:
        """Only exact passes can meet a tolerance, prove a gap, or stop early. Otherwise they follow where they gain."""
        settings = self.settings
        gains = (
            self.shape.evidence <= constants.SWEEP_FACTOR**2 and not self.is_brief and not self.sweeps_counts
        )
        has_tolerance = settings.tol != "auto" or settings.is_exact_table
        return gains or has_tolerance or settings.early_stopping or _certifies(self.shape, settings)

    def sweeping(self, rows: float, folds: int) -> list[Stage]:
        """A third of the stochastic descent at its full rate, and then the rest at a falling one."""
        total = min(self.shape.rows_to_take(constants.SWEEP_FACTOR, constants.SWEEP_ROWS), rows)
        if self.is_brief or self.sweeps_counts:
            sweeps = [self.sweep(rows, rows if self.sweeps_counts else constants.BRIEF_SHARE * total)]
        else:
            steady = replace(self.sweep(rows, total / 3), anneals=False)
            sweeps = [steady, replace(self.sweep(rows, 2 * total / 3), first=steady.rounds)]
        return [
            self.swept(self.stage("fit", rows, folds, self.settings.degree, Once()), each) for each in sweeps
        ]

    def sweep(self, rows: float, taken: float) -> Sweep:
        """One that takes about `taken` of so many `rows`, or somewhat more in more than two shares."""
        shape, shares = self.shape, share_count(self.shape.rows, self.settings, self.residency)
        if self.sweeps_counts:
            # A share's rows should outweigh the weights that a round ships.
            batch, most = (
                float(constants.COUNT_BATCH),
                max(constants.ROUND_BYTES, 8 * self.vectors * shape.width) / shape.row_bytes,
            )
        else:
            batch, fitting = self.batch, constants.ROUND_BYTES / shape.dealt_bytes
            most = min(constants.ROUND_STEPS * batch, max(fitting, constants.FEWEST_ROUND_STEPS * batch))
            taken *= math.sqrt(shares / 2)
        rounds = max(math.ceil(taken / shares / most), 2)
        windows = max(round(rows * rounds / taken), 1)
        steps, sample = math.ceil(rows / windows / shares / batch), self.first_rows
        # These are the validation rows that the driver's sample has, and any that the user gave.
        scored = sample if shape.held_out_rows else sample * shape.split_rows[1] / shape.split_rows[0]
        return Sweep(shares, steps, rounds, windows, 0, True, sample, scored)

    def swept(self, stage: Stage, sweep: Sweep) -> Stage:
        return replace(stage, effort=replace(stage.effort, sweep=sweep, focus=False))


def _convex(shape: Shape, settings: Settings) -> bool:
    return shape.n_outputs == 1 and settings.degree == 2


def _has_gap(shape: Shape, settings: Settings) -> bool:
    penalised = 0 not in (settings.alpha, settings.linear_alpha)
    return (
        settings.method == "refined"
        and not settings.restricts_units
        and _convex(shape, settings)
        and penalised
        and shape.narrow
        and not shape.counts
        and not shape.rounded
    )


def _certifies(shape: Shape, settings: Settings) -> bool:
    cheap = matrix_work(shape.rows, shape.width) <= constants.MATRIX_WORK and not shape.before_stack
    return _has_gap(shape, settings) and (cheap if settings.certify == "auto" else bool(settings.certify))


def _check(shape: Shape, settings: Settings) -> None:
    if shape.n_outputs > 1 and (settings.is_constrained or settings.offset is not None):
        raise DpolyError(
            "Monotone columns, pairs, bands and offsets are for one target or two classes, and this fit has "
            f"{shape.n_outputs} outputs."
        )
    if settings.method == "corrective" and shape.n_outputs > 1:
        raise DpolyError("The corrective solver fits one output or two classes. Use refined or greedy.")
    if settings.early_stopping and not (shape.folds or shape.held_out_rows):
        raise DpolyError("Early stopping needs two groups of rows or more, or a validation set.")
    if settings.certify is True and not _has_gap(shape, settings):
        raise DpolyError(
            f"A duality gap needs one output, a penalty above 0, at most {constants.DENSE_WIDTH} features, and no "
            "columns with many values. Leave certify out."
        )
    if settings.frequency_power != "auto" and not shape.counts:
        raise DpolyError(
            f"frequency_power is for whitened fits on many categories, or on over {constants.DENSE_WIDTH} sparse "
            "features. Leave it out."
        )

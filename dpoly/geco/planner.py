"""Chooses the stages of a fit, as a pure function of the data's shape and the settings.

A plan has two parts: `_Planner.search` chooses the penalties by validation, mostly on samples, and
`_Planner.fit` then trains on growing samples and finally on all rows. `plan.py` defines the terms (stage,
trial, walk, sweep, share) and the constants.
"""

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
    """The plan of a fit. Raises `DpolyError` for settings that cannot apply to data of this shape."""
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
    """Sample sizes in a geometric series from `start` to `end`, with a ratio of about SAMPLE_GROWTH.

    If `start` is close to `end`, the result is just [end].
    """
    count = round(math.log(max(end / start, 1), constants.SAMPLE_GROWTH))
    return [start * (end / start) ** (i / count) for i in range(count)] + [end]


@dataclass(frozen=True)
class _Planner:
    """Builds the stages for one data shape. Its properties are the sizes and decisions that the stages share."""

    shape: Shape
    settings: Settings
    residency: Residency

    @property
    def revises(self) -> bool:
        """Whether the solver can move or drop units that earlier steps added, as the refined solver can."""
        return SOLVERS[self.settings.method].revises

    @property
    def vectors(self) -> int:
        """The number of weight vectors in a full network: one for each output, and one for each unit.

        With one output at depth 2, a network never needs more squares than there are features.
        """
        shape, units = self.shape, self.settings.neurons
        return shape.n_outputs + (min(units, shape.width) if _convex(shape, self.settings) else units)

    @property
    def round_trip_rows(self) -> float:
        """The number of rows for which a pass takes about as long as one round trip through dask."""
        return constants.ROUND_WORK / row_work(self.shape.cells_per_row, self.vectors)

    @property
    def first_rows(self) -> float:
        """The number of rows in the first and smallest sample.

        The sample has at least two rows for each feature, and enough rows of a rare class in every fold. If
        stochastic descent on sparse counts follows, the sample is instead as large as the driver can hold,
        and its rare features are left out.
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
        return max(constants.FIRST_SAMPLE_ROWS, 2 * self.shape.width, rare, haste * self.round_trip_rows)

    @property
    def is_brief(self) -> bool:
        """Whether the network mainly initialises product layers, so that its own training can be cut short."""
        return self.shape.before_stack and self.settings.tol == "auto" and not self.shape.counts

    @property
    def sample_rows(self) -> float:
        """The number of rows in the largest sample that is fitted by full-batch descent."""
        rows = constants.SEARCH_CELLS / max(self.shape.cells_per_row, 1)
        return max(min(rows, constants.SAMPLE_ROWS) if self.may_sweep else rows, self.first_rows)

    @property
    def may_sweep(self) -> bool:
        """Whether the solver, the settings and the hardware allow stochastic descent."""
        residency = self.residency
        return self.revises and self.settings.whiten and residency.threads > 0 and not residency.on_gpu

    @property
    def sweeps_counts(self) -> bool:
        """Whether all rows are fitted by the sparse stochastic descent of `steps/count_sweep.py`.

        That method centres the features on the means of recent minibatches. So the row weights and the
        classes must be even enough that a few rows do not dominate such a mean.
        """
        shape = self.shape
        is_large = (
            shape.rows * shape.cells_per_row > constants.COUNT_CELLS
            and shape.copy_bytes > constants.DRIVER_BYTES
        )
        is_even = shape.evidence >= constants.EVEN_SHARE * shape.rows
        has_loops = shape.cells_per_row < shape.width and shape.itemsize == 4 and self.settings.degree == 2
        # The compiled loops for sparse counts do not support monotone columns or restricted pairs.
        has_loops &= not self.settings.restricts_units
        return self.may_sweep and shape.counts and is_large and is_even and has_loops

    @property
    def sweeps(self) -> bool:
        """Whether all rows are fitted by stochastic descent, rather than by full-batch descent alone.

        Unless the features are sparse counts, several minibatches must fit in the memory allowed for one
        round.
        """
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
        """The number of rows in a minibatch of stochastic descent, unless the features are sparse counts."""
        shape = self.shape
        usual = max(constants.STEP_WORK / row_work(shape.cells_per_row, self.vectors), 2 * shape.width)
        return max(usual, constants.BATCH_EVIDENCE * shape.rows / shape.evidence)

    @property
    def final_folds(self) -> int:
        """The validation splits of the last stage: 1 with early stopping or a validation set, and otherwise 0."""
        return int(self.settings.early_stopping or self.shape.held_out_rows > 0)

    def available_rows(self, folds: int) -> float:
        """The number of rows available for training in a stage that has `folds` validation splits."""
        return self.shape.split_rows[0] if folds else self.shape.rows

    def driver_share(self) -> float:
        """The fraction of the rows that the driver copies: a search sample that fits in DRIVER_BYTES, or else 0."""
        available = self.shape.split_rows[0]
        sizes = _sample_sizes(self.first_rows, self.search_rows)
        # The factor 1.001 makes sure that rounding cannot put a stage's fraction of the rows above the copied
        # one.
        shares = (
            min(1.001 * rows / available, 1.0)
            for rows in (sizes[0], sizes[-1 if self.sweeps or self.is_brief else 0])
        )
        fitting = (share for share in shares if share * self.shape.copy_bytes <= constants.DRIVER_BYTES)
        return 0.0 if self.residency.on_gpu else max(fitting, default=0.0)

    @property
    def search_rows(self) -> float:
        """The number of rows in the search's largest full-batch trials."""
        if self.sweeps_counts:
            return self.first_rows
        rows = constants.SEARCH_CELLS / max(self.shape.cells_per_row, 1)
        return self.sample_rows if self.sweeps else min(self.shape.split_rows[0], max(rows, self.first_rows))

    def frequent_share(self) -> float:
        """The fraction of the rows in the sample that keeps only frequent features, or 0 if there is no such sample."""
        return 1.001 * self.first_rows / self.shape.split_rows[0] if self.sweeps_counts else 0.0

    def stage(self, phase: str, rows: float, folds: int, degree: int, rule: Rule, **effort: Any) -> Stage:
        """A stage on `rows` rows with the default `Effort`. Keyword arguments override fields of that effort."""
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
            # Sparse counts are not importance-sampled, since a rare feature would be left with too few rows
            # or none.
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
            # This solver cannot move existing units, so each trial regrows its network in a few large steps.
            return replace(
                stage, effort=replace(usual, block=large_block, restart=True), steps=constants.GROWTH_STEPS
            )
        return stage

    def search(self) -> list[Stage]:
        """The stages that choose the penalties by validation.

        In order, they choose the ridge on the linear weights, alpha on the first sample, alpha again on more
        rows, the limit on the number of units, and the penalty on cubes.
        """
        shape, settings = self.shape, self.settings
        available, held = shape.split_rows
        sizes = _sample_sizes(self.first_rows, self.search_rows)
        first, last = sizes[0], sizes[-1] if self.revises else sizes[:2][-1]
        small = shape.rows <= min(constants.FIRST_SAMPLE_ROWS, self.round_trip_rows / max(shape.folds, 1))
        rare = held * shape.informative_share < constants.VALIDATION_ROWS
        wanted = shape.folds if rare else math.ceil(constants.SMALL_VALIDATION_ROWS / held) if small else 1
        folds = 1 if shape.held_out_rows else min(wanted, shape.folds)
        given = {"linear": settings.linear_alpha, "squares": "auto", "cubes": settings.cube_alpha}
        free = tuple(term for term, value in given.items() if value == "auto")
        degree = 2 if settings.neurons else 1

        def walk(rows: float, degree: int, term: str) -> list[Stage]:
            """The stage that lowers the penalty `term` step by step, or no stage if the user has fixed that term."""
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
                or max(last, rows) > (self.round_trip_rows if shape.counts else self.first_rows),
                until_full=self.is_brief and self.sweeps,
                full_step_gain=constants.SAMPLE_MARGIN if shape.counts and rows <= last else None,
            )
            return [self.stage("search", rows, folds, degree, rule)] if term in free else []

        stages = [self.stage("search", first, folds, 1, Once()), *walk(first, 1, "linear")]
        if degree == 2:
            stages += walk(first, 2, "squares")
        if self.sweeps_counts:
            # The sample lacks the rare features, which may need different penalties. So the penalties are
            # tuned again on all rows, by stochastic descent.
            prior = AsPrior(1 / penalty_factor(first, available), free)
            trials = [
                self.stage("search", available, folds, degree, prior),
                *walk(available, degree, "squares" if degree == 2 else "linear"),
            ]
            return [*stages, *(self.swept(each, self.sweep(available, available)) for each in trials)]
        # If a table's network reaches its limit on units on the first sample, that limit constrains it more
        # than noise does. The search then skips the larger sample.
        may_stay = self.sweeps and shape.curve_inputs > 0 and settings.degree == 2
        if last > first:
            # The search on the larger sample restarts from the penalty that the first sample used, without
            # the 1 / √rows scaling. Validation then decides how far the penalty should fall.
            again = [
                self.stage("search", last, folds, degree, Once(penalty_factor(first, last), free)),
                *walk(last, degree, "squares" if degree == 2 else "linear"),
            ]
            if self.is_brief:
                again = [self.stage("search", last, folds, degree, Once())]
            stages += (
                [replace(each, rule=UnlessFull(each.rule, first)) for each in again] if may_stay else again
            )
        # A network with one output on many dense features, such as pixels, is not widened. More units are
        # costly there, and gain less than the score varies between seeds.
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
            # The penalty normally falls as 1 / √rows, but more rows of the same groups may add no
            # information. So one larger sample tests whether the penalty should stay as it is.
            rest, top = penalty_factor(larger[0], self.available_rows(self.final_folds)), stages[-1].degree
            rules = Once(), HoldPenalty(free, penalty_factor(last, larger[0]), rest, constants.MARGIN)
            stages += [self.stage("search", larger[0], folds, top, rule) for rule in rules]
        return stages

    def fit(self, search: list[Stage]) -> list[Stage]:
        """The stages after the search: training on growing samples, and then on all rows until convergence."""
        settings, folds, depth = self.settings, self.final_folds, self.settings.degree
        rows = self.available_rows(folds)
        limit = settings.max_iter if self.revises else None
        rule = EarlyStopping(limit, constants.PATIENCE) if settings.early_stopping else UntilSettled(limit)
        usual = self.stage("fit", rows, folds, depth, rule).effort
        tol = usual.tol if settings.tol == "auto" else float(settings.tol)
        if settings.tol == "auto" and settings.certify is True and rows <= self.round_trip_rows:
            # The user asked for the duality gap, and on so few rows it is cheap to converge fully and make it
            # small.
            tol = 0.0
        if settings.tol == "auto" and settings.is_penalised_glm:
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
        # Products in 8-bit integers perturb the gradient by about the default tolerance, so a tighter
        # tolerance needs floating-point products.
        effort = {"iterations": iterations, "tol": tol, "exchange": exchange, "integers": tol >= usual.tol}
        last = self.stage("fit", rows, folds, depth, rule, exact=True, **effort)
        return [*stages, last]

    def finishes_exactly(self) -> bool:
        """Whether full-batch descent follows the stochastic descent.

        It must if the user asks for a tolerance, a duality gap or early stopping. Otherwise it follows only
        where the rows are few enough for it to be worth its time.
        """
        settings = self.settings
        gains = (
            self.shape.evidence <= constants.SWEEP_FACTOR**2 and not self.is_brief and not self.sweeps_counts
        )
        has_tolerance = settings.tol != "auto" or settings.is_penalised_glm
        return gains or has_tolerance or settings.early_stopping or _certifies(self.shape, settings)

    def sweeping(self, rows: float, folds: int) -> list[Stage]:
        """The stages of stochastic descent: a third at a constant learning rate, and the rest at a falling one.

        Sparse counts, and a network that mainly initialises product layers, get only a stage with a falling
        rate.
        """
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
        """The schedule of a stochastic descent that processes about `taken` rows, out of `rows` available ones.

        With more than two parallel shares it processes somewhat more, unless the features are sparse counts.
        """
        shape, shares = self.shape, share_count(self.shape.rows, self.settings, self.residency)
        if self.sweeps_counts:
            # A share's rows in a round may take as many bytes as the weights that are sent to it and back, so
            # that sending the weights does not dominate the round.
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
        # Validation is limited to as many rows as the driver's sample holds out. For a validation set that
        # the user gave, the limit is the sample's own size.
        scored = sample if shape.held_out_rows else sample * shape.split_rows[1] / shape.split_rows[0]
        return Sweep(shares, steps, rounds, windows, 0, True, sample, scored)

    def swept(self, stage: Stage, sweep: Sweep) -> Stage:
        """A copy of `stage` that descends stochastically by the schedule `sweep`, without importance sampling."""
        return replace(stage, effort=replace(stage.effort, sweep=sweep, focus=False))


def _convex(shape: Shape, settings: Settings) -> bool:
    """Whether the objective is convex in the matrix of the quadratic form, as for one output at depth 2."""
    return shape.n_outputs == 1 and settings.degree == 2


def _has_gap(shape: Shape, settings: Settings) -> bool:
    """Whether a duality gap can be computed for this fit."""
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
    """Whether the fit computes the duality gap. By default it does so only where that is cheap."""
    cheap = matrix_work(shape.rows, shape.width) <= constants.MATRIX_WORK and not shape.before_stack
    return _has_gap(shape, settings) and (cheap if settings.certify == "auto" else bool(settings.certify))


def _check(shape: Shape, settings: Settings) -> None:
    """Raises `DpolyError` if a setting cannot apply to data of this shape."""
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

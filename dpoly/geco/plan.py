"""The plan of a fit, as a pure function of the data's shape, and every constant that steers a fit.

`benchmarks/suite.py ablate` removes each constant in turn, and shows what the tuning suite loses.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from dpoly.errors import DpolyError
from dpoly.geco.rules import EarlyStopping, HoldPenalty, Once, Rule, UntilSettled, Walk, Widen
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.geco.state import Effort

# Rows. A pass of this many multiplications takes about as long as a round trip through dask. Less work is not
# worth a sample, and a table that is no more work is fitted on the driver.
ROUND_WORK = 2e8
# With fewer rows, the covariance and the first units of image-sized data are mostly noise. A table up to this
# size counts as small: one fifth of it is too noisy to validate on, so several folds do.
FIRST_SAMPLE_ROWS = 6000
# A small table validates on as many folds as have this many rows together. More would seldom change a choice.
SMALL_VALIDATION_ROWS = 1500
# With this ratio between one sample and the next, all samples together cost a third of a step on all rows.
SAMPLE_GROWTH = 4
# The search trains on at most this many values, so that its cost does not grow with the data.
SEARCH_CELLS = 1.5e8
# The driver's copy of rows stays below this size, which fits beside anything on a laptop.
DRIVER_BYTES = 64e6
# Up to this many values, double precision costs no time that anyone would notice.
FLOAT64_CELLS = 2**22

# Penalties. The noise in a unit's score falls as one over the root of the rows, and so must the penalty.
PENALTY_EXPONENT = 0.5
# The ridge is at most this share of alpha, so that squares do not stand in for linear terms at a lower price.
# Squares of counts have no linear part, and so need no such limit.
LINEAR_SHARE = 0.5
# This ridge holds the linear weights so near 0 that the model is the constant.
CONSTANT_RIDGE = 2.0**20
# A walk divides alpha by this, and a ridge by its square. Scores differ visibly between neighbouring alphas.
PATH_FACTOR = 2
# A walk, early stopping and a descent all end after this many turns without a gain. Single turns are noisy.
PATIENCE = 3
# Units of a higher degree must gain this many standard errors. Extrapolation makes a chance gain dangerous.
SIGNIFICANCE = 2
# A trial must gain this share of the validation score, so that ties go to the higher penalty.
MARGIN = 1e-3
# On a sample it must gain this share. A sample is soon fitted exactly, and then favours too low a penalty.
SAMPLE_MARGIN = 0.05
# A score on fewer rows than this, or on fewer rows of a rare class, is noise.
VALIDATION_ROWS = 40
# With fewer rows than this, not even the scores of all folds together tell anything.
FEWEST_VALIDATED_ROWS = 10
# A model without curves must gain this share of the score, since curves are safer outside the training range.
RIVAL_MARGIN = 0.02
# If it was fitted and scored on a sample, it must gain this share, which no difference between the rows explains.
RIVAL_SAMPLE_MARGIN = 0.25
# Equal rows count as copies where the evidence is this many times what chance would give.
COPY_EXCESS = 10

# Descent. An iteration must gain this share of the statistical error, which `tolerance` estimates. Rounding the
# features to bytes may add the same share to that error.
TOLERANCE = 4e-3
# A trial stops after this many iterations, because the next trial goes on from its network anyway.
TRIAL_ITERATIONS = 6
# L-BFGS corrects the preconditioner by this many past steps. Ill-conditioned tables need that many. A step on
# all rows takes as many iterations, and then looks for new units and can be saved.
HISTORY = 20
# A focused row stays with this multiple of its slope as its chance, which keeps every doubtful row. No chance is
# below one over its square, which bounds the weight of a single row.
FOCUS_SCALE = 4

# Growth. A step seeks at least this many directions at once, which costs a pass little more than one does.
BLOCK = 24
# A network can fill in this many steps, so that a large one takes no more rounds than a small one.
GROWTH_STEPS = 4
# A network is widened up to this many units, and only while its weights take at most WIDEST_BYTES.
WIDEST, WIDEST_BYTES = 320, 16e6
# Twice the units must gain this share of the validation score, which pays for twice the time.
WIDENING_MARGIN = 0.01
# On a table's curves they must gain this share, since product layers find a smaller gain in less time.
TABLE_WIDENING_MARGIN = 0.03
# A search for directions takes this many products. They need only be rough, since descent refines them.
KRYLOV_DEPTH = 3

# Whitening. This multiple of the mean eigenvalue is added to the covariance, or noise would be blown up.
SHRINKAGE = 3.0
# A column whose range is more deviations than this is scaled less, or its rare values would rule the squares.
RANGE_DEVIATIONS = 10
# This many columns with a like range are one kind of measurement, as pixels are, and keep their proportions.
ALIKE_COLUMNS = 32
# Above this width no features x features matrix is formed, so that memory grows linearly.
DENSE_WIDTH = 2048
# Up to this width, the preconditioner weighs the covariance by the loss's curvature at little cost.
SPECTRUM_WIDTH = 128
# A features x features matrix, for the covariance or the duality gap, may take this many multiplications.
MATRIX_WORK = 4e9

# Curves and counts. Whitening evens out waves and categories down to this variance. Others stay costly.
SPARSE_SHRINKAGE = 0.1
# A count's penalty grows with one of these powers of its frequency, by default the first. No single one serves: 1
# is best where rare values carry the signal, and otherwise lets their noise drown it.
FREQUENCY_POWERS = (0.5, 0.0, 1.0)


@dataclass(frozen=True)
class Shape:
    """What a plan needs to know of the data and the loss.

    `cells_per_row` is the width, or for wide sparse data the mean count of non-zeros. `folds` counts the
    folds that can validate, and `held_out_rows` the rows of a validation set that the user gave.
    With curves on `curve_inputs` inputs, `width` counts their levels. `counts` tells that many features are
    sparse counts, such as categories or words. `rounded` tells that the features are kept as bytes,
    and `grouped` that the rows come in groups.
    `informative_share` is twice the share of the rows outside the largest class, and at most 1.
    """

    rows: int
    width: int
    cells_per_row: float
    n_outputs: int
    itemsize: int
    folds: int
    held_out_rows: int = 0
    informative_share: float = 1.0
    flat_loss: bool = False
    curve_inputs: int = 0
    counts: bool = False
    rounded: bool = False
    grouped: bool = False

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return self.width <= DENSE_WIDTH

    @property
    def copy_bytes(self) -> float:
        """The size of a copy of all rows: features with any indices, targets, weights, keys and folds."""
        values = self.cells_per_row * (1 if self.cells_per_row == self.width else 2) + self.n_outputs + 3
        return (self.rows + self.held_out_rows) * values * self.itemsize

    @property
    def split_rows(self) -> tuple[float, float]:
        """The rows on the training side and on the validation side of a split."""
        held = self.rows / max(self.folds, 2)
        return (self.rows, self.held_out_rows) if self.held_out_rows else (self.rows - held, held)


@dataclass(frozen=True)
class Residency:
    """Where the rows are. Whether they stream is left out, so that the workers' memory changes no model."""

    on_gpu: bool = False


@dataclass(frozen=True)
class Stage:
    """Trials on about `rows` rows, which are a `share` of those to train on, for as long as `rule` asks for more.

    A trial fits a network for each of `folds` validation splits, or one network if `folds` is 0. It takes
    up to `steps` steps of the solver, which add units up to `degree`. The fit's penalty is multiplied by
    `penalty_factor`.
    """

    phase: str
    rows: float
    share: float
    folds: int
    degree: int
    penalty_factor: float
    effort: Effort
    rule: Rule
    steps: int = 1


@dataclass(frozen=True)
class Plan:
    """`driver_share` is the share of the rows that the driver copies. `certify` asks for the duality gap."""

    stages: tuple[Stage, ...]
    driver_share: float
    certify: bool


def penalty_factor(rows: float, final_rows: float) -> float:
    """The one law of the penalty: its multiple on `rows` rows, where it is 1 on `final_rows`."""
    return (final_rows / rows) ** PENALTY_EXPONENT


def tolerance(rows: float, weights: float, n_outputs: int) -> float:
    """The share of the objective that an iteration must gain.

    Fitting p weights to n rows has a relative error of about √(p / n), and descent far below that error only
    fits noise. The objective averages over the errors of all outputs, which divides its own by their root.
    All small tables count as equally large, so that a row of weight 3 acts exactly as three rows.
    """
    return TOLERANCE * math.sqrt(min(weights / max(rows, FIRST_SAMPLE_ROWS), 1) / n_outputs)


def knot_count(rows: float, inputs: int) -> int:
    """The most knots of a curve: the root of the rows, while the driver can hold their square for each input."""
    return int(math.sqrt(min(max(rows, FIRST_SAMPLE_ROWS), DRIVER_BYTES / 8 / max(inputs, 32))))


def history_length(nbytes: int) -> int:
    """How many past steps L-BFGS keeps, for weights of this size, within the driver's documented 300 MB."""
    return max(min(HISTORY, 300_000_000 // (2 * nbytes)), 1)


def widest(settings: Settings, width: int) -> int:
    """The most units that validation may choose."""
    if settings.n_neurons != "auto" or settings.alpha != "auto" or not SOLVERS[settings.method].revises:
        return settings.neurons
    return max(min(WIDEST, int(WIDEST_BYTES / 8 / width)), settings.neurons)


def is_wide_and_sparse(cells_per_row: float, width: int) -> bool:
    return width > DENSE_WIDTH and 2 * cells_per_row < width


def has_counts(cells_per_row: float, width: int, many_values: int, curves: bool) -> bool:
    """Whether to treat features as sparse counts. `many_values` of them come from columns with many values."""
    return many_values > SPECTRUM_WIDTH or not curves and is_wide_and_sparse(cells_per_row, width)


def gains_by_bytes(rows: int, width: int) -> bool:
    """Whether dense data is so large that its products rule a fit's time, and that no duality gap is cheap."""
    return width > SPECTRUM_WIDTH and rows * width > FLOAT64_CELLS and matrix_work(rows, width) > MATRIX_WORK


def block_size(n_neurons: int, width: int) -> int:
    """How many directions a search starts from. Very wide ones are too costly to seek more than a network takes."""
    return BLOCK if BLOCK * width <= FLOAT64_CELLS else max(min(BLOCK, n_neurons), 1)


def row_work(cells_per_row: float, vectors: int) -> float:
    """About the multiplications for one row in a pass forward. Each projection costs 30 more to use."""
    return (cells_per_row + 30) * vectors


def matrix_work(rows: float, width: int) -> float:
    """About the multiplications that form a features x features matrix and find its eigenvectors."""
    return (rows + 10 * width) * width**2


def plan(shape: Shape, settings: Settings, residency: Residency) -> Plan:
    """The stages of a fit. Refuses settings that cannot apply to data of this shape."""
    _check(shape, settings)
    planner = _Planner(shape, settings, residency)
    can_validate = shape.held_out_rows or shape.folds and shape.rows >= FEWEST_VALIDATED_ROWS
    search = planner.search() if settings.alpha == "auto" and can_validate else []
    return Plan((*search, *planner.fit(search)), planner.driver_share(), _certifies(shape, settings))


def _sample_sizes(start: float, end: float) -> list[float]:
    """Sizes that grow by about SAMPLE_GROWTH from `start` to `end`. A start near the end is left out."""
    count = round(math.log(max(end / start, 1), SAMPLE_GROWTH))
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
        return ROUND_WORK / row_work(self.shape.cells_per_row, self.vectors)

    @property
    def first_rows(self) -> float:
        """The smallest sample. It has two rows for each feature, and a rare class in every fold."""
        rare = self.shape.folds * VALIDATION_ROWS / self.shape.informative_share
        return max(FIRST_SAMPLE_ROWS, 2 * self.shape.width, rare, self.free_rows)

    @property
    def final_folds(self) -> int:
        """1 if some rows are still held out in the last stage, and otherwise 0."""
        return int(self.settings.early_stopping or self.shape.held_out_rows > 0)

    def available_rows(self, folds: int) -> float:
        return self.shape.split_rows[0] if folds else self.shape.rows

    def driver_share(self) -> float:
        # The small surplus covers the rounding of the stages' shares.
        available = self.shape.split_rows[0]
        share = min(1.001 * _sample_sizes(self.first_rows, available)[0] / available, 1.0)
        return share if share * self.shape.copy_bytes <= DRIVER_BYTES and not self.residency.on_gpu else 0.0

    def stage(self, phase: str, rows: float, folds: int, degree: int, rule: Rule, **effort: Any) -> Stage:
        settings, shape = self.settings, self.shape
        share, large_block = rows / self.available_rows(folds), math.ceil(settings.neurons / GROWTH_STEPS)
        usual = Effort(
            iterations=TRIAL_ITERATIONS if self.revises else HISTORY,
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
            return replace(stage, effort=replace(usual, block=large_block, restart=True), steps=GROWTH_STEPS)
        return stage

    def search(self) -> list[Stage]:
        """The ridge first, then alpha on a sample and again on more rows, and then the cubes' penalty."""
        shape, settings = self.shape, self.settings
        available, held = shape.split_rows
        most = min(available, max(SEARCH_CELLS / max(shape.cells_per_row, 1), self.first_rows))
        sizes = _sample_sizes(self.first_rows, most)
        first, last = sizes[0], sizes[-1] if self.revises else sizes[:2][-1]
        small = shape.rows <= min(FIRST_SAMPLE_ROWS, self.free_rows / max(shape.folds, 1))
        rare = held * shape.informative_share < VALIDATION_ROWS
        wanted = shape.folds if rare else math.ceil(SMALL_VALIDATION_ROWS / held) if small else 1
        folds = 1 if shape.held_out_rows else min(wanted, shape.folds)
        given = {"linear": settings.linear_alpha, "squares": "auto", "cubes": settings.cube_alpha}
        free = tuple(term for term, value in given.items() if value == "auto")
        degree = 2 if settings.neurons else 1

        def walk(rows: float, degree: int, term: str) -> list[Stage]:
            is_ridge = term == "linear" or not self.revises
            rule = Walk(
                term,
                below=free[: free.index(term)] if term in free else (),
                factor=PATH_FACTOR ** (-2 if is_ridge else -1),
                linear_share=math.inf if shape.counts else LINEAR_SHARE,
                significance=SIGNIFICANCE,
                margin=MARGIN if rows == last else SAMPLE_MARGIN,
                cautious=shape.rows < VALIDATION_ROWS,
                patience=PATIENCE,
                hasty=last > (self.free_rows if shape.counts else self.first_rows),
                full_step_gain=SAMPLE_MARGIN if shape.counts else None,
            )
            return [self.stage("search", rows, folds, degree, rule)] if term in free else []

        stages = [self.stage("search", first, folds, 1, Once()), *walk(first, 1, "linear")]
        if degree == 2:
            stages += walk(first, 2, "squares")
        if last > first:
            # The walk goes on from the sample's own penalty, and so tests the law and does not rely on it.
            stages.append(self.stage("search", last, folds, degree, Once(penalty_factor(first, last), free)))
            stages += walk(last, degree, "squares" if degree == 2 else "linear")
        # One output of image features gains less from more units than a change of seed moves it, at a high cost.
        is_dense = shape.cells_per_row == shape.width > SPECTRUM_WIDTH
        if (most_units := widest(settings, shape.width)) > settings.neurons and not (
            is_dense and shape.n_outputs == 1
        ):
            margin = TABLE_WIDENING_MARGIN if shape.curve_inputs and not shape.counts else WIDENING_MARGIN
            widening = self.stage("search", last, folds, 2, Widen(most_units, margin))
            stages.append(replace(widening, steps=2 if is_dense else 1))
        if degree == 2 and settings.degree == 3:
            stages += walk(last, 3, "cubes") or [self.stage("search", last, folds, 3, Once())]
            stages += walk(last, 3, "squares")
        if shape.grouped and self.revises and (larger := _sample_sizes(last, available)[1:]):
            # The law counts rows, and more rows of the same groups may be no more evidence.
            rest, top = penalty_factor(larger[0], self.available_rows(self.final_folds)), stages[-1].degree
            rules = Once(), HoldPenalty(free, penalty_factor(last, larger[0]), rest, MARGIN)
            stages += [self.stage("search", larger[0], folds, top, rule) for rule in rules]
        return stages

    def fit(self, search: list[Stage]) -> list[Stage]:
        """Growing samples, and then all rows until the objective has settled."""
        settings, folds, depth = self.settings, self.final_folds, self.settings.degree
        rows = self.available_rows(folds)
        limit = settings.max_iter if self.revises else None
        rule = EarlyStopping(limit, PATIENCE) if settings.early_stopping else UntilSettled(limit)
        usual = self.stage("fit", rows, folds, depth, rule).effort
        tol = usual.tol if settings.tol == "auto" else float(settings.tol)
        if settings.tol == "auto" and settings.certify is True and rows <= self.free_rows:
            tol = 0.0  # The user wants a small gap, and here the last digits are cheap.
        if not self.revises:
            refit = {"iterations": settings.max_iter, "tol": tol}
            affine = self.stage("fit", rows, folds, 1, Once(), restart=True, **refit)
            return [affine, self.stage("fit", rows, folds, depth, rule, **refit)]

        sizes, stages = _sample_sizes(search[-1].rows if search else self.first_rows, rows), []
        if not search:
            stages.append(self.stage("fit", sizes[0], folds, 1, Once()))
        if not search and (depth == 3 or sizes[0] < rows):
            stages.append(replace(self.stage("fit", sizes[0], folds, 2, Once()), steps=GROWTH_STEPS))
        stages += [self.stage("fit", size, folds, depth, Once()) for size in sizes[1:-1]]
        if usual.focus:
            focused = self.stage("fit", rows, folds, depth, Once(), exchange=True)
            stages.append(replace(focused, steps=GROWTH_STEPS))
        iterations = TRIAL_ITERATIONS if settings.early_stopping else HISTORY
        exchange = usual.exchange or not usual.focus
        # Rounded coefficients blur the gradient by about the usual tolerance, so a lower one needs exact products.
        effort = {"iterations": iterations, "tol": tol, "exchange": exchange, "integers": tol >= usual.tol}
        last = self.stage("fit", rows, folds, depth, rule, exact=True, **effort)
        return [*stages, last]


def _convex(shape: Shape, settings: Settings) -> bool:
    return shape.n_outputs == 1 and settings.degree == 2


def _has_gap(shape: Shape, settings: Settings) -> bool:
    penalised = 0 not in (settings.alpha, settings.linear_alpha)
    return (
        settings.method == "refined"
        and _convex(shape, settings)
        and penalised
        and shape.narrow
        and not shape.counts
        and not shape.rounded
    )


def _certifies(shape: Shape, settings: Settings) -> bool:
    cheap = matrix_work(shape.rows, shape.width) <= MATRIX_WORK
    return _has_gap(shape, settings) and (cheap if settings.certify == "auto" else bool(settings.certify))


def _check(shape: Shape, settings: Settings) -> None:
    if settings.method == "corrective" and shape.n_outputs > 1:
        raise DpolyError("The corrective solver fits one output or two classes. Use refined or greedy.")
    if settings.early_stopping and not (shape.folds or shape.held_out_rows):
        raise DpolyError("Early stopping needs two groups of rows or more, or a validation set.")
    if settings.certify is True and not _has_gap(shape, settings):
        raise DpolyError(
            f"A duality gap needs one output, a penalty above 0, at most {DENSE_WIDTH} features, and no "
            "columns with many values. Leave certify out."
        )
    if settings.frequency_power != "auto" and not shape.counts:
        raise DpolyError(
            f"frequency_power is for whitened fits on many categories, or on over {DENSE_WIDTH} sparse features. "
            "Leave it out."
        )


def workspace(settings: Settings, n_outputs: int, width: int, itemsize: int) -> int:
    """The bytes that a kernel needs beside its block: copies of the layer, a covariance, and tiles.

    `itemsize` is that of a sum over rows.
    """
    vectors = n_outputs + max(widest(settings, width), BLOCK) * (3 if settings.degree == 3 else 1)
    covariance = 0 if width > DENSE_WIDTH else 24 * width**2
    return max(5 * itemsize * vectors * width + 32 * vectors**2, covariance) + 100_000 * vectors + 20_000_000

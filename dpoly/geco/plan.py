"""The data types of a fit's plan, and the tuning constants and formulas from which `planner` makes one.

This module has the constants that shape the plan, and those that several modules share. A constant that
serves one module only is usually defined there, as in `constraints.py`, `steps/precision.py` and
`blocks/block.py`. Product layers have their own in `layers/plan.py`. For many of the constants here,
`benchmarks/suite.py ablate` switches off the effect and shows what the tuning suite loses.

Terms:

trial: one fit with one penalty, which usually starts from the previous trial's network.
stage: a series of trials on the same rows. A `rules.Rule` picks their penalties and ends the stage.
search: the stages that choose the penalties by validation, before the final fit.
walk: a stage that lowers one penalty step by step, along its regularisation path.
exact pass: a full-batch evaluation of the objective and its gradient, as L-BFGS needs.
sweep: minibatch stochastic descent, which replaces exact passes when there are many rows.
share: in a sweep, one of the subsets of rows on which steps are taken in parallel, as in local SGD. Where a
    name such as `driver_share` speaks of a share of something, it means a fraction.
counts: sparse features that are mostly 0, such as one-hot categories and word counts.
curves: learned piecewise-linear functions of single columns. A "level" is one of their features: a knot, a
    category, or the indicator of a missing value.
stack: the product layers (`dpoly.layers`) that may be trained after GECO's network.
"""

import math
from dataclasses import dataclass

from dpoly.geco.rules import Rule
from dpoly.geco.settings import SOLVERS, Settings
from dpoly.geco.state import Effort

# --- Samples and memory ---

# The number of multiplications that take about as long as one round trip through dask. A pass with less work
# is not worth subsampling, and a table whose pass is no more work is fitted on the driver.
ROUND_WORK = 2e8
# The fewest rows in the first sample. With fewer, the covariance and the first units of image-sized data are
# mostly noise. A table of up to this many rows counts as small: one fifth of it is too noisy to validate on,
# so it is cross-validated on several folds.
FIRST_SAMPLE_ROWS = 6000
# A small table is cross-validated on as many folds as it takes to hold out this many rows in total. More
# folds would seldom change the chosen penalty.
SMALL_VALIDATION_ROWS = 1500
# Each sample has about this many times the rows of the previous one. With a ratio of 4, a step on each of the
# samples costs, in total, a third of one step on all rows.
SAMPLE_GROWTH = 4
# The search for penalties trains on at most this many feature values (rows x values in a row), so that its
# cost does not grow with the data.
SEARCH_CELLS = 1.5e8
# Where stochastic descent is possible, a sample for full-batch descent has at most this many rows. On more
# than twice as many rows, minibatch steps get further in the same time.
SAMPLE_ROWS = 500_000
# The most bytes of rows that the driver copies into its own memory. Any laptop can spare this much.
DRIVER_BYTES = 64e6
# Data with up to this many feature values is held in float64, since the extra time is not noticeable.
FLOAT64_CELLS = 2**22
# The most levels (features) of curves for which blocks use the compact form of `blocks/hats.py`. With more
# levels, a block uses few of them, and gains more from storing only the columns that it uses.
HAT_LEVELS = 2**16

# --- The search for penalties ---

# The penalty is proportional to rows ** -PENALTY_EXPONENT, because the noise in a candidate unit's score
# falls as 1 / √rows.
PENALTY_EXPONENT = 0.5
# The ridge penalty on the linear weights is at most this fraction of alpha, the penalty on squares. Otherwise
# squares could imitate linear terms at a lower penalty. Squares of sparse counts have no linear part, so the
# limit does not apply to them.
LINEAR_SHARE = 0.5
# A ridge penalty so strong that the linear weights stay near 0, and the model predicts a constant.
CONSTANT_RIDGE = 2.0**20
# Each trial along the regularisation path divides alpha by this factor, or a ridge penalty by its square.
# That spacing is wide enough for neighbouring trials to have visibly different scores.
PATH_FACTOR = 2
# The search along a regularisation path, early stopping and L-BFGS each end after this many trials, steps or
# iterations without enough improvement. A single one is too noisy to decide on.
PATIENCE = 3
# The first units of a higher degree are kept only if they improve the validation score by this many standard
# errors. A unit that was kept by chance is dangerous, because it extrapolates badly.
SIGNIFICANCE = 2
# A trial is kept only if it improves the validation score by this fraction, so that the stronger penalty wins
# a tie.
MARGIN = 1e-3
# On the search's first, smaller sample, a trial must improve the validation score by this fraction. A sample
# is soon fitted exactly, and then favours too weak a penalty.
SAMPLE_MARGIN = 0.05
# When the network mainly initialises product layers on many rows, a trial must improve the validation score
# by this fraction. For a smaller gain, the time is better spent on the layers.
BRIEF_MARGIN = 0.01
# When the network mainly initialises product layers, and `max_seconds` is below this many seconds, the first
# sample shrinks in proportion to `max_seconds`.
BRIEF_SECONDS = 10
# A validation score is treated as noise if it rests on fewer rows than this, or on fewer rows of a rare
# class.
VALIDATION_ROWS = 40
# With fewer training rows than this, the penalty is not chosen by validation, since even the scores of all
# folds together are uninformative.
FEWEST_VALIDATED_ROWS = 10
# A rival model, which has neurons but no curves, replaces the model with curves only if it improves the
# validation score by this fraction. Curves are preferred because they are safer outside the training range.
RIVAL_MARGIN = 0.02
# A rival model without curves that was fitted and scored on only a sample must improve the validation score
# by this fraction, which is more than the use of different rows could explain.
RIVAL_SAMPLE_MARGIN = 0.25
# The sample for the rival model without curves has about RIVAL_ROWS rows, or RIVAL_FEATURE_ROWS for each
# feature if that is more. That is enough to detect a gain of RIVAL_SAMPLE_MARGIN.
RIVAL_ROWS, RIVAL_FEATURE_ROWS = 7000, 20
# With a time column, validation uses the latest rows, cut into periods. Before a trial is scored, this
# fraction of its bias (its error in the mean level) in each period is removed, because the trend's forecast
# corrects that bias after the fit. The bias would otherwise dominate the search. The remaining fraction still
# rewards a trial that follows the trend.
LEVEL_SHARE = 0.8
# With a time column, a trial's score is a weighted geometric mean of its scores on the latest rows and on
# some earlier rows, and this is the weight of the earlier rows. A trial does not forecast the trend, so the
# latest rows alone would favour too strong a penalty.
EARLIER_WEIGHT = 0.7
# The Newton step that corrects a period's bias (see LEVEL_SHARE) is clipped to this size, on the scale of the
# coded targets.
LARGEST_SHIFT = 3
# Equal rows are treated as duplicates, and kept in one validation fold, if they are this many times as
# frequent as chance would make them. `prepass/copies.py` has the full test.
COPY_EXCESS = 10

# --- Full-batch descent ---

# The most rows used to estimate the preconditioner of a model with curves, or to check a sweep for
# divergence. Both need only be rough.
CURVATURE_ROWS = 24_000

# Descent stops when an iteration lowers the objective by less than this fraction of the statistical error,
# which `tolerance` estimates. Rounding the features to bytes may raise that error by the same fraction.
TOLERANCE = 4e-3
# The relative stopping tolerance for an additive model with a given penalty. It is tiny so that other
# software for generalised linear models can reproduce the coefficients.
TABLE_TOLERANCE = 1e-13
# The most L-BFGS iterations in one trial. A few suffice, because the next trial continues from the same
# network.
TRIAL_ITERATIONS = 6
# The number of past steps that L-BFGS keeps. Ill-conditioned tables need this many. A solver step on all rows
# also runs this many iterations, after which the fit looks for new units and can be saved.
HISTORY = 20
# In importance sampling (`steps/focus.py`), a row is kept with probability FOCUS_SCALE times the size of its
# loss derivative, which keeps every row whose class is in doubt. The probability is at least 1 /
# FOCUS_SCALE², which bounds the weight of a single row.
FOCUS_SCALE = 4

# --- Stochastic descent (sweeps) ---

# A minibatch has enough rows for this many multiplications, so that the work on its rows outweighs that of
# updating the weights.
STEP_WORK = 3e7
# A minibatch also has at least this effective number of rows (see `Shape.evidence`).
BATCH_EVIDENCE = 200
# If `Shape.informative_share` is below this value, the minority classes count as rare, and the effective
# number of rows is reduced in proportion.
USUAL_INFORMATIVE = 0.1
# Stochastic descent processes SWEEP_FACTOR * √rows rows in total, and at most SWEEP_ROWS. If that is more
# than one epoch, it runs one epoch and full-batch descent follows, which then gains more in the same time.
SWEEP_FACTOR, SWEEP_ROWS = 3000, 32e6
# Full-batch descent that follows stochastic descent stops at this multiple of the usual tolerance.
FINISH_TOLERANCE = 4
# Between two averagings of the weights, each parallel share of the rows takes at most ROUND_STEPS steps, and
# holds at most ROUND_BYTES bytes of rows.
ROUND_STEPS, ROUND_BYTES = 24, 32e6
# The memory projection assumes that a worker holds this many copies of the rows that are being redistributed
# to the parallel shares of a stochastic descent.
DEALT_COPIES = 4
# The bytes of memory that Numba and its compiled loops take in each process.
COMPILER_BYTES = 120e6
# When product layers on many rows will follow, stochastic descent on GECO's network processes only this
# fraction of its usual rows, since the layers gain more from the time.
BRIEF_SHARE = 0.15
# If rows are so wide that ROUND_BYTES holds fewer than FEWEST_ROUND_STEPS minibatches, a share still gets
# that many in a round. If those exceed WIDE_ROUND_BYTES, stochastic descent is not used.
FEWEST_ROUND_STEPS, WIDE_ROUND_BYTES = 4, 128e6
# The learning rate is chosen so that gradient noise raises the objective by a set fraction of the loss (or of
# the loss's gain over a constant, if that is smaller). The fraction is STEP_NOISE while the rate is annealed,
# and STEADY_NOISE in the constant-rate phase, which explores.
STEP_NOISE, STEADY_NOISE = 0.03, 0.08
# The learning rate is raised until the steps of a sweep add up to SWEEP_NEWTON_STEPS full Newton steps, but
# only as far as gradient noise adds at most the fraction MOST_NOISE to the loss.
SWEEP_NEWTON_STEPS, MOST_NOISE = 4, 0.3
# A round of stochastic descent has diverged, and is undone, if it leaves the objective above this multiple of
# a reference: its value on a sample before the sweep, or for sparse counts the loss of a constant.
DIVERGENCE_FACTOR = 2
# The squared size of the minibatch gradients is tracked by an exponential moving average, in which the latest
# gradient has this weight.
NOISE_WEIGHT = 0.3
# STEP_MOMENTUM is the heavy-ball momentum: the fraction of the velocity that each step keeps. HIGHEST_RATE
# caps the learning rate, so that the steady-state velocity is at most that multiple of a Newton step.
STEP_MOMENTUM, HIGHEST_RATE = 0.7, 2.0
# By default, stochastic descent has at most one parallel share for every SHARE_ROWS rows, since a share with
# fewer rows gains nothing. More than MOST_SHARES shares would spend their time exchanging rows.
SHARE_ROWS, MOST_SHARES = 250_000, 16

# --- Stochastic descent on sparse counts ---

# Sparse counts are fitted by stochastic descent if they have more than COUNT_CELLS stored values. A minibatch
# then has COUNT_BATCH rows.
COUNT_CELLS, COUNT_BATCH = 1e8, 1024
# Sparse counts use stochastic descent only if the effective number of rows (`Shape.evidence`) is at least
# this fraction of all rows. With equal weights, that holds while the rare class has at least 0.25% of the
# rows.
EVEN_SHARE = 0.05
# Before stochastic descent on sparse counts, the trials on the sample use only this many of the most frequent
# count features.
FREQUENT_FEATURES = 2**15
# On sparse counts, one row moves a feature's weight by a fraction of the Newton step for that row. For a
# feature that occurs in m rows of the sweep, the fraction is
# min(max(COUNT_RATE / √m, COUNT_NEWTON_STEPS / m), HIGHEST_COUNT_RATE).
COUNT_RATE, COUNT_NEWTON_STEPS, HIGHEST_COUNT_RATE = 0.05, 2.0, 0.3
# On sparse counts, the squares' learning rates are set from the curvature at the start of a round. If the
# curvature grows by more than this factor within the round, their steps shrink in proportion.
CURVATURE_GROWTH = 8
# On sparse counts, the projections are centred by a running mean over about this many minibatches.
CENTRED_BATCHES = 16
# On sparse counts, a minibatch moves the intercept and the output weights by this fraction of their Newton
# step.
HEAD_RATE = 0.03

# --- Adding units ---

# The greedy step looks for at least this many candidate directions at once. A pass over the data costs little
# more for this many vectors than for one.
BLOCK = 24
# A greedy step adds enough units for the network to reach its size limit in this many steps, so that a large
# network takes no more rounds than a small one.
GROWTH_STEPS = 4
# The search may raise the limit on the number of units up to WIDEST, and only while the weights take at most
# WIDEST_BYTES bytes.
WIDEST, WIDEST_BYTES = 320, 16e6
# Doubling the number of units must improve the validation score by this fraction, to justify twice the time.
WIDENING_MARGIN = 0.01
# For a table with curves, doubling the number of units must improve the validation score by this fraction,
# since product layers find a smaller gain in less time.
TABLE_WIDENING_MARGIN = 0.03
# The number of matrix products (passes over the data) in one search for eigenvectors. The eigenvectors need
# only be rough, since descent refines them.
KRYLOV_DEPTH = 3

# --- Whitening ---

# Before whitening, this multiple of the mean eigenvalue is added to the covariance's diagonal. Full whitening
# would amplify directions that hold only noise.
SHRINKAGE = 3.0
# A column whose range exceeds this many standard deviations is divided by more than its standard deviation.
# Otherwise its rare large values would dominate the squares.
RANGE_DEVIATIONS = 10
# If there are at least this many columns and nearly all have a similar range, they are taken for one kind of
# measurement, as pixels are, and are all scaled by the same factor.
ALIKE_COLUMNS = 32
# With more features than this, no features x features matrix is formed, so that memory grows linearly with
# the number of features.
DENSE_WIDTH = 2048
# The most coordinates for which a full eigendecomposition counts as cheap. Up to this many features, the
# preconditioner uses the covariance weighted by the loss's curvature. Whitening for sparse data decorrelates
# at most this many coordinates.
SPECTRUM_WIDTH = 128
# The budget, in multiplications, for a features x features matrix: the covariance, or the matrix behind the
# duality gap.
MATRIX_WORK = 4e9

# --- Curves and sparse counts ---

# Whitening for curves and sparse counts adds this amount to each coordinate's variance. Coordinates of more
# variance are scaled to about 1. Those of less, such as rapid oscillations of a curve and rare categories,
# stay small, and so stay strongly penalised.
SPARSE_SHRINKAGE = 0.1
# An input with a curve is scaled as if it had at least this variance, which is that of a column that is 0 in
# half of the rows and 1 in the others. If a rare flag were scaled to a variance of 1, its few rows would get
# huge coordinates, and their squares would dominate the fit.
LEAST_CURVE_VARIANCE = 0.25
# The most rows used to test whether the targets have narrow spikes as a function of an input.
SPIKE_ROWS = 300_000
# In a unit, the penalty on a count feature's weight grows with its frequency raised to one of these powers.
# The first is the default. No single power suits all data: 1 is best where rare values carry the signal, and
# elsewhere lets their noise swamp it.
FREQUENCY_POWERS = (0.5, 0.0, 1.0)


@dataclass(frozen=True)
class Shape:
    """What the planner needs to know about the data and the loss.

    rows: the number of training rows, including those in validation folds.
    width: the number of features. With curves, that is the number of their levels.
    cells_per_row: the values stored for a row: `width`, or for wide sparse data the mean number of non-zeros.
    itemsize: the bytes of one floating-point value.
    folds: the number of folds that can be used for validation.
    held_out_rows: the rows of a validation set that the user gave, or 0.
    informative_share: twice the fraction of the rows outside the largest class, and at most 1.
    flat_loss: whether well-predicted rows add almost nothing to the gradient (`Loss.flat_at_good_rows`).
    curve_inputs: the number of inputs that have curves, or 0 without curves.
    counts: whether many features are sparse counts, such as categories or words.
    rounded: whether the features are stored as bytes.
    grouped: whether the rows come in groups, each of which stays in one fold.
    before_stack: whether product layers on many rows will be initialised from this network.
    effective_share: the effective sample size under the row weights, as a fraction of `rows`.
    validating_share: the first fold's fraction of the rows if the folds are uneven by design, and otherwise
        0.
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
    before_stack: bool = False
    effective_share: float = 1.0
    validating_share: float = 0.0

    @property
    def evidence(self) -> float:
        """The effective number of rows: `rows`, reduced for uneven row weights and for rare classes."""
        return max(self.rows * self.effective_share * min(self.informative_share / USUAL_INFORMATIVE, 1), 1)

    def rows_to_take(self, factor: float, most: float) -> float:
        """The total number of rows that a stochastic descent should process.

        In effective rows, that is `factor` * √evidence, and at most `most`. The result is in actual rows.
        """
        return min(factor * math.sqrt(self.evidence), most) * self.rows / self.evidence

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return self.width <= DENSE_WIDTH

    @property
    def row_bytes(self) -> float:
        """The bytes of a copy of one row: its features with any sparse indices, targets, weight, key and fold."""
        values = self.cells_per_row * (1 if self.cells_per_row == self.width else 2) + self.n_outputs + 3
        return values * self.itemsize

    @property
    def dealt_bytes(self) -> float:
        """The bytes of one row when it is sent for stochastic descent. Rounded features take one byte each."""
        return self.row_bytes - self.rounded * self.cells_per_row * (self.itemsize - 1)

    @property
    def copy_bytes(self) -> float:
        """The bytes of a copy of all rows, including any validation set."""
        return (self.rows + self.held_out_rows) * self.row_bytes

    @property
    def split_rows(self) -> tuple[float, float]:
        """The number of training rows and the number of validation rows in one split."""
        held = self.rows * self.validating_share or self.rows / max(self.folds, 2)
        return (self.rows, self.held_out_rows) if self.held_out_rows else (self.rows - held, held)


@dataclass(frozen=True)
class Residency:
    """Whether the rows are on a GPU, and how many threads (possibly 0) can run stochastic descent in parallel.

    Whether the rows stream from disk is deliberately left out, so that the workers' memory cannot change the
    model.
    """

    on_gpu: bool = False
    threads: int = 0


@dataclass(frozen=True)
class Stage:
    """A series of trials on the same rows, which goes on until `rule` ends it.

    phase: "search" while penalties are being chosen, and "fit" afterwards.
    rows, share: the approximate number of training rows, and that number as a fraction of those available.
    folds: a trial fits one network for each of this many validation splits, or one on all rows if this is 0.
    degree: the highest degree of the units that may be added: 1 (none), 2 (squares) or 3 (cubes).
    penalty_factor: the multiplier that adapts the fit's penalty to this stage's number of rows.
    effort, steps: a trial takes up to `steps` solver steps, each limited by `effort`.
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
    """The stages of a fit, and what must be set up for them.

    driver_share: the fraction of the rows that the driver copies into its own memory.
    certify: whether the duality gap is computed at the end.
    frequent_share: if not 0, trials on up to this fraction of the rows use only the most frequent features.
    share_bytes: the bytes of rows that one parallel share holds in a round of stochastic descent, or 0 if the
        plan has no stochastic descent.
    """

    stages: tuple[Stage, ...]
    driver_share: float
    certify: bool
    frequent_share: float = 0.0
    share_bytes: float = 0.0


def penalty_factor(rows: float, final_rows: float) -> float:
    """The factor that converts a penalty for `final_rows` training rows into one for `rows` rows."""
    return (final_rows / rows) ** PENALTY_EXPONENT


def tolerance(rows: float, weights: float, n_outputs: int) -> float:
    """The stopping tolerance: the fraction by which an iteration must lower the objective.

    Fitting p weights to n rows has a relative statistical error of about √(p / n), and optimising far below
    that error only fits noise. The objective averages the errors of all outputs, which divides its own error
    by √n_outputs. All small tables count as equally large, so that a row of weight 3 acts exactly as three
    rows.
    """
    return TOLERANCE * math.sqrt(min(weights / max(rows, FIRST_SAMPLE_ROWS), 1) / n_outputs)


def share_count(rows: float, settings: Settings, residency: Residency) -> int:
    """The number of row subsets (shares) on which stochastic descent runs in parallel.

    The automatic number is at least 2. A single thread runs both in turn, and so gives the same model as two
    threads.
    """
    automatic = max(min(residency.threads, int(rows / SHARE_ROWS), MOST_SHARES), 2)
    return automatic if settings.shares == "auto" else int(settings.shares)


def round_momentum(shares: int) -> float:
    """The outer momentum of local SGD: the fraction of a round's weight change that is added again in the next.

    It grows with the number of parallel shares, since their average has less noise and can safely go further.
    """
    return 0.8 * (1 - 1 / shares)


def knot_count(rows: float, inputs: int) -> int:
    """The most knots that one curve may have.

    That is √rows, limited so that a knots x knots matrix for each input fits in DRIVER_BYTES.
    """
    return int(math.sqrt(min(max(rows, FIRST_SAMPLE_ROWS), DRIVER_BYTES / 8 / max(inputs, 32))))


def history_length(nbytes: int) -> int:
    """How many past steps L-BFGS keeps for weights of `nbytes` bytes, within the driver's limit of 300 MB."""
    return max(min(HISTORY, 300_000_000 // (2 * nbytes)), 1)


def widest(settings: Settings, width: int) -> int:
    """The largest limit on the number of units that the search may choose, for `width` features."""
    if (
        settings.n_neurons != "auto"
        or settings.alpha != "auto"
        or not settings.neurons
        or not SOLVERS[settings.method].revises
    ):
        return settings.neurons
    return max(min(WIDEST, int(WIDEST_BYTES / 8 / width)), settings.neurons)


def is_wide_and_sparse(cells_per_row: float, width: int) -> bool:
    return width > DENSE_WIDTH and 2 * cells_per_row < width


def has_counts(cells_per_row: float, width: int, many_values: int, curves: bool) -> bool:
    """Whether to treat the features as sparse counts.

    `many_values` is the number of features that come from columns with many distinct values.
    """
    return many_values > SPECTRUM_WIDTH or not curves and is_wide_and_sparse(cells_per_row, width)


def gains_by_bytes(rows: int, width: int) -> bool:
    """Whether dense data is large enough to be worth storing as int8.

    Its matrix products must dominate the fit's time, and the duality gap, which rounding rules out, must be
    too costly anyway.
    """
    return width > SPECTRUM_WIDTH and rows * width > FLOAT64_CELLS and matrix_work(rows, width) > MATRIX_WORK


def block_size(n_neurons: int, width: int) -> int:
    """The number of random vectors from which the greedy step starts its search.

    With very many features each vector is costly, so the number is then at most the network's `n_neurons`.
    """
    return BLOCK if BLOCK * width <= FLOAT64_CELLS else max(min(BLOCK, n_neurons), 1)


def row_work(cells_per_row: float, vectors: int) -> float:
    """The approximate multiplications in a forward pass of one row through `vectors` weight vectors.

    Using a projection after it is computed costs about as much as 30 further multiplications.
    """
    return (cells_per_row + 30) * vectors


def matrix_work(rows: float, width: int) -> float:
    """The approximate multiplications to form a features x features matrix and find its eigenvectors."""
    return (rows + 10 * width) * width**2


def workspace(settings: Settings, n_outputs: int, width: int, itemsize: int) -> int:
    """The bytes of working memory that a kernel needs in addition to its block of rows.

    They cover copies of the weight matrix, a covariance matrix, and tiles of rows. `itemsize` is the bytes of
    one value in the kernel's sums over rows.
    """
    vectors = n_outputs + max(widest(settings, width), BLOCK) * (3 if settings.degree == 3 else 1)
    covariance = 0 if width > DENSE_WIDTH else 24 * width**2
    return max(5 * itemsize * vectors * width + 32 * vectors**2, covariance) + 100_000 * vectors + 20_000_000

"""What a plan of GECO's fit consists of, and the constants and laws by which `planner` makes one.

`benchmarks/suite.py ablate` removes each constant in turn, and shows what the tuning suite loses.
"""

import math
from dataclasses import dataclass

from dpoly.geco.rules import Rule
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
# A sample on which exact passes run has at most this many rows. Beyond twice as many, small steps get further.
SAMPLE_ROWS = 500_000
# The driver's copy of rows stays below this size, which fits beside anything on a laptop.
DRIVER_BYTES = 64e6
# Up to this many values, double precision costs no time that anyone would notice.
FLOAT64_CELLS = 2**22
# With more levels than this, a block of curves uses few of them, and gains more from keeping only those.
HAT_LEVELS = 2**16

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
# Before a stack on many rows it must gain this share. A trial's time is otherwise better spent on the stack.
BRIEF_MARGIN = 0.01
# With a `max_seconds` below this, the first sample before such a stack shrinks in proportion.
BRIEF_SECONDS = 10
# A score on fewer rows than this, or on fewer rows of a rare class, is noise.
VALIDATION_ROWS = 40
# With fewer rows than this, not even the scores of all folds together tell anything.
FEWEST_VALIDATED_ROWS = 10
# A model without curves must gain this share of the score, since curves are safer outside the training range.
RIVAL_MARGIN = 0.02
# If it was fitted and scored on a sample, it must gain this share, which no difference between the rows explains.
RIVAL_SAMPLE_MARGIN = 0.25
# Such a sample has about this many rows, or this many for each feature, which show so large a gain.
RIVAL_ROWS, RIVAL_FEATURE_ROWS = 7000, 20
# On the latest rows, a trial is forgiven this share of its error in each period's level, which the trend's forecast
# mends afterwards. That error would otherwise decide the search. The rest still rewards a trial that follows the trend.
LEVEL_SHARE = 0.8
# A trial does not forecast, so the latest rows alone would favour too strong a penalty. Its score on some
# earlier rows therefore has this weight in a geometric mean with its score on the latest.
EARLIER_WEIGHT = 0.7
# A step of Newton's method towards that level is at most this large, on the scale of the coded targets.
LARGEST_SHIFT = 3
# Equal rows count as copies where the evidence is this many times what chance would give.
COPY_EXCESS = 10

# The preconditioner's moments come from at most this many rows, since it need only be rough.
CURVATURE_ROWS = 24_000

# Descent. An iteration must gain this share of the statistical error, which `tolerance` estimates. Rounding the
# features to bytes may add the same share to that error.
TOLERANCE = 4e-3
# An additive model with a given penalty is held against other software, and so descends until it gains this share.
TABLE_TOLERANCE = 1e-13
# A trial stops after this many iterations, because the next trial goes on from its network anyway.
TRIAL_ITERATIONS = 6
# L-BFGS corrects the preconditioner by this many past steps. Ill-conditioned tables need that many. A step on
# all rows takes as many iterations, and then looks for new units and can be saved.
HISTORY = 20
# A focused row stays with this multiple of its slope as its chance, which keeps every doubtful row. No chance is
# below one over its square, which bounds the weight of a single row.
FOCUS_SCALE = 4

# Stochastic descent. A step has a batch of this many multiplications, which outweigh its work on the weights.
STEP_WORK = 3e7
# It also has at least this much evidence, in ordinary rows.
BATCH_EVIDENCE = 200
# Classes are rare, and their rows less evidence, below this informative share.
USUAL_INFORMATIVE = 0.1
# The descent takes this multiple of the root of the rows, and no more than the second number. Where that is more than
# a pass, it takes one pass, and exact ones follow, since they then gain more in the same time.
SWEEP_FACTOR, SWEEP_ROWS = 3000, 32e6
# Exact passes after a sweep end at this multiple of the usual tolerance.
FINISH_TOLERANCE = 4
# In a round, a share takes at most this many steps, and holds at most this many bytes of rows.
ROUND_STEPS, ROUND_BYTES = 24, 32e6
# While rows are dealt to the shares, a worker may hold this many copies of them.
DEALT_COPIES = 4
# Numba and its compiled loops take this much memory in each process.
COMPILER_BYTES = 120e6
# Before a stack of product layers on many rows, the sweep takes this share of its rows, since the stack gains more.
BRIEF_SHARE = 0.15
# Rows so wide that those bytes hold fewer batches than this get that many, if they fit in the second number of bytes.
FEWEST_ROUND_STEPS, WIDE_ROUND_BYTES = 4, 128e6
# The noise of the gradients may raise the objective by this share, or at a steady rate, which explores, by the second.
STEP_NOISE, STEADY_NOISE = 0.03, 0.08
# The rates of a sweep add up to at least this many Newton steps, unless the noise would then be over the second share.
SWEEP_TURNS, MOST_NOISE = 4, 0.3
# A round has diverged if it multiplies the objective of a sample by more than this.
DIVERGED = 2
# The size of the gradients is a running mean, in which the latest has this weight.
NOISE_WEIGHT = 0.3
# The velocity keeps this share in each step, and its lasting speed is at most this multiple of Newton's step.
STEP_MOMENTUM, HIGHEST_RATE = 0.7, 2.0
# A share gains only with this many rows of its own. More shares than these would spend their time on exchanging rows.
SHARE_ROWS, MOST_SHARES = 250_000, 16

# Sparse counts take stochastic steps beyond this many values, in batches of this many rows.
COUNT_CELLS, COUNT_BATCH = 1e8, 1024
# They do so only if the evidence is this share of the rows, which holds down to 0.25% of a rare class.
EVEN_SHARE = 0.05
# The trials on their sample see this many of the most frequent counts.
FREQUENT_FEATURES = 2**15
# A row moves a feature by a share of its Newton step. That share is the first number over the root of the feature's
# rows, or the second over their count where that is more, and never more than the third.
COUNT_RATE, COUNT_TURNS, HIGHEST_COUNT_RATE = 0.05, 2.0, 0.3
# Within a round, the squares' steps shrink once their curvature has grown by this factor.
CURVATURE_GROWTH = 8
# The projections are centred on their mean over about this many batches.
CENTRED_BATCHES = 16
# A batch moves the intercept and the output weights by this share of their Newton step.
HEAD_RATE = 0.03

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
# The spikes of the targets in an input are judged on at most this many rows.
SPIKE_ROWS = 300_000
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
    and `grouped` that the rows come in groups. `before_stack` tells that a stack of product layers on many rows will
    start from the network.
    `informative_share` is twice the share of the rows outside the largest class, and at most 1.
    `effective_share` is that of `Summary`. Where the folds are uneven by design, the first has `validating_share` of
    the rows.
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
        """About how many ordinary rows would tell as much. Uneven weights and rare classes make them fewer."""
        return max(self.rows * self.effective_share * min(self.informative_share / USUAL_INFORMATIVE, 1), 1)

    def rows_to_take(self, factor: float, most: float) -> float:
        """Those of a stochastic descent: as many as hold `factor` times the root of the evidence, or `most` of it."""
        return min(factor * math.sqrt(self.evidence), most) * self.rows / self.evidence

    @property
    def narrow(self) -> bool:
        """Whether a features x features matrix may be formed."""
        return self.width <= DENSE_WIDTH

    @property
    def row_bytes(self) -> float:
        """The size of a row's copy: its features with any indices, its targets, weight, key and fold."""
        values = self.cells_per_row * (1 if self.cells_per_row == self.width else 2) + self.n_outputs + 3
        return values * self.itemsize

    @property
    def dealt_bytes(self) -> float:
        """The same as it is dealt to a share, with one byte for each feature if those are rounded."""
        return self.row_bytes - self.rounded * self.cells_per_row * (self.itemsize - 1)

    @property
    def copy_bytes(self) -> float:
        return (self.rows + self.held_out_rows) * self.row_bytes

    @property
    def split_rows(self) -> tuple[float, float]:
        """The rows on the training side and on the validation side of a split."""
        held = self.rows * self.validating_share or self.rows / max(self.folds, 2)
        return (self.rows, self.held_out_rows) if self.held_out_rows else (self.rows - held, held)


@dataclass(frozen=True)
class Residency:
    """Where the rows are, and how many threads can work on shares of them, which may be none.

    Whether they stream is left out, so that the workers' memory changes no model.
    """

    on_gpu: bool = False
    threads: int = 0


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
    """`driver_share` is the share of the rows that the driver copies. `certify` asks for the duality gap.

    Where `frequent_share` is not 0, the trials on that share of the rows see only the most frequent features.
    `share_bytes` is the size of a share's rows in a round of stochastic descent, and 0 if there is none.
    """

    stages: tuple[Stage, ...]
    driver_share: float
    certify: bool
    frequent_share: float = 0.0
    share_bytes: float = 0.0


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


def share_count(rows: float, settings: Settings, residency: Residency) -> int:
    """The shares of a stochastic descent. One thread takes two in turn, and so gives the same model as two threads."""
    automatic = max(min(residency.threads, int(rows / SHARE_ROWS), MOST_SHARES), 2)
    return automatic if settings.shares == "auto" else int(settings.shares)


def round_momentum(shares: int) -> float:
    """The part of a round's move that the driver repeats in the next. The mean of many shares has little noise, and so
    can go further than one share could."""
    return 0.8 * (1 - 1 / shares)


def knot_count(rows: float, inputs: int) -> int:
    """The most knots of a curve: the root of the rows, while the driver can hold their square for each input."""
    return int(math.sqrt(min(max(rows, FIRST_SAMPLE_ROWS), DRIVER_BYTES / 8 / max(inputs, 32))))


def history_length(nbytes: int) -> int:
    """How many past steps L-BFGS keeps, for weights of this size, within the driver's documented 300 MB."""
    return max(min(HISTORY, 300_000_000 // (2 * nbytes)), 1)


def widest(settings: Settings, width: int) -> int:
    """The most units that validation may choose."""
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


def workspace(settings: Settings, n_outputs: int, width: int, itemsize: int) -> int:
    """The bytes that a kernel needs beside its block: copies of the layer, a covariance, and tiles.

    `itemsize` is that of a sum over rows.
    """
    vectors = n_outputs + max(widest(settings, width), BLOCK) * (3 if settings.degree == 3 else 1)
    covariance = 0 if width > DENSE_WIDTH else 24 * width**2
    return max(5 * itemsize * vectors * width + 32 * vectors**2, covariance) + 100_000 * vectors + 20_000_000

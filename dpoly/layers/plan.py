"""Which stacks of product layers a fit trains, and for how long, with every constant that steers them.

Terms used throughout this package:

- A stack is a linear first layer, which gives a hidden vector h, then product layers h ← h + (hA)∘(hB), then
  a linear output layer. Its width is the length of h.
- A recipe is a set of hyperparameters for a stack.
- A search trains a stack without the validation rows of one split, to choose its number of steps. A refit
  continues from the search's best weights on all rows.
- A round is a run of optimiser steps, after which the stack may be validated or checkpointed.
- A share is one of the parallel replicas of local SGD. In a round, each share steps from the same weights on
  its own rows, and the results are averaged.
- The pace is a multiplier on the recipe's learning rate.
- The mix is the weighted sum of GECO's network and the stacks, which is the final model.
- A validation score is an error measure, so lower is better.

The constants were chosen with `benchmarks/untuned.py --tuning`.
"""

import math
from dataclasses import dataclass, replace

from dpoly.errors import DpolyError
from dpoly.geco.plan import (
    DRIVER_BYTES,
    FEWEST_VALIDATED_ROWS,
    FIRST_SAMPLE_ROWS,
    ROUND_BYTES,
    SPECTRUM_WIDTH,
    Residency,
    Shape,
    share_count,
)
from dpoly.geco.settings import Settings


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of one kind of stack: how it is built, regularised and trained.

    - width: the length of the hidden vector h.
    - steps: the limit on a search's steps, on up to `USUAL_ROWS` rows.
    - ridge, gain_ridge: the precisions of normal priors on the first layer's weights and on each column's
      gain (its learned scale factor). Together they switch irrelevant columns off.
    - guidance: a column's initial weights are in proportion to its importance in GECO's network, raised to
      this power.
    - category_swaps, number_swaps: the probability in training that a categorical or a numeric value is
      replaced by another row's.
    - knots, all_knots: the most knots of one numeric column's curve, and about the total for all curves.
    - line, roughness: a curve is a straight line plus increments between knots. These scale the line's
      weights and the increments' weights.
    - dropout: the probability in training that a layer's product is dropped from an entry of h.
    - blend: the largest fraction of another row, targets included, that is blended into a dense row (mixup;
      Zhang and others, 2018).
    - rate: Adam's learning rate.
    - table_rate: a multiplier on the learning rate in the first layer, where a knot or a category occurs in
      few rows.
    - decay: the weight decay. A step shrinks each weight by this times its learning rate.
    - output_ridge: the penalty on the squared outputs, in units of the square root of the loss's curvature.
      Without it a polynomial grows without bound on rows that it classifies rightly, and is then wildly wrong
      on a few new ones.
    - seed_size: if not 0, the first layer is initialised from GECO's network at this scale (see
      `seeding.py`).
    - anneals, batch: with `anneals`, the stack takes `steps` steps, or a multiple of them, on batches of
      `batch` rows, with a learning rate that ends at 0 (see `anneal.py`).
    """

    width: int
    steps: int
    ridge: float
    gain_ridge: float
    guidance: float
    category_swaps: float = 0.0
    number_swaps: float = 0.0
    knots: int = 0
    all_knots: int = 0
    line: float = 0.0
    roughness: float = 1.0
    dropout: float = 0.05
    blend: float = 0.0
    rate: float = 0.004
    table_rate: float = 4.0
    decay: float = 0.04
    output_ridge: float = 0.01
    seed_size: float = 0.0
    anneals: bool = False
    batch: int = 0


# No one regularisation suits all tables, so two stacks are trained and validation sets their weights. SHARP
# can follow sharp thresholds, and SMOOTH suits noisy targets.
SHARP = Recipe(48, 1500, 0.3, 0.1, 0.5, knots=64, all_knots=1200, line=0.5, output_ridge=0.005)
SMOOTH = Recipe(32, 600, 1.5, 0.5, 0.5, 0.1, 0.03, knots=20, all_knots=600, line=3.0, roughness=0.5)
# The recipe for many rows, which need no dropout or input noise and can support many knots. Its width and
# steps are 0 here, because `_annealed` sets them from the data's shape.
BROAD = Recipe(
    0,
    0,
    0.3,
    0.1,
    0.5,
    knots=512,
    all_knots=1500,
    line=0.5,
    dropout=0.0,
    rate=0.012,
    table_rate=2.0,
    output_ridge=0.005,
    seed_size=0.8,
    anneals=True,
    batch=1024,
)
# The recipe for many rows of dense features. All of their many weights move in every step, so the learning
# rate is lower than in BROAD.
BROAD_DENSE = replace(
    BROAD, guidance=0.0, rate=0.008, table_rate=0.4, decay=0.15, output_ridge=0.0015, batch=256
)
# The recipe for dense features such as pixels and embeddings, where many features each matter a little and
# none is irrelevant.
WIDE = Recipe(
    128,
    4000,
    0.3,
    0.1,
    0.0,
    0.1,
    0.1,
    dropout=0.1,
    blend=0.3,
    rate=0.003,
    table_rate=1.5,
    decay=0.15,
    output_ridge=0.0015,
)

# --- The structure of the stacks ---

# The number of product layers under layers="auto". Four validate better than two, and six no better than
# four.
LAYERS = 4
# With fewer rows than this, layers="auto" tries no layers, because validation cannot tell a gain from luck.
FEWEST_ROWS = 400
# On a small table with few features, each recipe is trained on this many validation splits, and the model
# keeps the mean of those stacks.
SMALL_FOLDS = 3
# The first layer has weights for at most this many categories or other features, since every step updates
# all of its weights.
MOST_FEATURES = 8192
# With more features than this, layers="auto" tries no layers, which would treble an already large model.
WIDEST = 100_000
# This fraction of a curve's knots is placed where GECO's curves bend, and the rest at quantiles.
BEND_SHARE = 0.3
# A numeric column is allotted at least this many knots, however little it matters to GECO's network.
FEWEST_KNOTS = 8
# This fraction of the highest column importance is added to every column's importance before that sets the
# column's initial weights, since GECO's network may have missed the column's effect.
LEAST_IMPORTANCE = 0.02
# The standard deviation of the first layer's random initial weights.
INITIAL_DEVIATION = 0.3
# When an entry of the hidden vector h is initialised from a unit of GECO's network, its scale is in
# proportion to the unit's strength raised to this power.
SEED_EXPONENT = 0.25

# --- The optimiser (see `descent.py`) ---

# A column's gain (its learned scale factor) is trained at this multiple of the learning rate, so that the
# gain of an irrelevant column soon falls to 0.
GAIN_RATE = 6
# Columns that affect the target only jointly give no gradient at first. So for its first FIRST_STEPS steps a
# stack keeps its full learning rate, and is not stopped early unless its validation score is already better
# than that of a constant prediction by the fraction LEAST_EARLY_GAIN.
FIRST_STEPS, LEAST_EARLY_GAIN = 300, 0.01
# If neither GECO's network nor the stack removes the fraction FULL_RATE_SHARE of a constant prediction's loss,
# the gradients are mostly noise. After FIRST_STEPS steps, the learning rate is then lowered in proportion to the
# fraction removed, but by a factor no smaller than LEAST_NOISE_PACE.
FULL_RATE_SHARE, LEAST_NOISE_PACE = 0.35, 0.25
# Adam's β₁ and β₂: the decay per step of the running means of the gradient and of its square.
MOMENTUM, SECOND_MOMENTUM = 0.8, 0.99
# The scatter matrix of a product layer is a running mean of G Gᵀ, for the layer's gradient G. It is updated
# every SCATTER_STEPS steps, with the weight SCATTER_WEIGHT on the new gradient. Its eigenvectors are
# recomputed after a round in which the step count passes a multiple of AXES_STEPS.
SCATTER_STEPS, SCATTER_WEIGHT, AXES_STEPS = 4, 0.1, 40
# A running average of the weights is what is validated and saved. It spans about this fraction of the steps
# taken so far.
AVERAGE_SHARE = 0.1
# A stack's outputs are clipped to their range on the training rows, widened on each side by this fraction of
# that range.
OVERSHOOT = 0.25

# --- The length of training ---

# Beyond this many rows, the limit on a stack's steps grows with the square root of the number of rows.
USUAL_ROWS = 20_000
# The batch size is BATCH_FACTOR * sqrt(rows), clipped between the other two constants. At LARGEST_BATCH rows,
# matrix products already run at full speed.
BATCH_FACTOR, SMALLEST_BATCH, LARGEST_BATCH = 1.6, 128, 1024
# However many rows there are, a search takes at most this multiple of its recipe's `steps`.
MOST_STEPS_FACTOR = 8
# A round is one pass over the training rows. It is shortened so that the limit on the steps allows
# FEWEST_ROUNDS rounds, but has at least SHORTEST_ROUND steps.
SHORTEST_ROUND, FEWEST_ROUNDS = 10, 15
# Early stopping: a search ends after PATIENCE consecutive rounds, none of which improved the best validation
# score by the fraction PROGRESS.
PATIENCE, PROGRESS = 6, 1e-3
# After every SLOWING_ROUNDS consecutive rounds without progress, the learning rate is multiplied by SLOWING.
SLOWING_ROUNDS, SLOWING = 2, 0.5
# A search also ends if, improving at its present speed until its last step, its validation score would still
# be over this multiple of the best score of an earlier recipe. Lower scores are better.
TRAILING_RATIO = 1.05
# A stack that is kept is refitted: it takes this fraction of its steps more, on the validation rows too.
REFIT_SHARE = 0.3
# With a time column, this fraction replaces REFIT_SHARE. The validation rows are then the latest ones, which
# may hold new categories and new levels of the target, and so need more steps.
LATEST_REFIT_SHARE = 1.0
# In a warm start, a stack of the earlier model takes the fraction ONWARD_SHARE of the steps that its search
# chose. The learning rate rises for RISING_STEPS steps to ONWARD_PACE times the recipe's, then falls to 0.
ONWARD_SHARE, RISING_STEPS, ONWARD_PACE = 0.4, 15, 0.7
# The fraction of all steps that the searches are expected to take. The refits take the rest.
SEARCH_SHARE = 1 / (1 + REFIT_SHARE)
# A stack is validated on at most VALIDATED_ROWS rows. An annealed stack with a time limit is also validated
# on at most VALIDATED_RATE rows for each second of `max_seconds`.
VALIDATED_ROWS, VALIDATED_RATE = 2**17, 15_000
# The seconds that it takes to load the compiled loops (LOOP_SECONDS) and to import Numba (COMPILER_SECONDS).
# If the fit has less time left than it needs for those, no layers are tried.
LOOP_SECONDS, COMPILER_SECONDS = 0.1, 0.4

# --- Many rows: one stack with an annealed learning rate (see `anneal.py`) ---

# A table with at least this many rows gets one annealed stack, which several shares train in parallel.
MANY_ROWS = 60_000
# This row count replaces MANY_ROWS for dense features and for many categories. Those have far more weights,
# and so gain from dropout, input noise and many passes up to a larger number of rows.
MANY_WEIGHTS_ROWS = 400_000
# Dense features also get the annealed stack if `max_seconds` is under this fraction of the time that the
# recipe WIDE is expected to take.
SHORT_TIME = 0.5
# With two shares, an annealed stack's batches total ROWS_FACTOR * sqrt(rows * outputs) rows, and at most
# MOST_ROWS.
ROWS_FACTOR, MOST_ROWS = 1700, 32e6
# With more than two shares, each share's steps are in proportion to shares ** -SHARE_EXPONENT. So each takes
# fewer steps, but together they take more rows.
SHARE_EXPONENT = 0.25
# An annealed stack's steps are doubled while the last doubling improved the validation score by the fraction
# DOUBLING_GAIN, up to MOST_STRETCH times the recipe's steps.
DOUBLING_GAIN, MOST_STRETCH = 0.08, 4
# With `max_seconds`, TIMED_GAIN and TIMED_STRETCH replace DOUBLING_GAIN and MOST_STRETCH, and the steps are
# planned to fill the fraction TIME_SHARE of the time that is left.
TIMED_GAIN, TIMED_STRETCH, TIME_SHARE = 0.002, 16, 0.93
# An annealed stack's width starts at BASE_WIDTH. WIDTH_STEP is added for each count in WIDENING_BATCHES that
# its number of batches reaches, again for MANY_OUTPUTS outputs or more, and again for dense features.
BASE_WIDTH, WIDTH_STEP, WIDENING_BATCHES, MANY_OUTPUTS = 32, 16, (4000, 24_000), 8
# The multiplications that one share is expected to do in a second, to estimate what `max_seconds` allows.
WORK_PER_SECOND = 2e10
# If `max_seconds` allows fewer than FEWEST_BATCHES batches, the annealed stack's batch size and its total
# number of knots are divided by HURRY_DIVISOR.
FEWEST_BATCHES, HURRY_DIVISOR = 1500, 4
# If an annealed stack takes more than USUAL_STEPS steps, its learning rate is multiplied by
# (USUAL_STEPS / steps) ** LENGTH_EXPONENT.
USUAL_STEPS, LENGTH_EXPONENT = 600, 0.3
# An annealed stack has at least about ANNEALED_ROUNDS rounds, unless a share would then get fewer than
# SHORTEST_ROUND_ROWS rows in a round, which is too little work to outweigh the cost of distributing them.
ANNEALED_ROUNDS, SHORTEST_ROUND_ROWS = 14, 20_000
# GECO's network may use this fraction of the time that `max_seconds` leaves, since the annealed stack gains
# more from the rest than the network would.
NETWORK_TIME = 0.4

# --- The mix of GECO's network and the stacks (see `mixing.py`) ---

# If a recipe's validation score on the first split is over this multiple of that of GECO's network (lower is
# better), the recipe is not trained on the other splits.
HOPELESS_RATIO = 2.0
# The strengths, in rows of evidence, of two priors on the mixing weights. EVEN_ROWS draws the weights towards
# each other, and SUM_ROWS draws their sum towards 1.
EVEN_ROWS, SUM_ROWS = 10, 5
# A recipe whose mixing weight is below this is left out of the mix.
LEAST_WEIGHT = 0.05
# Optional layers are kept only if they improve the validation score by SIGNIFICANCE standard errors, and by
# the fraction MARGIN of the score, or of the mix's gain over a constant prediction if that is smaller.
SIGNIFICANCE, MARGIN = 0.5, 5e-3
# In a regression, optional layers are not kept if fewer validation rows than this account for the target's
# variance. A gain on those few says nothing of the other rows, whose far smaller targets the stacks' noise
# would swamp.
TAIL_ROWS = 20


@dataclass(frozen=True)
class Plan:
    """The stacks that a fit trains: one for each recipe on each of the first `folds` validation splits.

    - layers: the number of product layers in each stack.
    - rows, row_bytes: about how many training rows there are, and the memory that one takes.
    - resident: whether all rows are copied to the driver and trained there as one block. Otherwise each
      round's rows are distributed among `shares` parallel replicas.
    - optional: whether validation may reject all the stacks.
    - refits: whether the stacks that are kept finish their training on all rows, validation rows included.
    - grouped: whether the rows belong to groups, which validation keeps together.
    - seconds: the fit's `max_seconds` if the plan uses it as a budget, as an annealed stack does, or else
      None.
    """

    layers: int
    recipes: tuple[Recipe, ...]
    folds: int
    rows: float
    row_bytes: float
    resident: bool
    shares: int
    optional: bool
    refits: bool
    grouped: bool = False
    seconds: float | None = None

    @property
    def anneals(self) -> bool:
        return self.recipes[0].anneals

    @property
    def batch(self) -> int:
        if self.anneals:
            return self.recipes[0].batch
        return 16 * round(min(max(BATCH_FACTOR * math.sqrt(self.rows), SMALLEST_BATCH), LARGEST_BATCH) / 16)

    def most_steps(self, recipe: Recipe) -> int:
        """The limit on the steps of a search with this recipe."""
        if recipe.anneals:
            return recipe.steps * (TIMED_STRETCH if self.seconds else MOST_STRETCH)
        growth = min(math.sqrt(max(self.rows / USUAL_ROWS, 1)), MOST_STEPS_FACTOR)
        return int(recipe.steps * growth / min(self.shares, 2) ** 0.5)

    def search_share(self, steps: float) -> float:
        """The fraction of an annealed stack's `steps` that are taken without the validation rows.

        It is 1 if there is no refit, or if the steps take at most one pass over the training rows.
        """
        return SEARCH_SHARE if self.refits and steps * self.batch * self.shares > self.rows else 1.0

    def goes_on(self, stretch: int, gain: float) -> bool:
        """Whether an annealed stack should double its steps again.

        The steps are already `stretch` times the recipe's, and the last doubling improved the validation
        score by the fraction `gain`.
        """
        least, most = (TIMED_GAIN, TIMED_STRETCH) if self.seconds else (DOUBLING_GAIN, MOST_STRETCH)
        return stretch < most and gain > least

    def round_steps(self, recipe: Recipe, all_steps: int) -> int:
        """The number of steps in one round, for a descent that has `all_steps` steps in total."""
        rows = (
            self.rows / self.shares
            if self.resident
            else min(self.rows / self.shares, ROUND_BYTES / self.row_bytes)
        )
        steps = min(rows / self.batch, all_steps / (ANNEALED_ROUNDS if recipe.anneals else FEWEST_ROUNDS))
        if recipe.anneals:
            return max(math.ceil(steps), int(min(rows, SHORTEST_ROUND_ROWS) / self.batch), SHORTEST_ROUND)
        return max(int(steps), SHORTEST_ROUND)

    @property
    def driver_rows(self) -> float:
        """The most rows that a sample copied to the driver, such as the validation rows, may have."""
        return min(
            DRIVER_BYTES / 2 / self.row_bytes,
            VALIDATED_ROWS,
            VALIDATED_RATE * max(self.seconds or math.inf, 1),
        )

    @property
    def share_bytes(self) -> float:
        """The bytes of the rows that one share receives in a round, or 0 if all rows stay on the driver."""
        steps = max(self.round_steps(recipe, self.most_steps(recipe)) for recipe in self.recipes)
        return 0 if self.resident else min(steps * self.batch, self.rows / self.shares) * self.row_bytes


def coarse(value: float) -> float:
    """Rounds to the nearest power of √2, so that rounding errors in the value seldom change the training."""
    return 2.0 ** (round(2 * math.log2(max(value, 1e-10))) / 2)


def plan(shape: Shape, settings: Settings, residency: Residency) -> Plan | None:
    """The plan of product layers for data of this shape, or None if the fit is to have no layers.

    Raises `DpolyError` if the settings demand layers but there are no rows to validate them on.
    """
    optional, is_wide = settings.layers == "auto", shape.cells_per_row == shape.width > SPECTRUM_WIDTH
    can_validate = shape.held_out_rows or shape.folds and shape.rows >= FEWEST_VALIDATED_ROWS
    is_worth_trying = (
        can_validate
        and settings.allows_layers
        and shape.rows >= FEWEST_ROWS
        and shape.width <= WIDEST
        # With one output on many dense features, such as those of images, layers gain little and would take
        # many times as long as the rest of the fit.
        and not (is_wide and shape.n_outputs == 1)
    )
    if not settings.layers or optional and not is_worth_trying:
        return None
    if not can_validate:
        raise DpolyError(
            f"Product layers need validation rows: {FEWEST_VALIDATED_ROWS} rows or more in two groups or more, or a "
            "validation set. Set layers to 0."
        )
    rows, holds_out = shape.split_rows[0], shape.held_out_rows or settings.early_stopping
    # A sparse value counts as 2.5 floats, because it also has an index, and a number may need two entries
    # where it lies between two of the stack's knots.
    cells = shape.width if shape.cells_per_row == shape.width else 2.5 * shape.cells_per_row
    row_bytes = 4 * (cells + shape.n_outputs + 4)
    seconds, is_small = settings.max_seconds, shape.rows <= FIRST_SAMPLE_ROWS and shape.width <= MOST_FEATURES
    resident = shape.rows * row_bytes <= DRIVER_BYTES and settings.shares in ("auto", 1)
    shares = share_count(shape.rows, settings, residency)
    usual = Plan(
        LAYERS if optional else int(settings.layers),
        (WIDE,) if is_wide else (SHARP, SMOOTH),
        min(SMALL_FOLDS, shape.folds) if is_small and not holds_out else 1,
        rows,
        row_bytes,
        resident,
        1 if resident else shares,
        optional,
        refits=not holds_out,
        grouped=shape.grouped,
    )
    needed = usual.most_steps(WIDE) * usual.batch * _row_work(shape, WIDE.width) / WORK_PER_SECOND
    is_hurried = seconds is not None and seconds < SHORT_TIME * needed and not is_small
    if shape.evidence < (MANY_WEIGHTS_ROWS if is_wide or shape.counts else MANY_ROWS) and not (
        is_wide and is_hurried
    ):
        return usual
    recipe = _annealed(BROAD_DENSE if is_wide else BROAD, shape, shares, seconds)
    return replace(usual, recipes=(recipe,), folds=1, resident=False, shares=shares, seconds=seconds)


def _row_work(shape: Shape, width: int) -> float:
    """The approximate number of multiplications for one row in one step of a stack of this width."""
    return 2 * shape.cells_per_row * width + 6 * LAYERS * width**2


def _annealed(recipe: Recipe, shape: Shape, shares: int, seconds: float | None) -> Recipe:
    """The recipe with its steps and width filled in. The more rows the steps will take, the wider the stack."""
    rows, outputs = (
        shape.rows_to_take(ROWS_FACTOR * math.sqrt(shape.n_outputs), MOST_ROWS),
        shape.n_outputs,
    )
    each = rows / 2 * (2 / shares) ** (SHARE_EXPONENT if shares > 1 else 1)
    width = BASE_WIDTH + WIDTH_STEP * (outputs >= MANY_OUTPUTS) + WIDTH_STEP * (recipe is BROAD_DENSE)
    if seconds is not None:
        rows = min(TIMED_STRETCH * rows, 2 * seconds * WORK_PER_SECOND / _row_work(shape, width + WIDTH_STEP))
    width += WIDTH_STEP * sum(rows / recipe.batch >= each for each in WIDENING_BATCHES)
    if seconds is not None and rows / recipe.batch < FEWEST_BATCHES:
        recipe = replace(
            recipe,
            batch=max(recipe.batch // HURRY_DIVISOR, 2 * SMALLEST_BATCH),
            all_knots=recipe.all_knots // HURRY_DIVISOR,
        )
    # The first layer has width + outputs columns, and is fastest if that sum is a multiple of WIDTH_STEP. So
    # a small number of outputs is subtracted from the width.
    return replace(
        recipe, width=width - outputs * (outputs < WIDTH_STEP * 3 // 4), steps=round(each / recipe.batch)
    )

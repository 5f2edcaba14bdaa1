"""Which stacks of product layers a fit trains, and for how long, with every constant that steers them.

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
    """How one kind of stack is built and regularised. `steps` is its most steps on `USUAL_ROWS` rows.

    A number's curve has up to `knots` knots, and all curves together about `all_knots`. The curve is a straight line
    with weights of the size `line`, plus steps between the knots of the size `roughness`. A column's weights start in
    proportion to its importance in GECO's network, raised to `guidance`. `ridge` is the precision of a normal prior on
    the first layer's weights, and `gain_ridge` that on each column's gain; together they switch idle columns off.
    In training, a category is swapped for another row's with the chance `category_swaps`, and a number with
    `number_swaps`. Dense rows are also blended with others, targets included, by up to the share `blend` (mixup; Zhang
    and others, 2018). Adam has the `rate`, times `table_rate` in the first layer, where a knot or a category is met in
    few rows. A step shrinks each weight by `decay` times its rate. The outputs' squares cost `output_ridge` times the
    root of the loss's curvature. Otherwise a polynomial grows without bound on rows that it classifies rightly, and is
    then wildly wrong on a few new ones. With a `seed_size`, the first layer starts from GECO's network, as `seeding`
    describes. A stack that `anneals` takes its `steps`, or a multiple of them, on batches of `batch` rows, as `anneal`
    describes.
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


# No one regularisation suits all tables, so validation weighs a stack that can follow sharp thresholds against a
# smooth one for noisy targets.
SHARP = Recipe(48, 1500, 0.3, 0.1, 0.5, knots=64, all_knots=1200, line=0.5, output_ridge=0.005)
SMOOTH = Recipe(32, 600, 1.5, 0.5, 0.5, 0.1, 0.03, knots=20, all_knots=600, line=3.0, roughness=0.5)
# Many rows need no noise in training, and can tell many knots apart. The plan sets this recipe's width and steps.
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
# This is the same for dense features, whose many weights all move in every step, and so take smaller steps.
BROAD_DENSE = replace(
    BROAD, guidance=0.0, rate=0.008, table_rate=0.4, decay=0.15, output_ridge=0.0015, batch=256
)
# Pixels and embeddings have many weak features, of which none is idle.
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

# The stacks. Four layers validate better than two, and six no better than four.
LAYERS = 4
# With fewer rows, validation cannot tell a gain from luck.
FEWEST_ROWS = 400
# A small, narrow table trains a stack of each recipe on this many validation splits, and the model keeps their mean.
SMALL_FOLDS = 3
# The first layer has weights for at most this many categories or other features, since every step updates them all.
MOST_FEATURES = 8192
# Without being asked, a fit tries no layers on more features than this, where they would treble a large model.
WIDEST = 100_000
# This share of a curve's knots goes where GECO's curves bend, and the others to quantiles.
BEND_SHARE = 0.3
FEWEST_KNOTS = 8  # A number keeps this many knots, however little it matters to GECO's network.
# A column starts as if it had at least this share of the highest importance, since GECO may have missed its effect.
LEAST_IMPORTANCE = 0.02
FIRST_WEIGHTS = 0.3  # This is the deviation of the first layer's weights at the start.
SEED_CONTRAST = (
    0.25  # An entry of h that comes from a unit starts in proportion to this power of its strength.
)

# The steps. These are Adam's, and for the product layers they are taken in the eigenvectors of the gradients' scatter.
GAIN_RATE = 6  # A column's gain takes this multiple of the rate, so that an idle column soon falls silent.
# Columns that only act together give no gradient at first. So for this many steps a stack keeps its full rate, and does
# not give up unless it has beaten a constant by the share ESCAPE.
FIRST_STEPS, ESCAPE = 300, 0.01
# After those, where no model explains this share of the loss, gradients are mostly noise. The rate is then lower in
# proportion, down to the share SLOWEST.
FULL_RATE_SHARE, SLOWEST = 0.35, 0.25
MOMENTUM, SECOND_MOMENTUM = 0.8, 0.99
# The scatter takes in the gradient of every so-manyth step with this weight, and is decomposed after so many steps.
SCATTER_STEPS, SCATTER_WEIGHT, AXES_STEPS = 4, 0.1, 40
# The average of the weights, which is what is validated and kept, spans about this share of the steps so far.
AVERAGE_SHARE = 0.1
# A stack's outputs may leave their range on the training rows by this share of it.
OVERSHOOT = 0.25

# The rounds. Beyond this many rows, a stack's steps grow with their root.
USUAL_ROWS = 20_000
# A batch has the root of the rows times this factor, between two limits. At the upper, products run at full speed.
BATCH_FACTOR, SMALLEST_BATCH, LARGEST_BATCH = 1.6, 128, 1024
MOST_STEPS_FACTOR = 8  # A stack takes at most this multiple of its recipe's steps.
# A round lasts for a pass over the rows, but has at least so many steps, and a search has at least so many rounds.
SHORTEST_ROUND, FEWEST_ROUNDS = 10, 15
# A search ends after this many rounds in which none gained the share PROGRESS of the validation score.
PATIENCE, PROGRESS = 6, 1e-3
# After every so many rounds in a row without progress, the rate is multiplied by this factor.
SLOWING_ROUNDS, SLOWING = 2, 0.5
# It also ends if it would still have this multiple of the best score so far, even were it to keep up its pace.
BEHIND = 1.05
# A stack that is kept then takes this share of its steps again, on the validation rows too.
REFIT_SHARE = 0.3
# The latest rows may hold new categories and new levels, so after validating on those it takes this share instead.
LATEST_REFIT_SHARE = 1.0
# A stack of an earlier model takes this share of the steps that its search chose, at a rate that rises for so many
# steps to this share of its recipe's, and then falls to 0.
ONWARD_SHARE, RISING_STEPS, ONWARD_PACE = 0.4, 15, 0.7
# The searches are expected to be this share of the work.
SEARCH_SHARE = 1 / (1 + REFIT_SHARE)
# A stack is validated on at most this many rows, and within short limits on so many for each second of `max_seconds`.
VALIDATED_ROWS, VALIDATED_RATE = 2**17, 15_000
# Loading the compiled loops takes this long, and Numba itself the second. With less time left, no layers are tried.
LOOP_SECONDS, COMPILER_SECONDS = 0.1, 0.4

# Many rows. From this many on, a table gets one stack, which anneals, and several shares train it side by side.
MANY_ROWS = 60_000
# Dense features and many categories have far more weights, and gain from noise and many passes up to this many rows.
MANY_WEIGHTS_ROWS = 400_000
# On dense features the stack also anneals if `max_seconds` is under this share of the time that those would take.
SHORT_TIME = 0.5
# An annealed stack's two shares take this multiple of the root of the targets, and at most so many rows.
ROWS_FACTOR, MOST_ROWS = 1700, 32e6
# With more shares, their steps fall by this power of their number, and the rows that they take together rise.
SHARE_EXPONENT = 0.25
# Its steps are doubled while the last doubling gained this share of the score, up to this multiple of them.
DOUBLING_GAIN, MOST_STRETCH = 0.08, 4
# With `max_seconds`, these two apply instead. It plans to use the third share of the time that is left.
TIMED_GAIN, TIMED_STRETCH, TIME_SHARE = 0.002, 16, 0.93
# It gets the first width, and the second more for each of these numbers of batches that it takes, for many outputs,
# and for dense features.
NARROWEST, WIDER, WIDENING_BATCHES, MANY_OUTPUTS = 32, 16, (4000, 24_000), 8
# A share is expected to do this many multiplications in a second of `max_seconds`.
WORK_PER_SECOND = 2e10
# If the time allows fewer batches than this, its batch and its knots are divided by the second number.
FEWEST_BATCHES, HASTE = 1500, 4
# Beyond this many steps, its rate falls by this power of their number.
USUAL_STEPS, LENGTH_EXPONENT = 600, 0.3
# It has at least about this many rounds, unless a share would then have too few rows to outweigh dealing them.
ANNEALED_ROUNDS, SHORTEST_ROUND_ROWS = 14, 20_000
# Under `max_seconds`, GECO's network may use this share of the time, since the stack gains more from the rest.
NETWORK_TIME = 0.4

# The mix. A recipe whose first stack has this multiple of GECO's validation score is not tried on other splits.
HOPELESS = 2.0
# The weights are drawn towards each other, and towards a sum of 1, by priors that count as so many rows.
EVEN_ROWS, SUM_ROWS = 10, 5
LEAST_WEIGHT = 0.05  # A recipe with less weight is left out.
# Layers are kept if they gain this many standard errors, and this share of the score, or of its gain over a constant.
SIGNIFICANCE, MARGIN = 0.5, 5e-3
# They are not kept if fewer validation rows than this make up the variance of an amount. A gain on those says nothing
# of the other rows, whose far smaller targets the stacks' noise would swamp.
TAIL_ROWS = 20


@dataclass(frozen=True)
class Plan:
    """Stacks of `layers` layers, one for each of `recipes` and of the first `folds` validation splits.

    They train on about `rows` rows, which stay on the driver as one block if they are `resident`, and are otherwise
    dealt into `shares`. `optional` tells that validation may reject them all. With `refits`, they end on all rows.
    `grouped` tells that the rows come in groups. `seconds` is the fit's `max_seconds`, where the plan follows that.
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
        if recipe.anneals:
            return recipe.steps * (TIMED_STRETCH if self.seconds else MOST_STRETCH)
        growth = min(math.sqrt(max(self.rows / USUAL_ROWS, 1)), MOST_STEPS_FACTOR)
        return int(recipe.steps * growth / min(self.shares, 2) ** 0.5)

    def search_share(self, steps: float) -> float:
        """The share of an annealed stack's steps that leave the validation rows out. Within one pass, all can."""
        return SEARCH_SHARE if self.refits and steps * self.batch * self.shares > self.rows else 1.0

    def goes_on(self, stretch: int, gain: float) -> bool:
        """Whether an annealed stack doubles its steps, after a doubling that gained this share of the score."""
        least, most = (TIMED_GAIN, TIMED_STRETCH) if self.seconds else (DOUBLING_GAIN, MOST_STRETCH)
        return stretch < most and gain > least

    def round_steps(self, recipe: Recipe, all_steps: int) -> int:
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
        """The most rows of a sample on the driver."""
        return min(
            DRIVER_BYTES / 2 / self.row_bytes,
            VALIDATED_ROWS,
            VALIDATED_RATE * max(self.seconds or math.inf, 1),
        )

    @property
    def share_bytes(self) -> float:
        """The size of a share's rows in a round, if they are dealt."""
        steps = max(self.round_steps(recipe, self.most_steps(recipe)) for recipe in self.recipes)
        return 0 if self.resident else min(steps * self.batch, self.rows / self.shares) * self.row_bytes


def coarse(value: float) -> float:
    """The nearest power of √2, so that rounding errors in a value seldom change a descent."""
    return 2.0 ** (round(2 * math.log2(max(value, 1e-10))) / 2)


def plan(shape: Shape, settings: Settings, residency: Residency) -> Plan | None:
    """None if the fit is to have no layers. Refuses layers that were asked for and cannot be trained."""
    optional, is_wide = settings.layers == "auto", shape.cells_per_row == shape.width > SPECTRUM_WIDTH
    can_validate = shape.held_out_rows or shape.folds and shape.rows >= FEWEST_VALIDATED_ROWS
    is_worth_trying = (
        can_validate
        and settings.allows_layers
        and shape.rows >= FEWEST_ROWS
        and shape.width <= WIDEST
        # One output of image features gains little from layers, which would take many times as long as its fit.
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
    # A sparse value has an index, and a number may lie between two knots of a coarser curve.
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
    """About the multiplications of a step for one row."""
    return 2 * shape.cells_per_row * width + 6 * LAYERS * width**2


def _annealed(recipe: Recipe, shape: Shape, shares: int, seconds: float | None) -> Recipe:
    """The recipe with its steps, and with a width that the rows which it will take can train."""
    rows, outputs = (
        shape.rows_to_take(ROWS_FACTOR * math.sqrt(shape.n_outputs), MOST_ROWS),
        shape.n_outputs,
    )
    each = rows / 2 * (2 / shares) ** (SHARE_EXPONENT if shares > 1 else 1)
    width = NARROWEST + WIDER * (outputs >= MANY_OUTPUTS) + WIDER * (recipe is BROAD_DENSE)
    if seconds is not None:
        rows = min(TIMED_STRETCH * rows, 2 * seconds * WORK_PER_SECOND / _row_work(shape, width + WIDER))
    width += WIDER * sum(rows / recipe.batch >= each for each in WIDENING_BATCHES)
    if seconds is not None and rows / recipe.batch < FEWEST_BATCHES:
        recipe = replace(
            recipe, batch=max(recipe.batch // HASTE, 2 * SMALLEST_BATCH), all_knots=recipe.all_knots // HASTE
        )
    # The first layer has a further column for each output, and is fastest if its width is a multiple of WIDER.
    return replace(
        recipe, width=width - outputs * (outputs < WIDER * 3 // 4), steps=round(each / recipe.batch)
    )

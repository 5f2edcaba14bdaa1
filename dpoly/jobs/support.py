"""Count a model's support: the number and weight of training rows at each knot, band, category and pair of them."""

from typing import Any

import numpy as np

from dpoly.blocks.block import Block
from dpoly.engine.share import to_host
from dpoly.jobs.finishing_rows import real_rows, thinned
from dpoly.jobs.load import Loaded
from dpoly.losses.coding import highest_class
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.support import MOST_CELLS, Support, cells_of, paired_inputs
from dpoly.prepass.sample import Sample


def support_of(data: Loaded, model: Model, sample: Sample) -> Support:
    """Return the number and total weight of the training rows behind each term of a model with curves.

    A model with constraints is meant to be read as a rating table, so its counts use all rows and include its
    pairs of columns. For any other model they are estimated from the driver's sample.
    """
    curves, prepared = model.curves, data.prepared
    assert curves is not None
    pairs = paired_inputs(model.function.layer, curves) if data.settings.is_constrained else []
    pairs = pairs if cells_of(pairs, curves) <= MOST_CELLS else []
    is_whole = len(sample.arrays["weight"]) == prepared.survey.rows
    if data.settings.is_constrained and not (is_whole or prepared.real_rows):
        found = data.problem.engine.reduce(
            block_support, curves, pairs, getattr(data.targets, "class_weight", None)
        )
        return found.scaled([1, prepared.coding.weight_scale], is_exact=True)
    real = real_rows(data, sample) if prepared.real_rows else sample.arrays
    rows = real if data.settings.is_constrained else thinned(real)
    found, factor = (
        Support.of(model.encoding(rows["X"]), rows["weight"], curves, pairs),
        model.result["rows"] / len(rows["weight"]),
    )
    # The identical rows of a tiny table were merged into one row with their summed weight. When the sample is
    # the whole table, only the row counts are scaled up, because the weights are already complete.
    return found.scaled([factor, 1 if is_whole and rows is sample.arrays else factor], is_exact=factor == 1)


def block_support(block: Block, curves: Curves, pairs: list[tuple[int, int]], class_weight: Any) -> Support:
    """Return the support counts of one block, with any class weights divided out of the row weights."""
    features, (y, weight) = block.all_features(), to_host((block.y, block.weight))
    weight = weight if class_weight is None else weight / class_weight[highest_class(y[:1])]
    return Support.of(
        features if block.xp is np else features.get(), weight.astype(np.float64), curves, pairs
    )

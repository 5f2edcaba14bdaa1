"""Counting the training rows and their weight behind each knot, band, category and pair of a model."""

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
    """A constrained model is for a rating table, and so counts all rows and its pairs. Any other counts its sample."""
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
    # A tiny table has its repeated rows as one, with their summed weight.
    return found.scaled([factor, 1 if is_whole and rows is sample.arrays else factor], is_exact=factor == 1)


def block_support(block: Block, curves: Curves, pairs: list[tuple[int, int]], class_weight: Any) -> Support:
    features, (y, weight) = block.all_features(), to_host((block.y, block.weight))
    weight = weight if class_weight is None else weight / class_weight[highest_class(y[:1])]
    return Support.of(
        features if block.xp is np else features.get(), weight.astype(np.float64), curves, pairs
    )

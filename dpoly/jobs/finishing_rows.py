"""Samples of a fit's rows on the driver, with a model's predictions for them.

The steps after training use these samples to compute intervals, forecasts and the profile of the columns.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.engine.share import to_host
from dpoly.geco.plan import DRIVER_BYTES
from dpoly.jobs.load import Loaded
from dpoly.linalg.krylov import Floats
from dpoly.models.model import Model
from dpoly.models.network import Array
from dpoly.prepass.sample import Sample
from dpoly.sources.rows import stacked

# Prediction intervals, forecasts and the column profile are each computed from at most about this many rows.
FINISHING_ROWS = 20_000
# If the sample already on the driver has at least this many of the wanted rows, intervals are calibrated on
# those, which saves a request to the workers.
ENOUGH_ROWS = 1000


@dataclass(frozen=True)
class Predicted:
    """Some rows with a model's predictions for them. Every array has the rows on its first axis.

    `features` are in the fit's encoding, `y` is in the user's units, and the raw predictions `raw` include
    `offsets`.
    """

    features: Array
    y: Floats
    weight: Floats
    raw: Floats
    offsets: Floats


def latest_mask(data: Loaded, sample: Sample) -> Any:
    """Return a mask of the sampled rows that are validation rows by time. Synthetic rows are never among them."""
    assert data.prepared.latest is not None
    is_real = sample.arrays["position"] < (data.prepared.real_rows or np.inf)
    return is_real & data.prepared.latest.holds(sample.arrays["X"], sample.arrays.get("group"))


def real_rows(data: Loaded, sample: Sample) -> dict[str, Any]:
    """Return the arrays of the sample without the synthetic rows that a warm start added."""
    return rows_of(sample, sample.arrays["position"] < (data.prepared.real_rows or np.inf))


def rows_of(sample: Sample, chosen: Any) -> dict[str, Any]:
    return {name: array[chosen] for name, array in sample.arrays.items()}


def thinned(rows: dict[str, Any]) -> dict[str, Any]:
    """Return at most `FINISHING_ROWS` of the rows, in their original order.

    They are chosen at random, because evenly spaced rows could coincide with a periodic pattern in the data.
    """
    if (count := len(rows["weight"])) <= FINISHING_ROWS:
        return rows
    chosen = np.sort(np.random.default_rng(0).choice(count, FINISHING_ROWS, replace=False))
    return {name: array[chosen] for name, array in rows.items()}


def predicted_sample(model: Model, rows: dict[str, Any]) -> Predicted:
    """Return the model's predictions for `rows`, which are arrays taken from the driver's `Sample`."""
    X, weight = rows["X"], rows["weight"]
    offsets = np.zeros((len(weight), 1)) + model.schema.offsets(X)
    return Predicted(
        model.encoding(X), np.reshape(rows["y"], (len(weight), -1)), weight, model.raw(X), offsets
    )


def predicted_rows(data: Loaded, model: Model, rows: Rows) -> Predicted | None:
    """Fetch a sample of the selected `rows` from the loaded blocks and predict it. Return None if it is empty."""
    count, on_driver = data.problem.summary.count(rows), data.plan.driver_share
    fraction = min(FINISHING_ROWS / count, DRIVER_BYTES / 2 / data.shape.row_bytes / count, 1.0)
    fraction = min(fraction, on_driver) if on_driver * count >= ENOUGH_ROWS else fraction
    parts = data.problem.engine.reduce(
        plain_rows, rows=replace(rows, fraction=fraction), combine=operator.iconcat
    )
    if not parts:
        return None
    features, y, weight, keys = map(stacked, zip(*parts, strict=True))
    # The order in which the rows arrive depends on the workers, so they are sorted to make the result
    # reproducible.
    order = np.lexsort([y[:, 0], keys])
    features, (y, offsets) = (
        features[order],
        np.split(y[order].astype(np.float64), [model.function.n_outputs], 1),
    )
    offsets = offsets.sum(axis=1, keepdims=True) * np.mean(data.targets.scale)
    raw = model.within_bounds(model.function.raw(features) + offsets)
    return Predicted(
        features,
        data.targets.decode(y.T)[:, : model.n_targets],
        weight[order].astype(np.float64),
        raw,
        offsets,
    )


def plain_rows(block: Block) -> list[tuple[Any, ...]]:
    """Return a block's features, coded targets, weights and sampling keys on the host, with rows on the first axis."""
    features = block.all_features()
    features = features if block.xp is np else features.get()
    return [(features, *to_host((block.y.T, block.weight, block.key)))] if len(block) else []

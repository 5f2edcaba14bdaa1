"""Samples of a fit's rows on the driver, with a model's predictions for them, from which a fit is finished."""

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

# Intervals, forecasts and the profile are each made from at most about this many rows.
FINISHING_ROWS = 20_000
# The driver's own sample serves for the intervals, and saves a round, if it has this many validation rows.
ENOUGH_ROWS = 1000


@dataclass(frozen=True)
class Predicted:
    """Some rows' features in the fit's encoding, their targets and weights, raw predictions for them, and their
    offsets."""

    features: Array
    y: Floats
    weight: Floats
    raw: Floats
    offsets: Floats


def latest_mask(data: Loaded, sample: Sample) -> Any:
    assert data.prepared.latest is not None
    is_real = sample.arrays["position"] < (data.prepared.real_rows or np.inf)
    return is_real & data.prepared.latest.holds(sample.arrays["X"], sample.arrays.get("group"))


def real_rows(data: Loaded, sample: Sample) -> dict[str, Any]:
    return rows_of(sample, sample.arrays["position"] < (data.prepared.real_rows or np.inf))


def rows_of(sample: Sample, chosen: Any) -> dict[str, Any]:
    return {name: array[chosen] for name, array in sample.arrays.items()}


def thinned(rows: dict[str, Any]) -> dict[str, Any]:
    """Evenly spaced rows could fall in step with a cycle in the data, so they are drawn."""
    if (count := len(rows["weight"])) <= FINISHING_ROWS:
        return rows
    chosen = np.sort(np.random.default_rng(0).choice(count, FINISHING_ROWS, replace=False))
    return {name: array[chosen] for name, array in rows.items()}


def predicted_sample(model: Model, rows: dict[str, Any]) -> Predicted:
    """For rows of the driver's sample."""
    X, weight = rows["X"], rows["weight"]
    offsets = np.zeros((len(weight), 1)) + model.schema.offsets(X)
    return Predicted(
        model.encoding(X), np.reshape(rows["y"], (len(weight), -1)), weight, model.raw(X), offsets
    )


def predicted_rows(data: Loaded, model: Model, rows: Rows) -> Predicted | None:
    """On a sample of these rows. It is None if that has no row."""
    count, on_driver = data.problem.summary.count(rows), data.plan.driver_share
    fraction = min(FINISHING_ROWS / count, DRIVER_BYTES / 2 / data.shape.row_bytes / count, 1.0)
    fraction = min(fraction, on_driver) if on_driver * count >= ENOUGH_ROWS else fraction
    parts = data.problem.engine.reduce(
        plain_rows, rows=replace(rows, fraction=fraction), combine=operator.iconcat
    )
    if not parts:
        return None
    features, y, weight, keys = map(stacked, zip(*parts, strict=True))
    order = np.lexsort([y[:, 0], keys])  # The order in which the rows arrive depends on the workers.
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
    """A block's features, coded targets, weights and keys, with the rows first."""
    features = block.all_features()
    features = features if block.xp is np else features.get()
    return [(features, *to_host((block.y.T, block.weight, block.key)))] if len(block) else []

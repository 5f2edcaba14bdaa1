"""Calibrating a regression's prediction intervals on the errors that it makes on rows it has not seen."""

from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.blocks.block import Rows
from dpoly.geco.plan import FEWEST_VALIDATED_ROWS, VALIDATION_ROWS
from dpoly.jobs.finishing_rows import Predicted, predicted_rows, predicted_sample, real_rows, rows_of, thinned
from dpoly.jobs.load import Loaded
from dpoly.linalg.krylov import Floats
from dpoly.losses.quantile import Quantile
from dpoly.models.forecast import time_inputs
from dpoly.models.intervals import fit_spread, quantiles, spread_terms
from dpoly.models.model import Model
from dpoly.models.network import Array
from dpoly.sources.rows import stacked


def with_intervals(data: Loaded, model: Model, blind: Predicted | None) -> Model:
    """A warm start without enough validation rows enlarges its own errors as much as the earlier model did."""
    earlier = data.prepared.earlier and data.prepared.earlier.model.spread
    if earlier and (blind is None or len(blind.weight) < VALIDATION_ROWS):
        sample = data.prepared.encoded.sample
        if sample is not None and data.prepared.real_rows:
            rows: Predicted | None = predicted_sample(model, thinned(real_rows(data, sample)))
        else:
            rows = predicted_rows(data, model, Rows())
        return _with_spread(data, model, rows, earlier.optimism, earlier.optimism) if rows else model
    if blind is None or len(blind.weight) < FEWEST_VALIDATED_ROWS:
        return model
    if isinstance(loss := data.prepared.loss, Quantile) and not data.prepared.latest:
        # A fit follows its own rows too closely, so each quantile is moved to where it holds on other rows.
        errors, shares = (blind.y - blind.raw).T, np.resize(loss.quantiles, blind.raw.shape[1])
        shifts = np.array(
            [quantiles(own, blind.weight, share) for own, share in zip(errors, shares, strict=True)]
        )
        model = replace(model, function=model.function.raised(shifts))
        blind = replace(blind, raw=model.within_bounds(blind.raw + shifts))
    seen = model.within_bounds(model.function.raw(blind.features) + blind.offsets)
    unseen, own = (
        blind.weight @ np.abs(blind.y - model.centre_and_guide(raw)[0]) for raw in (blind.raw, seen)
    )
    return _with_spread(
        data, model, blind, 1.0, np.maximum(np.divide(unseen, own, out=np.ones_like(own), where=own > 0), 1)
    )


@np.errstate(over="ignore", invalid="ignore")
def _with_spread(data: Loaded, model: Model, rows: Predicted, factor: Any, optimism: Floats) -> Model:
    """The errors on the `rows` count `factor` times. A prediction that has overflowed leaves the model without
    intervals."""
    function, (centres, guides) = model.function, model.centre_and_guide(rows.raw)
    features, errors, weight = rows.features, factor * (rows.y - centres), rows.weight
    if made_up := _made_up(data, model, rows):
        pairs = zip((features, guides, errors, weight), made_up, strict=True)
        features, guides, errors, weight = map(stacked, pairs)
    if not np.isfinite(errors).all():
        return model
    # On the latest rows, a month and its day tell only how far ahead the forecast is.
    parts = range(1 if model.parameters["time"] is None else 3)
    unused = [j + part for j, column in time_inputs(model).items() for part in parts[: column.width]]
    terms = spread_terms(function.center, function.deviation, model.curves, unused)
    return replace(
        model, spread=fit_spread(features, function.center, terms, guides, errors, weight, optimism)
    )


def _made_up(data: Loaded, model: Model, real: Predicted) -> tuple[Array, Floats, Floats, Floats] | None:
    """The features, guides, errors and weights of a warm start's made-up rows, which keep the earlier model's
    intervals where the `real` rows say nothing. They have the same share of the weight as in the fit."""
    earlier, sample, first = data.prepared.earlier, data.prepared.encoded.sample, data.prepared.real_rows
    if earlier is None or earlier.made_up_errors is None or sample is None or first is None:
        return None
    is_made_up, weights = sample.arrays["position"] >= first, sample.arrays["weight"]
    if is_made_up.all() or not is_made_up.any():
        return None
    rows = predicted_sample(model, chosen := thinned(rows_of(sample, is_made_up)))
    total = real.weight.sum() * weights[is_made_up].sum() / weights[~is_made_up].sum()
    errors = earlier.made_up_errors[chosen["position"].astype(np.intp) - first]
    return rows.features, model.centre_and_guide(rows.raw)[1], errors, rows.weight * total / rows.weight.sum()

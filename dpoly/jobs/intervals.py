"""Calibrate a regression's prediction intervals on its errors on rows that it was not trained on.

The result is a `Spread`, which predicts the size of a row's error. It also stores the model's optimism: the
ratio of its errors on unseen rows to its errors on training rows.
"""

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


def with_intervals(data: Loaded, model: Model, held_out: Predicted | None) -> Model:
    """Return the model with prediction intervals, or unchanged if there are too few rows to calibrate them.

    `held_out` holds validation rows, predicted by a model that was fitted without them. A warm start with too
    few such rows uses its training errors instead, multiplied by the earlier model's ratio of unseen to
    training errors.
    """
    earlier = data.prepared.earlier and data.prepared.earlier.model.spread
    if earlier and (held_out is None or len(held_out.weight) < VALIDATION_ROWS):
        sample = data.prepared.encoded.sample
        if sample is not None and data.prepared.real_rows:
            rows: Predicted | None = predicted_sample(model, thinned(real_rows(data, sample)))
        else:
            rows = predicted_rows(data, model, Rows())
        return _with_spread(data, model, rows, earlier.optimism, earlier.optimism) if rows else model
    if held_out is None or len(held_out.weight) < FEWEST_VALIDATED_ROWS:
        return model
    if isinstance(loss := data.prepared.loss, Quantile) and not data.prepared.latest:
        # Quantile regression overfits its training rows. Each predicted quantile is therefore shifted by a
        # constant, so that the right fraction of the validation targets lies below it.
        errors, shares = (held_out.y - held_out.raw).T, np.resize(loss.quantiles, held_out.raw.shape[1])
        shifts = np.array(
            [quantiles(own, held_out.weight, share) for own, share in zip(errors, shares, strict=True)]
        )
        model = replace(model, function=model.function.raised(shifts))
        held_out = replace(held_out, raw=model.within_bounds(held_out.raw + shifts))
    seen = model.within_bounds(model.function.raw(held_out.features) + held_out.offsets)
    unseen, own = (
        held_out.weight @ np.abs(held_out.y - model.centre_and_guide(raw)[0]) for raw in (held_out.raw, seen)
    )
    return _with_spread(
        data,
        model,
        held_out,
        1.0,
        np.maximum(np.divide(unseen, own, out=np.ones_like(own), where=own > 0), 1),
    )


@np.errstate(over="ignore", invalid="ignore")
def _with_spread(data: Loaded, model: Model, rows: Predicted, factor: Any, optimism: Floats) -> Model:
    """Return the model with intervals fitted to its errors on `rows`, after multiplying those errors by `factor`.

    If a prediction has overflowed, the model is returned without intervals.
    """
    function, (centres, guides) = model.function, model.centre_and_guide(rows.raw)
    features, errors, weight = rows.features, factor * (rows.y - centres), rows.weight
    if made_up := _synthetic_rows(data, model, rows):
        pairs = zip((features, guides, errors, weight), made_up, strict=True)
        features, guides, errors, weight = map(stacked, pairs)
    if not np.isfinite(errors).all():
        return model
    # The interval's width must not depend on a date's trend feature. With validation by time it must not
    # depend on the month or the day of the month either, since on the latest rows those show only how far
    # ahead the forecast is.
    parts = range(1 if model.parameters["time"] is None else 3)
    unused = [j + part for j, column in time_inputs(model).items() for part in parts[: column.width]]
    terms = spread_terms(function.center, function.deviation, model.curves, unused)
    return replace(
        model, spread=fit_spread(features, function.center, terms, guides, errors, weight, optimism)
    )


def _synthetic_rows(
    data: Loaded, model: Model, real: Predicted
) -> tuple[Array, Floats, Floats, Floats] | None:
    """Return the features, guides, errors and weights of a warm start's synthetic rows, or None if it has none.

    These rows preserve the earlier model's intervals in regions that the `real` rows do not cover. They get
    the same fraction of the total weight as they had in training. A guide is the predicted value on which a
    row's interval width mainly depends.
    """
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

"""The steps between training a model and saving it.

They compute its validation score, its prediction intervals, the forecasts that extend its trends to later
dates, and a profile of its training columns for detecting drift. Scores and intervals come from twins: models
like the final one that were fitted without the validation rows.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dpoly.engine.share import one_blas_thread
from dpoly.geco.validation import splits
from dpoly.jobs.finishing_rows import (
    Predicted,
    latest_mask,
    predicted_rows,
    predicted_sample,
    rows_of,
    thinned,
)
from dpoly.jobs.holdout import Holdout, Twins, holdout, scores_of_rows
from dpoly.jobs.intervals import with_intervals
from dpoly.jobs.load import Loaded
from dpoly.jobs.support import support_of
from dpoly.layers.mixing import Mixed
from dpoly.linalg.krylov import Floats
from dpoly.models.drift import TrainingProfile
from dpoly.models.forecast import Past, continued, time_inputs
from dpoly.models.model import Model
from dpoly.models.network import Network
from dpoly.prepass.sample import Sample
from dpoly.sources.rows import stacked


@one_blas_thread()
def finished(data: Loaded, model: Model, twins: Twins | None) -> tuple[Model, Holdout | None]:
    """Return the model with its intervals, row counts, forecasts and column profile, and its validation scores.

    Without `twins` there are no scores, and intervals are added only if the earlier model of a warm start had
    them.
    """
    sample, latest = data.prepared.encoded.sample, data.prepared.latest
    scores, held_out = None, None
    if twins and latest and sample:
        scores, held_out = _on_latest_rows(data, model, twins, sample)
    elif twins:
        scores = holdout(data, twins) if twins.scores else None
        held_out = _on_validation_rows(data, model, twins) if model.task == "regress" else None
    if model.task == "regress":
        model = with_intervals(data, model, held_out)
    if sample is None:
        return model, scores
    model = replace(model, support=support_of(data, model, sample)) if model.curves else model
    if time_inputs(model):
        is_whole = not (latest and data.settings.early_stopping)
        rows = sample.arrays if is_whole else rows_of(sample, ~latest_mask(data, sample))
        model = continued(model, _forecast_inputs(data, model, rows), is_whole)
    return replace(model, profile=_profile(data, sample)), scores


def _coded(data: Loaded, raw: Floats, rows: dict[str, Any]) -> tuple[Floats, Floats, Floats]:
    """Return the rows' raw predictions, targets and weights in the scale and layout that the loss takes.

    `raw` has shape (rows, outputs), and must not include offsets.
    """
    coding = data.prepared.coding
    y, weight = coding.coded_targets(rows["X"], rows["y"], rows["weight"] / coding.weight_scale)
    return ((raw - data.targets.offset) / data.targets.scale).T, y, weight


@np.errstate(over="ignore", invalid="ignore")
def _forecast_inputs(data: Loaded, model: Model, rows: dict[str, Any]) -> Past:
    """Return a sample of `rows` with the loss's derivatives at the model's predictions, for fitting forecasts."""
    rows, loss, scale = thinned(rows), data.problem.loss, data.targets.scale
    raw, y, weight = _coded(data, model.function.raw(model.encoding(rows["X"])), rows)
    slopes, curvatures = loss.evaluate(raw, y)[1].T / scale, loss.curvature(raw, y).T / scale**2
    return Past(rows["X"], weight, np.nan_to_num(slopes), np.nan_to_num(curvatures))


def twin_model(data: Loaded, model: Model, network: Network, layers: Mixed | None) -> Model:
    """Return a copy of `model` that uses `network` and `layers`, which were fitted without the validation rows.

    With a time column, the copy gets forecasts made from the earlier rows only. It then predicts the latest
    rows in the way that the final model will predict future ones.
    """
    function, encoding, sample = (
        data.function(network, layers),
        data.prepared.coding.encoding,
        data.prepared.encoded.sample,
    )
    twin = replace(
        model,
        function=function,
        encoding=replace(model.encoding, curves=encoding.curves),
        spread=None,
        support=None,
    )
    if data.prepared.latest is None or sample is None:
        return twin
    return continued(
        twin, _forecast_inputs(data, twin, rows_of(sample, ~latest_mask(data, sample))), is_whole=False
    )


def _on_latest_rows(
    data: Loaded, model: Model, twins: Twins, sample: Sample
) -> tuple[Holdout | None, Predicted | None]:
    """Validate on the latest rows by time. Return the scores and, for a regression, predictions for its intervals."""
    are_latest = latest_mask(data, sample)
    if are_latest.all() or not are_latest.any():
        return None, None
    twin = twin_model(data, model, twins.networks[0], twins.mixed(0))
    rows = thinned(rows_of(sample, are_latest))
    held_out = predicted_sample(twin, rows)
    scores = scores_of_rows(data, twins, *_coded(data, held_out.raw - held_out.offsets, rows))
    if model.task != "regress" or data.prepared.latest is None:
        return scores, None
    # The model that predicted these rows has extra knots for its forecast of later dates, so its features differ
    # from the final model's. The intervals belong to the final model, so its encoding is applied to the rows.
    held_out = replace(held_out, features=model.encoding(rows["X"]))
    return scores, _with_symmetric_bias(held_out, model, data.prepared.latest.periods(rows["X"]))


def _with_symmetric_bias(rows: Predicted, model: Model, periods: Any) -> Predicted:
    """Return the rows with the mean error of each time period reversed in sign for a random half of the rows.

    A forecast that was too high on these rows may be too low next time. Shifting the targets like this makes
    the intervals that are calibrated on them allow for both directions.
    """
    errors, index = rows.y - model.centre_and_guide(rows.raw)[0], np.unique(periods, return_inverse=True)[1]
    misses = np.array([np.bincount(index, rows.weight * each) for each in errors.T]) / np.bincount(
        index, rows.weight
    )
    is_reversed = np.random.default_rng(0).permutation(len(index)) % 2
    return replace(rows, y=rows.y - 2 * is_reversed[:, None] * misses.T[index])


def _on_validation_rows(data: Loaded, model: Model, twins: Twins) -> Predicted | None:
    """Return each twin's predictions for a sample of its own validation rows, joined over the splits."""
    parts: list[Predicted] = []
    for fold, (network, (_, held)) in enumerate(
        zip(twins.networks, splits(data.problem.summary), strict=False)
    ):
        twin = twin_model(data, model, network, twins.mixed(fold))
        parts += filter(None, [predicted_rows(data, twin, held)])
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Predicted(*map(stacked, fields)) if parts else None


def _profile(data: Loaded, sample: Sample) -> TrainingProfile:
    """Return the distribution of each training column, with which later data is compared to detect drift.

    For each categorical column it includes the Good-Turing estimate of the probability of an unseen value.
    That is the fraction of occurrences whose category would be unknown to the model if it had occurred once
    less.
    """
    schema, novel = data.prepared.source.schema, []
    columns: list[Any] = [column for column in schema.all_columns if column.is_coded]
    for column, counts in zip(columns, sample.counts, strict=True):
        least = schema.reading.get("min_count") or 1 + column.pooled
        novel.append(least * np.sum(counts[:, :-2].data == least) / (counts.sum() or 1))
    return TrainingProfile.of(schema, thinned(sample.arrays)["X"], novel, data.settings.time)  # type: ignore[arg-type]

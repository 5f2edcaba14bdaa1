"""What a trained model gets before it is saved: its score, its intervals, its forecasts and a profile of its
columns."""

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
    """Without `twins`, the intervals follow those of any earlier model that the fit went on from."""
    sample, latest = data.prepared.encoded.sample, data.prepared.latest
    scores, blind = None, None
    if twins and latest and sample:
        scores, blind = _on_latest_rows(data, model, twins, sample)
    elif twins:
        scores = holdout(data, twins) if twins.scores else None
        blind = _on_validation_rows(data, model, twins) if model.task == "regress" else None
    if model.task == "regress":
        model = with_intervals(data, model, blind)
    if sample is None:
        return model, scores
    model = replace(model, support=support_of(data, model, sample)) if model.curves else model
    if time_inputs(model):
        is_whole = not (latest and data.settings.early_stopping)
        rows = sample.arrays if is_whole else rows_of(sample, ~latest_mask(data, sample))
        model = continued(model, _past(data, model, rows), is_whole)
    return replace(model, profile=_profile(data, sample)), scores


def _coded(data: Loaded, raw: Floats, rows: dict[str, Any]) -> tuple[Floats, Floats, Floats]:
    """Raw predictions without offsets, targets and weights as the loss takes them."""
    coding = data.prepared.coding
    y, weight = coding.coded_targets(rows["X"], rows["y"], rows["weight"] / coding.weight_scale)
    return ((raw - data.targets.offset) / data.targets.scale).T, y, weight


@np.errstate(over="ignore", invalid="ignore")
def _past(data: Loaded, model: Model, rows: dict[str, Any]) -> Past:
    rows, loss, scale = thinned(rows), data.problem.loss, data.targets.scale
    raw, y, weight = _coded(data, model.function.raw(model.encoding(rows["X"])), rows)
    slopes, curvatures = loss.evaluate(raw, y)[1].T / scale, loss.curvature(raw, y).T / scale**2
    return Past(rows["X"], weight, np.nan_to_num(slopes), np.nan_to_num(curvatures))


def twin_model(data: Loaded, model: Model, network: Network, layers: Mixed | None) -> Model:
    """A model like the fit's, from parts that have not seen the validation rows.

    It forecasts any latest rows from the end of its own, as the fit's model will forecast later ones.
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
    return continued(twin, _past(data, twin, rows_of(sample, ~latest_mask(data, sample))), is_whole=False)


def _on_latest_rows(
    data: Loaded, model: Model, twins: Twins, sample: Sample
) -> tuple[Holdout | None, Predicted | None]:
    are_latest = latest_mask(data, sample)
    if are_latest.all() or not are_latest.any():
        return None, None
    twin = twin_model(data, model, twins.networks[0], twins.mixed(0))
    rows = thinned(rows_of(sample, are_latest))
    blind = predicted_sample(twin, rows)
    scores = scores_of_rows(data, twins, *_coded(data, blind.raw - blind.offsets, rows))
    if model.task != "regress" or data.prepared.latest is None:
        return scores, None
    blind = replace(blind, features=model.encoding(rows["X"]))  # The twin has the knots of its forecast.
    return scores, _either_way(blind, model, data.prepared.latest.periods(rows["X"]))


def _either_way(rows: Predicted, model: Model, periods: Any) -> Predicted:
    """The next forecast may miss the level in the other direction, so every other row has its period's miss
    reversed."""
    errors, index = rows.y - model.centre_and_guide(rows.raw)[0], np.unique(periods, return_inverse=True)[1]
    misses = np.array([np.bincount(index, rows.weight * each) for each in errors.T]) / np.bincount(
        index, rows.weight
    )
    is_reversed = np.random.default_rng(0).permutation(len(index)) % 2
    return replace(rows, y=rows.y - 2 * is_reversed[:, None] * misses.T[index])


def _on_validation_rows(data: Loaded, model: Model, twins: Twins) -> Predicted | None:
    parts: list[Predicted] = []
    for fold, (network, (_, held)) in enumerate(
        zip(twins.networks, splits(data.problem.summary), strict=False)
    ):
        twin = twin_model(data, model, network, twins.mixed(fold))
        parts += filter(None, [predicted_rows(data, twin, held)])
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Predicted(*map(stacked, fields)) if parts else None


def _profile(data: Loaded, sample: Sample) -> TrainingProfile:
    """The chance of a new value is Good and Turing's estimate: the share of the values that one row less would lose."""
    schema, novel = data.prepared.source.schema, []
    columns: list[Any] = [column for column in schema.all_columns if column.is_coded]
    for column, counts in zip(columns, sample.counts, strict=True):
        least = schema.reading.get("min_count") or 1 + column.pooled
        novel.append(least * np.sum(counts[:, :-2].data == least) / (counts.sum() or 1))
    return TrainingProfile.of(schema, thinned(sample.arrays)["X"], novel, data.settings.time)  # type: ignore[arg-type]

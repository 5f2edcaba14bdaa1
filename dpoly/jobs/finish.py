"""What a trained model gets before it is saved: its score, its intervals, its forecasts and a profile of its
columns."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.blocks.block import Block, Rows
from dpoly.engine.share import one_blas_thread, to_host
from dpoly.geco.plan import DRIVER_BYTES, FEWEST_VALIDATED_ROWS, VALIDATION_ROWS
from dpoly.geco.validation import splits
from dpoly.jobs.holdout import Holdout, Twins, holdout, scores_of_rows
from dpoly.jobs.load import Loaded
from dpoly.layers.mixing import Mixed
from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import highest_class
from dpoly.losses.quantile import Quantile
from dpoly.models.curves import Curves
from dpoly.models.drift import TrainingProfile
from dpoly.models.forecast import Past, continued, time_inputs
from dpoly.models.intervals import fit_spread, quantiles, spread_terms
from dpoly.models.model import Model
from dpoly.models.network import Array, Network
from dpoly.models.support import MOST_CELLS, Support, cells_of, paired_inputs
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
        model = _with_intervals(data, model, blind)
    if sample is None:
        return model, scores
    model = replace(model, support=_support(data, model, sample)) if model.curves else model
    if time_inputs(model):
        is_whole = not (latest and data.settings.early_stopping)
        rows = sample.arrays if is_whole else _rows_of(sample, ~_are_latest(data, sample))
        model = continued(model, _past(data, model, rows), is_whole)
    return replace(model, profile=_profile(data, sample)), scores


def _are_latest(data: Loaded, sample: Sample) -> Any:
    assert data.prepared.latest is not None
    is_real = sample.arrays["position"] < (data.prepared.real_rows or np.inf)
    return is_real & data.prepared.latest.holds(sample.arrays["X"], sample.arrays.get("group"))


def _real_rows(data: Loaded, sample: Sample) -> dict[str, Any]:
    return _rows_of(sample, sample.arrays["position"] < (data.prepared.real_rows or np.inf))


def _rows_of(sample: Sample, chosen: Any) -> dict[str, Any]:
    return {name: array[chosen] for name, array in sample.arrays.items()}


def _thinned(rows: dict[str, Any]) -> dict[str, Any]:
    """Evenly spaced rows could fall in step with a cycle in the data, so they are drawn."""
    if (count := len(rows["weight"])) <= FINISHING_ROWS:
        return rows
    chosen = np.sort(np.random.default_rng(0).choice(count, FINISHING_ROWS, replace=False))
    return {name: array[chosen] for name, array in rows.items()}


def _coded(data: Loaded, raw: Floats, rows: dict[str, Any]) -> tuple[Floats, Floats, Floats]:
    """Raw predictions without offsets, targets and weights as the loss takes them."""
    coding = data.prepared.coding
    y, weight = coding.coded_targets(rows["X"], rows["y"], rows["weight"] / coding.weight_scale)
    return ((raw - data.targets.offset) / data.targets.scale).T, y, weight


@np.errstate(over="ignore", invalid="ignore")
def _past(data: Loaded, model: Model, rows: dict[str, Any]) -> Past:
    rows, loss, scale = _thinned(rows), data.problem.loss, data.targets.scale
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
    return continued(twin, _past(data, twin, _rows_of(sample, ~_are_latest(data, sample))), is_whole=False)


def _on_latest_rows(
    data: Loaded, model: Model, twins: Twins, sample: Sample
) -> tuple[Holdout | None, Predicted | None]:
    are_latest = _are_latest(data, sample)
    if are_latest.all() or not are_latest.any():
        return None, None
    twin = twin_model(data, model, twins.networks[0], twins.mixed(0))
    rows = _thinned(_rows_of(sample, are_latest))
    blind = _sampled(twin, rows)
    scores = scores_of_rows(data, twins, *_coded(data, blind.raw - blind.offsets, rows))
    if model.task != "regress" or data.prepared.latest is None:
        return scores, None
    blind = replace(blind, features=model.encoding(rows["X"]))  # The twin has the knots of its forecast.
    return scores, _either_way(blind, model, data.prepared.latest.periods(rows["X"]))


def _sampled(model: Model, rows: dict[str, Any]) -> Predicted:
    """For rows of the driver's sample."""
    X, weight = rows["X"], rows["weight"]
    offsets = np.zeros((len(weight), 1)) + model.schema.offsets(X)
    return Predicted(
        model.encoding(X), np.reshape(rows["y"], (len(weight), -1)), weight, model.raw(X), offsets
    )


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
        parts += filter(None, [_predicted(data, twin, held)])
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Predicted(*map(stacked, fields)) if parts else None


def _predicted(data: Loaded, model: Model, rows: Rows) -> Predicted | None:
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


def _with_intervals(data: Loaded, model: Model, blind: Predicted | None) -> Model:
    """A warm start without enough validation rows enlarges its own errors as much as the earlier model did."""
    earlier = data.prepared.earlier and data.prepared.earlier.model.spread
    if earlier and (blind is None or len(blind.weight) < VALIDATION_ROWS):
        sample = data.prepared.encoded.sample
        if sample is not None and data.prepared.real_rows:
            rows: Predicted | None = _sampled(model, _thinned(_real_rows(data, sample)))
        else:
            rows = _predicted(data, model, Rows())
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
    rows = _sampled(model, chosen := _thinned(_rows_of(sample, is_made_up)))
    total = real.weight.sum() * weights[is_made_up].sum() / weights[~is_made_up].sum()
    errors = earlier.made_up_errors[chosen["position"].astype(np.intp) - first]
    return rows.features, model.centre_and_guide(rows.raw)[1], errors, rows.weight * total / rows.weight.sum()


def _support(data: Loaded, model: Model, sample: Sample) -> Support:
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
    real = (
        _rows_of(sample, sample.arrays["position"] < prepared.real_rows)
        if prepared.real_rows
        else sample.arrays
    )
    rows = real if data.settings.is_constrained else _thinned(real)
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


def _profile(data: Loaded, sample: Sample) -> TrainingProfile:
    """The chance of a new value is Good and Turing's estimate: the share of the values that one row less would lose."""
    schema, novel = data.prepared.source.schema, []
    columns: list[Any] = [column for column in schema.all_columns if column.is_coded]
    for column, counts in zip(columns, sample.counts, strict=True):
        least = schema.reading.get("min_count") or 1 + column.pooled
        novel.append(least * np.sum(counts[:, :-2].data == least) / (counts.sum() or 1))
    return TrainingProfile.of(schema, _thinned(sample.arrays)["X"], novel, data.settings.time)  # type: ignore[arg-type]

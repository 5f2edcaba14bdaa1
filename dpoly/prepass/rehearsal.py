"""Synthetic ("made-up") rows that keep a warm start from forgetting what the new rows do not cover.

A model does not store its training rows. Synthetic rows are therefore copies of the new rows, with some
values replaced by draws from the model's profile of its training columns. Their targets are the model's
predictions (pseudo-rehearsal; Robins, 1995). None are needed if the new rows include all the earlier ones.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.columns.date import Date
from dpoly.columns.number import Number
from dpoly.columns.time_of_day import TimeOfDay
from dpoly.errors import DpolyError
from dpoly.geco.plan import DRIVER_BYTES
from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import class_codes, highest_class
from dpoly.models.drift import one_number
from dpoly.models.model import Model
from dpoly.models.network import Array
from dpoly.models.schema import side_by_side
from dpoly.prepass.sample import Sample
from dpoly.sources.rows import labels, stacked

# A category or numeric bin needs no synthetic rows if the new data has this many rows of it, or half as many
# as the earlier training data had.
ENOUGH_ROWS = 15
# The number of synthetic rows is limited to `MADE_UP_ROWS`, or to `ROWS_PER_VALUE` for each value that the
# new rows lack if that is more. The rows are weighted so that they can stand in for a larger number.
MADE_UP_ROWS, ROWS_PER_VALUE = 20_000, 5
# This sets how far to trust an earlier model whose loss on the new rows has grown by the fraction `excess`. A
# fit of p weights to n rows has an excess loss of about p / n, so the model counts as at most `MODEL_WEIGHTS
# / excess` rows.
MODEL_WEIGHTS = 100
# For a classifier, each synthetic row is repeated for up to this many of its likeliest classes, and each copy
# is weighted by its class's probability.
LIKELY_CLASSES = 3


@dataclass(frozen=True)
class Rehearsal:
    """Synthetic rows: values `X` of the earlier model's columns, with targets `y`.

    `weight` is the number of real rows that each row stands in for. `origins` is the index of the sampled new
    row from which each was derived.
    """

    X: Array
    y: Any
    weight: Floats
    origins: Any


@dataclass(frozen=True)
class _Values:
    """The distribution of one column in the earlier model's training rows.

    `levels` are its categories or representative numbers, followed by NaN for a missing value. `counts` is
    the number of earlier rows at each level, and `lacking` is how many of those synthetic rows must replace.
    For numbers, each level is a bin from `lows` to `highs`. `novel` marks the sampled new rows whose value
    the model has never seen.
    """

    column: Any
    levels: Floats
    counts: Floats
    lacking: Floats
    novel: Any
    lows: Floats | None = None
    highs: Floats | None = None

    def draw(self, counts: Floats, rows: int, rng: np.random.Generator) -> Floats:
        """Return values for `rows` rows in random order, by stratified sampling of the levels in proportion
        to `counts`.
        """
        total = np.cumsum(counts)
        places = rng.permutation(
            np.searchsorted(total, (np.arange(rows) + rng.random()) / max(rows, 1) * total[-1])
        )
        values = self.levels[places]
        if isinstance(self.column, Date) and self.lows is not None and self.highs is not None:
            # Each date is moved within its bin by a random number of whole days, which preserves its time of
            # day. Dates that all fall on the same day of the month, as in monthly data, are not moved.
            first, last = np.ceil(self.lows - self.levels)[places], np.floor(self.highs - self.levels)[places]
            is_daily = len(np.unique(self.column.features(Date.values_of(self.levels[:-1]))[:, 2])) > 1
            return Date.values_of(values + is_daily * np.floor(first + rng.random(rows) * (last - first + 1)))
        return values[:, None] * (3600 if isinstance(self.column, TimeOfDay) else 1)


def rehearsal(model: Model, sample: Sample, rows: int, excess: float, seed: int) -> Rehearsal | None:
    """Return the synthetic rows for a warm start from `model`, or None if none are needed.

    `sample` is a sample of the `rows` new rows, converted to the model's columns. `excess` is the fraction by
    which the model's loss on the new rows exceeds its validation loss.
    """
    rng, parts, earlier = (
        np.random.default_rng(seed),
        model.schema.split(sample.arrays["X"]),
        model.known_rows,
    )
    known = _known_values(model, parts, sample, rows)
    lacking = max((each.lacking.sum() for each in known.values()), default=0.0)
    # If there are fewer new rows than earlier ones, the new rows cannot include all the earlier ones.
    # `others` is the number of further earlier rows that synthetic rows stand in for. It shrinks as the
    # model's excess loss on the new rows grows.
    others = max(earlier - rows - lacking, 0) / (1 + earlier * excess / MODEL_WEIGHTS) if known else 0.0
    values = sum(np.count_nonzero(each.lacking) for each in known.values())
    most = min(
        max(MADE_UP_ROWS, ROWS_PER_VALUE * values), DRIVER_BYTES / 8 / max(sample.arrays["X"][:1].size, 1)
    )
    count, found = int(min(lacking + others, most)), []

    def made_up(count: int, chances: Floats, lack: float) -> tuple[Array, Any]:
        """Return the values of `count` synthetic rows, and the indices of the sampled rows that they were copied from.

        Each value of row i is redrawn from the earlier distribution with probability `chances[i]`, or always
        if the model has never seen it. Then, in each column, the fraction `lacking.sum() / lack` of the rows
        gets values that the new rows lack.
        """
        origins = rng.permutation(np.resize(rng.permutation(len(sample.arrays["weight"])), count))
        own = [part[origins] for part in parts]
        for j, each in known.items():
            own[j] = own[j].astype(np.float64)
            chosen = each.novel[origins] | (rng.random(count) < chances)
            own[j][chosen] = each.draw(each.counts, chosen.sum(), rng)
            chosen = rng.permutation(count)[: round(count * each.lacking.sum() / lack)]
            own[j][chosen] = each.draw(each.lacking, len(chosen), rng)
        return side_by_side(own, model.schema.is_sparse), origins

    if count:
        X, origins = made_up(count, rng.random(count) ** 2 * others / (lacking + others), lacking + others)
        found.append(_labelled(model, X, origins, (lacking + others) / count, rng))
    # A class that neither the new rows nor the synthetic rows contain would be forgotten. More rows are
    # drawn, and those for which the model predicts such a class are kept.
    if len(
        absent := _absent_classes(
            model, [sample.arrays["y"], *(each.y[each.weight > each.weight.max() / 2] for each in found)]
        )
    ):
        X, origins = made_up(count := int(most) * bool(known), np.ones(count), np.inf)
        classes, likeliest = np.asarray(model.classes), highest_class(model.raw(X).T)
        for name in classes[np.setdiff1d(absent, likeliest)][:1].tolist():
            raise DpolyError(
                f"No row has the class {name!r}, and a warm start would forget it. Add some earlier rows of that class."
            )
        kept = np.isin(likeliest, absent)
        found.append(
            Rehearsal(X[kept], classes[likeliest[kept]], np.full(kept.sum(), earlier / count), origins[kept])
        )
    return (
        Rehearsal(*map(stacked, zip(*(vars(each).values() for each in found), strict=True)))
        if found
        else None
    )


def _absent_classes(model: Model, targets: list[Any]) -> Any:
    """Return the indices of the model's classes that occur in none of the arrays in `targets`."""
    if model.classes is None:
        return np.zeros(0, np.intp)
    present = np.concatenate([class_codes(model.classes, labels(y)) for y in targets])
    return np.setdiff1d(np.arange(len(model.classes)), present)


def _known_values(model: Model, parts: list[Array], sample: Sample, rows: int) -> dict[int, _Values]:
    """Return the earlier distribution of each categorical, numeric, date or time column, keyed by column position.

    Columns with several values in a row, such as tags and vectors, are left out.
    """
    found, counted, scale = {}, iter(sample.counts), rows / len(sample.arrays["weight"])
    inputs = model.decomposition
    for j, histogram in enumerate(model.profile.histograms if model.profile else ()):
        column: Any = model.schema.all_columns[j]
        place = int(np.searchsorted(inputs.owners, j))
        counts = next(counted).toarray().ravel() if column.is_coded else None
        if column.is_coded and not column.is_sparse:
            shares = model.function.center[inputs.spans[place]]
            shares = (
                model.curves.shares(model.function.center)[inputs.spans[place]]
                if model.curves
                else np.append(shares, 1 - shares.sum())
            )
            levels, novel = np.append(np.arange(column.width), np.nan), parts[j][:, 0] == column.size
            before, now = model.known_rows * np.maximum(shares, 0), counts[[*range(column.width), -1]]  # type: ignore[index]
            found[j] = _Values(column, levels, before, _lacking(before, now), novel)
        elif histogram and histogram.points and isinstance(column, Number | Date | TimeOfDay):
            levels, repeats = np.unique(histogram.points, return_counts=True)
            number = sum(each.width for each in model.schema.all_columns[:j] if not each.is_coded)
            (low, high), values = model.ranges[:, number], one_number(column, parts[j])  # type: ignore[index]
            edges, gaps = np.array([low, *(levels[1:] / 2 + levels[:-1] / 2), high]), histogram.shares[-1]
            novel = (values < low - 1e-6 * abs(low)) | (values > high + 1e-6 * abs(high))
            places = np.where(np.isnan(values), len(levels), np.searchsorted(edges[1:-1], values))[~novel]
            before = model.known_rows * np.append(repeats / repeats.sum() * (1 - gaps), gaps)
            lacking = _lacking(before, scale * np.bincount(places, minlength=len(before)))
            novel |= np.isnan(values) & (gaps == 0)
            found[j] = _Values(
                column,
                np.append(levels, np.nan),
                before,
                lacking,
                novel,
                np.append(edges[:-1], np.nan),
                np.append(edges[1:], np.nan),
            )
    return found


def _lacking(before: Floats, now: Any) -> Floats:
    """Return, for each value of a column, the number of earlier rows that synthetic rows must stand in for.

    `before` and `now` count its earlier and its new rows. The result falls linearly from `before`, with no
    new rows, to 0 once `now` reaches `ENOUGH_ROWS` or half of `before`.
    """
    return (before > 0.5) * before * np.maximum(1 - now / np.clip(before / 2, 1e-9, ENOUGH_ROWS), 0)


def drawn_errors(model: Model, X: Array, rng: np.random.Generator) -> Floats:
    """Return random errors from a regression model's own error distribution at each row, with shape (rows, targets)."""
    assert model.spread is not None
    of_features = model.spread.of_features(model.encoding(X), model.function.center)
    spread = model.spread.of_rows(of_features, model.centre_and_guide(model.raw(X))[1])
    return spread * rng.choice(model.spread.scores.T, X.shape[0])


def _labelled(model: Model, X: Array, origins: Any, weight: float, rng: np.random.Generator) -> Rehearsal:
    """Return the synthetic rows `X` with targets from the model's predictions.

    Targets are free of noise where possible, since those carry the most information. Quantile regression and
    multilabel targets are drawn at random, because the new fit must learn their distribution.
    """
    raw, weights = model.raw(X), np.full(X.shape[0], weight)
    if model.quantiles and model.spread:
        y = model.centre_and_guide(raw)[0] + drawn_errors(model, X, rng)
        return Rehearsal(X, y if model.floor is None else np.maximum(y, model.floor), weights, origins)
    if model.task == "regress":
        return Rehearsal(X, model.centre_and_guide(raw)[0], weights, origins)
    if not model.has_probabilities:
        return Rehearsal(X, model.predictions_of(model.decision_of(raw)), weights, origins)
    chances = model.probabilities_of(model.decision_of(raw))
    if model.classes is None:
        return Rehearsal(X, (rng.random(chances.shape) < chances).astype(np.int64), weights, origins)
    # The model's probabilities reflect its class weights. The new fit applies class weights again, so they
    # are divided out here.
    chances = chances / np.maximum((model.lineage or {}).get("class_weight", 1), 1e-12)
    likely = np.argsort(-chances, axis=1, kind="stable")[:, :LIKELY_CLASSES]
    chances = np.take_along_axis(chances, likely, 1)
    rows, turns = np.nonzero((chances := chances / chances.sum(axis=1, keepdims=True)) > 1e-3)
    return Rehearsal(
        X[rows], model.classes[likely[rows, turns]], weight * chances[rows, turns], origins[rows]
    )

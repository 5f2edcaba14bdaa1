"""Made-up rows that stand in for an earlier model's training rows, where the rows of a later fit do not.

A model keeps no rows. So these are the new rows with some values replaced by draws from the model's profile, and their
targets are the model's predictions (pseudo-rehearsal; Robins, 1995). New rows that include all the earlier ones need
none.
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

# With this many rows of a value, or half as many as the model had, the new rows speak for it alone.
ENOUGH_ROWS = 15
# This many rows are made up, or this many for each value that the new rows lack. Their weights make up for the rest.
MADE_UP_ROWS, ROWS_PER_VALUE = 20_000, 5
# A model that has gone wrong on the new rows is worth as much as a fit of this many weights that is as far off.
MODEL_WEIGHTS = 100
LIKELY_CLASSES = 3  # A made-up row is repeated for this many classes, each weighted by its probability.


@dataclass(frozen=True)
class Rehearsal:
    """Values of the model's columns, with targets. A weight counts ordinary rows. `origins` are places in the
    sample."""

    X: Array
    y: Any
    weight: Floats
    origins: Any


@dataclass(frozen=True)
class _Values:
    """A column's values in the earlier rows. Each of the `levels` stood for its `counts` of them, of which the new rows
    lack `lacking`. For numbers, a level reaches from its `lows` to its `highs`. `novel` marks the sampled rows whose
    value the model does not know."""

    column: Any
    levels: Floats
    counts: Floats
    lacking: Floats
    novel: Any
    lows: Floats | None = None
    highs: Floats | None = None

    def draw(self, counts: Floats, rows: int, rng: np.random.Generator) -> Floats:
        """Values for so many rows, whose levels are spread evenly over these counts."""
        total = np.cumsum(counts)
        places = rng.permutation(
            np.searchsorted(total, (np.arange(rows) + rng.random()) / max(rows, 1) * total[-1])
        )
        values = self.levels[places]
        if isinstance(self.column, Date) and self.lows is not None and self.highs is not None:
            # Whole days keep the time of day. Dates that are all the first of a month stay as they are.
            first, last = np.ceil(self.lows - self.levels)[places], np.floor(self.highs - self.levels)[places]
            is_daily = len(np.unique(self.column.features(Date.values_of(self.levels[:-1]))[:, 2])) > 1
            return Date.values_of(values + is_daily * np.floor(first + rng.random(rows) * (last - first + 1)))
        return values[:, None] * (3600 if isinstance(self.column, TimeOfDay) else 1)


def rehearsal(model: Model, sample: Sample, rows: int, excess: float, seed: int) -> Rehearsal | None:
    """`sample` is of the new `rows`, and has the values of the model's columns.

    The model's loss on those rows exceeds its validation loss by the share `excess`.
    """
    rng, parts, earlier = (
        np.random.default_rng(seed),
        model.schema.split(sample.arrays["X"]),
        model.known_rows,
    )
    known = _known_values(model, parts, sample, rows)
    lacking = max((each.lacking.sum() for each in known.values()), default=0.0)
    # Fewer rows than the model had cannot include those. They then stand in for them only as far as the model is wrong.
    others = max(earlier - rows - lacking, 0) / (1 + earlier * excess / MODEL_WEIGHTS) if known else 0.0
    values = sum(np.count_nonzero(each.lacking) for each in known.values())
    most = min(
        max(MADE_UP_ROWS, ROWS_PER_VALUE * values), DRIVER_BYTES / 8 / max(sample.arrays["X"][:1].size, 1)
    )
    count, found = int(min(lacking + others, most)), []

    def made_up(count: int, chances: Floats, lack: float) -> tuple[Array, Any]:
        """Each row's values are drawn with its chance, and from those that are lacking for their share of `lack`
        rows."""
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
    if model.classes is None:
        return np.zeros(0, np.intp)
    present = np.concatenate([class_codes(model.classes, labels(y)) for y in targets])
    return np.setdiff1d(np.arange(len(model.classes)), present)


def _known_values(model: Model, parts: list[Array], sample: Sample, rows: int) -> dict[int, _Values]:
    """By their positions, those of the columns that have one value a row."""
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
    """For each level, how many of the rows that it had `before` are to be made up."""
    return (before > 0.5) * before * np.maximum(1 - now / np.clip(before / 2, 1e-9, ENOUGH_ROWS), 0)


def drawn_errors(model: Model, X: Array, rng: np.random.Generator) -> Floats:
    """For each row, an error such as a regression expects there, (rows, targets)."""
    assert model.spread is not None
    of_features = model.spread.of_features(model.encoding(X), model.function.center)
    spread = model.spread.of_rows(of_features, model.centre_and_guide(model.raw(X))[1])
    return spread * rng.choice(model.spread.scores.T, X.shape[0])


def _labelled(model: Model, X: Array, origins: Any, weight: float, rng: np.random.Generator) -> Rehearsal:
    """Targets without noise teach the most. Only quantiles and labels need the noise, to know their distribution."""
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
    # The fit will apply the weights of the classes again, so those are taken out.
    chances = chances / np.maximum((model.lineage or {}).get("class_weight", 1), 1e-12)
    likely = np.argsort(-chances, axis=1, kind="stable")[:, :LIKELY_CLASSES]
    chances = np.take_along_axis(chances, likely, 1)
    rows, turns = np.nonzero((chances := chances / chances.sum(axis=1, keepdims=True)) > 1e-3)
    return Rehearsal(
        X[rows], model.classes[likely[rows, turns]], weight * chances[rows, turns], origins[rows]
    )

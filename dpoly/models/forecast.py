"""Extends a model's curve of time beyond its last training date, by a forecast.

A date column has several inputs, among them its trend (days since 1970), its month and its day. A fit cannot tell
the trend from the month, and divides an effect between them arbitrarily. Their sum is well defined, so that sum is
what is forecast.

The forecast is stored as further knots of the trend's curve, two for each coming month. Their weights are the
forecast minus what the month and the day already add. Predictions, explanations and ONNX graphs therefore need no
special case for later dates.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.columns.date import Date
from dpoly.linalg.krylov import Floats
from dpoly.linalg.series import Outlook, Series, outlook
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.network import Array

# The effect of a time is measured as the mean prediction for this many recent rows (the background rows),
# with their own time replaced by that time.
BACKGROUND_ROWS = 64
# The background rows are drawn from this fraction of the sample that has the latest times.
RECENT_SHARE = 0.2
# Dates that span at least CALENDAR_DAYS days are grouped into half months. Any other times are grouped into
# PERIODS periods of equal length.
CALENDAR_DAYS, PERIODS = 120, 24
# The number of future months that get knots of their own. One more straight piece covers any longer horizon.
MONTHS_AHEAD = 36
# The mean length of half a month, in days.
HALF_MONTH = 15.2
# Forecasting rules are also scored on how the background rows' predictions differ from their mean. Those
# differences are first reduced to this many principal components.
JUDGED_AXES = 8
# The description of a forecast does not mention a slope or a season whose weight in it is below this.
SLIGHT = 0.05


@dataclass(frozen=True)
class Past:
    """The training rows on which a forecast is based, with their weights.

    `slopes` and `curvatures` are the first and second derivatives of the loss with respect to the raw
    predictions, of shape (rows, outputs).
    """

    X: Array
    weight: Floats
    slopes: Floats
    curvatures: Floats


def time_inputs(model: Model) -> dict[int, Any]:
    """Return the columns that get a forecast, which are the dates and a numeric `time` column.

    Each key is the index of the column's first input among the model's curves. For a date, that is its trend.
    """
    found, place = {}, 0
    for column in model.schema.all_columns if model.curves else ():
        if isinstance(column, Date) or column.name == model.parameters.get("time"):
            found[place] = column
        place += 1 if column.is_coded else column.width
    return found


def continued(model: Model, past: Past, is_whole: bool) -> Model:
    """Return the model with a forecast for each of its date or time columns, described in `result["trends"]`.

    `is_whole` tells that the model was trained on all rows. Otherwise it was trained only up to the last time
    in `past`, and the forecast starts there.
    """
    trends = {}
    for j, column in time_inputs(model).items():
        if column.name in dict(model.parameters.get("bands") or ()) | dict(
            model.parameters.get("monotonic_cst") or ()
        ):
            # A banded or monotone column gets no forecast, because a forecast could violate the constraint.
            continue
        dated = _Dated(model, j, isinstance(column, Date))
        inputs = model.encoding.inputs(past.X)
        known = np.flatnonzero(~np.isnan(inputs[j]))
        if len(np.unique(inputs[j][known])) < 2 or len(dated.knots) < 2:
            continue
        known = known[np.argsort(inputs[j][known], kind="stable")]
        model, trends[column.name] = dated.continued(
            past, known, inputs[j][known].astype(np.float64), is_whole
        )
    return replace(model, result=model.result | {"trends": trends or None})


@dataclass(frozen=True)
class _Dated:
    """Computes the forecast for one time input of a model, which is input number `place` of its curves.

    If `is_date`, that input is a date's trend, and the next two inputs are the date's month and day.
    """

    model: Model
    place: int
    is_date: bool

    @property
    def curves(self) -> Curves:
        assert self.model.curves is not None
        return self.model.curves

    @property
    def knots(self) -> Floats:
        return np.asarray(self.curves.inputs[self.place].knots)

    def part(self, j: int, values: Floats) -> Floats:
        """Return what input j adds to the network's projections at each of `values`, as (values, layer rows)."""
        each, table = (
            self.curves.inputs[j],
            self.model.function.layer[:, slice(*self.curves.edges[j : j + 2])].T.copy(),
        )
        table[each.common] = 0
        level, share = each.locate(values)
        assert share is not None
        return (
            table[level] * (1 - share[:, None])
            + table[np.minimum(level + 1, len(table) - 1)] * share[:, None]
        )

    def calendar(self, times: Floats) -> Any:
        """Return what the month and the day of the month add to the projections at these times; 0 if not a date."""
        if not self.is_date:
            return np.zeros((len(times), 1))
        months = _months(times)
        return self.part(self.place + 1, months % 12 + 1.0) + self.part(
            self.place + 2, np.floor(times) - _first_days(months) + 1
        )

    def whole(self, times: Floats) -> Floats:
        """Return what the trend, the month and the day together add to the projections at these times."""
        return self.part(self.place, times) + self.calendar(times)

    def continued(self, past: Past, order: Any, times: Floats, is_whole: bool) -> tuple[Model, str]:
        """Return the model with this input's forecast, and a phrase that describes it, such as "keeps its slope".

        `order` holds the indices of the rows of `past` in order of time, and `times` holds their times.
        """
        function, count, rng = self.model.function, self.model.function.n_outputs, np.random.default_rng(0)
        recent = rng.integers(int((1 - RECENT_SHARE) * len(order)), len(order), BACKGROUND_ROWS)
        features = self.model.encoding(past.X[order[recent]])
        background = np.hstack(list(function.projections(features))).T - self.whole(times[recent])

        def predictions(parts: Floats) -> Floats:
            """Return the background rows' raw predictions in each period, of shape (periods, rows, outputs).

            `parts` is what the time adds to their projections, of shape (periods, background rows or 1, layer
            rows).
            """
            raw = function.of_projections((parts + background).reshape(-1, parts.shape[2]).T)
            return raw.reshape(len(parts), BACKGROUND_ROWS, count)

        def means(parts: Floats) -> Floats:
            """For each group of BACKGROUND_ROWS rows of `parts`, return the mean prediction and the mean of `parts`."""
            parts = parts.reshape(-1, BACKGROUND_ROWS, parts.shape[1])
            return np.hstack([predictions(parts).mean(axis=1), parts.mean(axis=1)])

        periods, by_calendar = self._periods(times)
        numbers, starts, sizes = np.unique(periods, return_index=True, return_counts=True)
        spaced = (rng.permutation(BACKGROUND_ROWS) + 0.5) / BACKGROUND_ROWS
        drawn = times[starts[:, None] + (spaced * sizes[:, None]).astype(np.intp)]
        values = means(self.whole(drawn.ravel()))
        slopes, curvatures = (
            each[order] * past.weight[order, None] for each in (past.slopes, past.curvatures)
        )
        slopes, noise, curvatures = (
            np.add.reduceat(each, starts) for each in (slopes, slopes**2, curvatures)
        )
        # One Newton step on the loss estimates how far the fit is off in each period (`missed`). The forecast
        # starts from the part of that error which noise does not explain (`real`), and forecasting rules are
        # scored against the whole error.
        missed = -slopes / (curvatures + curvatures.mean(axis=0) / 100 + 1e-300)
        real = np.maximum(1 - noise.sum(axis=0) / np.maximum(np.sum(slopes**2, axis=0), 1e-300), 0) * missed
        values[:, :count] += real
        within = _within_months(numbers, values) if by_calendar else np.zeros(values.shape[1])
        values -= (numbers[:, None] % 2 - 0.5) * within
        weight = np.maximum(curvatures.sum(axis=1), 1e-12)
        series = Series(drawn.mean(axis=1), values, weight, numbers // 2 if by_calendar else None)
        levels, observed = values[:, :count], values[:, :count] + missed - real
        ahead, sloped, seasonal = outlook(series, levels, observed)
        # The mean prediction hides groups that move in opposite directions, such as one shop that grows while
        # another shrinks. So the rules that forecast the projections are also scored on each background row's
        # difference from that mean.
        apart = predictions(values[:, None, count:])
        apart = (apart - apart.mean(axis=1, keepdims=True)).reshape(len(values), -1) / BACKGROUND_ROWS**0.5
        apart = _leading_columns(apart - apart.mean(axis=0))
        of_pairs, pair_slope, _ = outlook(series, np.hstack([levels, apart]), np.hstack([observed, apart]))
        ahead = ahead.with_columns(slice(count, None), of_pairs)

        kept = (
            len(self.knots) if is_whole else min(np.searchsorted(self.knots, times[-1]) + 1, len(self.knots))
        )
        last = self.knots[kept - 1]
        # The forecast begins just after the last date, but far enough for float32 to tell the two apart.
        step = min(4 * float(np.spacing(np.float32(abs(last)))), (last - self.knots[0]) / 1000)
        step = max(step, (last - self.knots[0]) * 1e-6)
        edges = self._edges(last + step, ahead)
        knots = np.column_stack([edges[:-1], edges[1:] - np.minimum(step, np.diff(edges) / 4)])
        # On each piece, the curve is the straight line through the forecast's means over the piece's two
        # halves.
        halves = knots[:, :1, None] + np.diff(knots)[..., None] * (np.arange(2)[:, None] + spaced) / 2
        flat, to_ends = halves.ravel(), np.array([[1.5, -0.5], [-0.5, 1.5]])
        wanted = ahead(flat, _months(flat) if by_calendar else None)
        if by_calendar:
            wanted += (flat - _first_days(_months(flat)) - HALF_MONTH)[:, None] / HALF_MONTH * within
        # Unlike GECO's network, product layers can give extreme values outside their training range. So the
        # forecast of their projections is clipped to the range of the past periods.
        of_stacks = slice(count + len(function.network.layer), None)
        wanted[:, of_stacks] = wanted[:, of_stacks].clip(
            values[:, of_stacks].min(axis=0), values[:, of_stacks].max(axis=0)
        )
        wanted, calendar = (each.reshape(*halves.shape, -1) for each in (wanted, self.calendar(flat)))
        middles = (wanted[..., count:] - calendar).mean(axis=2)
        reached = means(
            (middles[:, :, None] + calendar + np.zeros_like(wanted[..., count:])).reshape(len(flat), -1)
        )
        lacking = wanted[..., :count].mean(axis=2) - reached[:, :count].reshape(len(knots), 2, count)
        columns, lifts = ((to_ends @ each).reshape(knots.size, -1).T for each in (middles, lacking))
        return self._with_knots(kept, knots.ravel(), columns, lifts), _in_words(
            max(sloped, pair_slope), seasonal
        )

    def _periods(self, times: Floats) -> tuple[Any, bool]:
        """Return the index of the period in which each time lies, and whether the periods are half months."""
        if self.is_date and np.ptp(times) >= CALENDAR_DAYS:
            return 2 * _months(times) + (times - _first_days(_months(times)) >= 15), True
        return np.minimum((times - times[0]) / np.ptp(times) * PERIODS, PERIODS - 1).astype(np.intp), False

    def _edges(self, start: float, ahead: Outlook) -> Floats:
        """Return the times that divide the forecast into straight pieces: its start, its end, and the months'
        starts.
        """
        end = max(ahead.origin + ahead.horizon, start + ahead.horizon / 2)
        firsts: Any = (
            _first_days(_months(np.array([start])) + 1 + np.arange(MONTHS_AHEAD)) if self.is_date else []
        )
        return np.unique([start, end, *firsts])

    def _with_knots(self, kept: int, knots: Floats, columns: Floats, lifts: Floats) -> Model:
        """Return the model with the forecast's `knots` placed after the first `kept` knots of this input.

        `columns` are the new knots' weights in the layer, and `lifts` what they add directly to the outputs.
        Old knots after the first `kept` cannot be removed, because the features' centre includes them. They
        are moved into the narrow interval before the first new knot instead.
        """
        model, each, end = self.model, self.curves.inputs[self.place], self.curves.edges[self.place + 1] - 1
        squeezed = np.linspace(self.knots[kept - 1], knots[0], len(self.knots) - kept + 2)[1:-1]
        common = each.common + len(knots) * (each.common == len(self.knots))
        inputs = list(self.curves.inputs)
        inputs[self.place] = replace(
            each, knots=np.concatenate([self.knots[:kept], squeezed, knots]), common=common
        )
        places, function = [end] * len(knots), model.function
        function = function.with_features(
            np.insert(function.layer, places, columns, axis=1),
            np.insert(function.center, places, 0),
            np.insert(function.deviation, places, 0),
        ).with_added_linear_weights(slice(end, end + len(knots)), lifts)
        spread = model.spread and replace(
            model.spread, weights=np.insert(model.spread.weights, places, 0, axis=1)
        )
        return replace(
            model,
            support=model.support and model.support.with_levels(self.place, end, len(knots)),
            function=function,
            encoding=replace(model.encoding, curves=Curves(tuple(inputs))),
            spread=spread,
        )


def _leading_columns(values: Floats) -> Floats:
    """Project the rows on their first JUDGED_AXES principal axes, which roughly preserves their distances."""
    left, sizes, _ = np.linalg.svd(np.nan_to_num(values), full_matrices=False)
    return (left * sizes)[:, :JUDGED_AXES]


def _months(days: Floats) -> Any:
    """Convert days since 1970 to the number of whole months since January 1970."""
    return np.floor(days).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64)


def _first_days(months: Any) -> Floats:
    """Convert months since January 1970 to the first day of each month, in days since 1970."""
    return months.astype("M8[M]").astype("M8[D]").astype(np.float64)


def _within_months(halves: Any, values: Floats) -> Floats:
    """Estimate by how much `values` are higher in the second half of a month than in the first, net of any trend.

    `halves` numbers the half month of each row of `values`. The result is 0 if there are too few months to
    tell.
    """
    steps, follows = np.diff(values, axis=0), np.diff(halves) == 1
    within, across = (steps[follows & (halves[:-1] % 2 == half)] for half in (0, 1))
    if min(len(within), len(across)) < 3:
        return np.zeros(values.shape[1])
    return (np.median(within, axis=0) - np.median(across, axis=0)) / 2


def _in_words(sloped: float, seasonal: float) -> str:
    """Describe a forecast for the fit's summary, given the weights of its rules with a slope and with a season."""

    def kept(weight: float, what: str) -> list[str]:
        return [what if weight > 1 - 4 * SLIGHT else f"part of {what}"] * (weight > SLIGHT)

    return "keeps " + " and ".join(
        kept(sloped, "its slope") + kept(seasonal, "its yearly season") or ["its level"]
    )

"""Continuing a model's curve of time past its last training date.

A fit cannot tell a date's trend from its month, and shares an effect between them at will. Their sum is well defined,
so that sum is what is forecast. The result is stored as further knots of the trend, two for each coming month, whose
weights make up for whatever the month adds. So predictions, explanations and graphs treat later dates as any others.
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

# The effect of a time is the mean prediction of this many recent rows, moved to that time.
BACKGROUND_ROWS = 64
RECENT_SHARE = 0.2  # Those rows come from this latest share of the sample.
# A history of dates that lasts this many days is cut into half months. Any other is cut into this many periods.
CALENDAR_DAYS, PERIODS = 120, 24
MONTHS_AHEAD = 36  # This many months get knots of their own. A further piece covers a longer horizon.
HALF_MONTH = 15.2
JUDGED_AXES = 8  # The rules are judged on this many principal axes of the differences between the rows.
SLIGHT = 0.05  # A slope or a season with less weight than this is not worth naming.


@dataclass(frozen=True)
class Past:
    """Training rows. `slopes` and `curvatures` are the loss's derivatives in the raw predictions, (rows, outputs)."""

    X: Array
    weight: Floats
    slopes: Floats
    curvatures: Floats


def time_inputs(model: Model) -> dict[int, Any]:
    """By its place among the curves, the column of each date's trend, and that of a time column of numbers."""
    found, place = {}, 0
    for column in model.schema.all_columns if model.curves else ():
        if isinstance(column, Date) or column.name == model.parameters.get("time"):
            found[place] = column
        place += 1 if column.is_coded else column.width
    return found


def continued(model: Model, past: Past, is_whole: bool) -> Model:
    """The model with a forecast for each of its times. Unless `is_whole`, it was trained only up to the end of
    `past`."""
    trends = {}
    for j, column in time_inputs(model).items():
        if column.name in dict(model.parameters.get("bands") or ()) | dict(
            model.parameters.get("monotonic_cst") or ()
        ):
            continue  # A forecast could break what the user has asked of the curve.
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
    """A model's input number `place` is a time. If that `is_date`, the month and the day follow it."""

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
        """What input j adds to the projections, (values, layer rows)."""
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
        """What the month and its day add to the projections."""
        if not self.is_date:
            return np.zeros((len(times), 1))
        months = _months(times)
        return self.part(self.place + 1, months % 12 + 1.0) + self.part(
            self.place + 2, np.floor(times) - _first_days(months) + 1
        )

    def whole(self, times: Floats) -> Floats:
        return self.part(self.place, times) + self.calendar(times)

    def continued(self, past: Past, order: Any, times: Floats, is_whole: bool) -> tuple[Model, str]:
        """The rows of `past` in this `order` have these times. It also tells in words how the trend goes on."""
        function, count, rng = self.model.function, self.model.function.n_outputs, np.random.default_rng(0)
        recent = rng.integers(int((1 - RECENT_SHARE) * len(order)), len(order), BACKGROUND_ROWS)
        features = self.model.encoding(past.X[order[recent]])
        background = np.hstack(list(function.projections(features))).T - self.whole(times[recent])

        def predictions(parts: Floats) -> Floats:
            """`parts` is (periods, background rows or 1, layer rows), and the result (periods, rows, outputs)."""
            raw = function.of_projections((parts + background).reshape(-1, parts.shape[2]).T)
            return raw.reshape(len(parts), BACKGROUND_ROWS, count)

        def means(parts: Floats) -> Floats:
            """For each run of as many parts as there are background rows, the mean prediction and the mean part."""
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
        # One step of Newton's method shows what the fit has missed of each period's level. The forecast starts from as
        # much of that as chance does not explain, and is judged against all of it.
        missed = -slopes / (curvatures + curvatures.mean(axis=0) / 100 + 1e-300)
        real = np.maximum(1 - noise.sum(axis=0) / np.maximum(np.sum(slopes**2, axis=0), 1e-300), 0) * missed
        values[:, :count] += real
        within = _within_months(numbers, values) if by_calendar else np.zeros(values.shape[1])
        values -= (numbers[:, None] % 2 - 0.5) * within
        weight = np.maximum(curvatures.sum(axis=1), 1e-12)
        series = Series(drawn.mean(axis=1), values, weight, numbers // 2 if by_calendar else None)
        levels, observed = values[:, :count], values[:, :count] + missed - real
        ahead, sloped, seasonal = outlook(series, levels, observed)
        # One shop may grow while another shrinks, which the mean does not show. So the rules for the projections are
        # also judged on how far each row lies from that mean.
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
        # Each piece is a line through its two halves' means.
        halves = knots[:, :1, None] + np.diff(knots)[..., None] * (np.arange(2)[:, None] + spaced) / 2
        flat, to_ends = halves.ravel(), np.array([[1.5, -0.5], [-0.5, 1.5]])
        wanted = ahead(flat, _months(flat) if by_calendar else None)
        if by_calendar:
            wanted += (flat - _first_days(_months(flat)) - HALF_MONTH)[:, None] / HALF_MONTH * within
        # A stack is wild outside the range that it was trained on, where the network is not.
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
        """The number of each time's period, and whether those are half months."""
        if self.is_date and np.ptp(times) >= CALENDAR_DAYS:
            return 2 * _months(times) + (times - _first_days(_months(times)) >= 15), True
        return np.minimum((times - times[0]) / np.ptp(times) * PERIODS, PERIODS - 1).astype(np.intp), False

    def _edges(self, start: float, ahead: Outlook) -> Floats:
        """Those of the pieces, within each of which the forecast is straight."""
        end = max(ahead.origin + ahead.horizon, start + ahead.horizon / 2)
        firsts: Any = (
            _first_days(_months(np.array([start])) + 1 + np.arange(MONTHS_AHEAD)) if self.is_date else []
        )
        return np.unique([start, end, *firsts])

    def _with_knots(self, kept: int, knots: Floats, columns: Floats, lifts: Floats) -> Model:
        """The model with further knots after its first `kept`, which have these weights and add `lifts` to the outputs.

        The centre has a part of every earlier knot, so those after the kept ones stay, squeezed in before the new ones.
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
        ).with_lifts(slice(end, end + len(knots)), lifts)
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
    """The rows' coordinates along their few principal axes, which keep the distances between them."""
    left, sizes, _ = np.linalg.svd(np.nan_to_num(values), full_matrices=False)
    return (left * sizes)[:, :JUDGED_AXES]


def _months(days: Floats) -> Any:
    return np.floor(days).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64)


def _first_days(months: Any) -> Floats:
    return months.astype("M8[M]").astype("M8[D]").astype(np.float64)


def _within_months(halves: Any, values: Floats) -> Floats:
    """By how much the second half of a month lies above the first, apart from any trend."""
    steps, follows = np.diff(values, axis=0), np.diff(halves) == 1
    within, across = (steps[follows & (halves[:-1] % 2 == half)] for half in (0, 1))
    if min(len(within), len(across)) < 3:
        return np.zeros(values.shape[1])
    return (np.median(within, axis=0) - np.median(across, axis=0)) / 2


def _in_words(sloped: float, seasonal: float) -> str:
    def kept(weight: float, what: str) -> list[str]:
        return [what if weight > 1 - 4 * SLIGHT else f"part of {what}"] * (weight > SLIGHT)

    return "keeps " + " and ".join(
        kept(sloped, "its slope") + kept(seasonal, "its yearly season") or ["its level"]
    )

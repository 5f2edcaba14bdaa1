"""Forecasts a short time series of period means, by a mixture of simple rules that are weighted by backtests.

Each rule has a level, which is an exponentially weighted mean with a shorter or a longer half-life. It may
also have a linear trend and a yearly season. All columns of a series use the same mixture weights.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats

YEAR = 365.25
# The half-lives of the rules' exponentially weighted means, as fractions of the length of the history.
HALF_LIVES = (1 / 48, 1 / 16, 1 / 5, np.inf)
# Each rule is backtested from ORIGINS starting points in the later half of the history. From each, it
# forecasts ahead by the fraction BACKTEST_HORIZON of the history.
ORIGINS, BACKTEST_HORIZON = 8, 0.2
# A rule's weight in the mixture is proportional to exp(-SHARPNESS * (its squared error / the best rule's -
# 1)).
SHARPNESS = 4
# A backtest needs at least this many periods of history before its starting point.
FEWEST_PERIODS = 3
# The half-life, in years, of the weight that past years have in estimating the season and the yearly growth.
SEASON_YEARS = 3
# With only one year of history, a month-to-month change is unusual if it differs from the median change by
# more than UNUSUAL_STEP robust standard deviations. An unusual change within the first or last SEASON_MONTHS
# months is taken to be seasonal. One in between is taken for a lasting change of level, unless it is
# reversed.
SEASON_MONTHS, UNUSUAL_STEP = 3, 3


@dataclass(frozen=True)
class Series:
    """A time series of period means: `values` is (periods, columns), at increasing `times`, with a `weight`
    for each period.

    `months` numbers each period's calendar month consecutively from some January, so `months % 12` is the
    month of the year. It is None if the times are not days, or the periods do not follow the calendar.
    """

    times: Floats
    values: Floats
    weight: Floats
    months: Any = None

    def first(self, count: int) -> "Series":
        """The series cut to its first `count` periods."""
        months = None if self.months is None else self.months[:count]
        return Series(self.times[:count], self.values[:count], self.weight[:count], months)

    @property
    def has_a_year(self) -> bool:
        """Whether the series spans at least twelve calendar months, so that a season can be estimated."""
        return self.months is not None and self.months[-1] - self.months[0] >= 11

    def monthly(self) -> "Series":
        """The series with the periods of each calendar month merged into their weighted mean."""
        months, starts = np.unique(self.months, return_index=True)
        weight = np.add.reduceat(self.weight, starts)
        sums = np.add.reduceat(np.column_stack([self.times, self.values]) * self.weight[:, None], starts)
        return Series(sums[:, 0] / weight, sums[:, 1:] / weight[:, None], weight, months)


@dataclass(frozen=True)
class Outlook:
    """A forecast, which can be called with future times and their months.

    Its value at the time t is `level + slope * min(t - origin, horizon) + season[month]`. `season` has the
    shape (12, columns).
    """

    origin: float
    horizon: float
    level: Floats
    slope: Floats
    season: Floats

    def __call__(self, times: Floats, months: Any) -> Floats:
        ahead = np.minimum(times - self.origin, self.horizon)[:, None]
        return self.level + ahead * self.slope + (0 if months is None else self.season[months % 12])

    def with_columns(self, columns: slice, other: "Outlook") -> "Outlook":
        """A copy in which the `columns` are taken from `other`, another forecast of the same series."""
        is_taken = np.zeros(len(self.level), bool)
        is_taken[columns] = True
        fields = ("level", "slope", "season")
        return replace(
            self, **{name: np.where(is_taken, getattr(other, name), getattr(self, name)) for name in fields}
        )


def outlook(series: Series, judged: Floats, observed: Floats) -> tuple[Outlook, float, float]:
    """The forecast of `series` by the mixture of rules, the total weight of the rules with a trend, and that
    of the seasonal ones.

    The mixture weights come from backtests in which the rules are fitted to `judged` and compared with
    `observed`. Both have the shape (periods, any number of columns).
    """
    errors, on_seasons = _errors(replace(series, values=judged), observed)
    weights = np.array([_weights(each) for each in errors])
    seasonal = float(series.has_a_year)
    if series.has_a_year and on_seasons.any():
        seasonal = _weights(np.sum(weights * on_seasons, axis=1))[1]
    weights *= np.array([[1 - seasonal], [seasonal]])
    rules = [*_rules(series, False), *_rules(series, series.has_a_year)]
    level, slope, season = (
        np.tensordot(weights.ravel(), [getattr(rule, name) for rule in rules], 1)
        for name in ("level", "slope", "season")
    )
    return (
        Outlook(rules[0].origin, rules[0].horizon, level, slope, season),
        float(weights[:, 1::2].sum()),
        float(seasonal),
    )


def _weights(errors: Floats) -> Floats:
    """Mixture weights that sum to 1, from the rules' backtest errors.

    If all errors are 0, as when the history is too short for a backtest, the first rule gets all the weight.
    """
    if not errors.any():
        return np.eye(len(errors))[0]
    weights = np.exp(-SHARPNESS * (errors / max(errors.min(), 1e-12 * errors.max()) - 1))
    return weights / weights.sum()


def _errors(series: Series, observed: Floats) -> tuple[Floats, Floats]:
    """Backtests the rules, and returns two arrays of summed squared errors, each of shape (2, rules).

    Row 0 is for the rules without a season, and row 1 for those with one. The first array covers all forecast
    periods. The second covers only those whose calendar month a year earlier was in the rule's history.
    """
    count = len(series.times)
    errors, on_seasons = np.zeros((2, 2, 2 * len(HALF_LIVES)))
    origins = np.unique(np.linspace(max(count // 2, FEWEST_PERIODS), count - 1, ORIGINS).round().astype(int))
    for origin in origins if count > FEWEST_PERIODS else ():
        past, later = series.first(origin), slice(origin, origin + max(round(BACKTEST_HORIZON * count), 1))
        months: Any = None if series.months is None else series.months[later]
        has_seen = (
            np.isin(months, past.months + 12) if past.has_a_year else np.zeros(len(observed[later]), bool)
        )
        for family, seasonal in enumerate((False, past.has_a_year)):
            misses = (
                np.array([rule(series.times[later], months) for rule in _rules(past, seasonal)])
                - observed[later]
            )
            squares = np.sum(misses**2, axis=2) * series.weight[later]
            errors[family] += squares.sum(axis=1)
            on_seasons[family] += squares @ has_seen
    return errors, on_seasons


def _rules(series: Series, seasonal: bool) -> list[Outlook]:
    """The forecasts of all rules fitted to `series`: for each half-life, one without a trend and one with a trend."""
    origin, span = series.times[-1], np.ptp(series.times)
    season = np.zeros((12, series.values.shape[1]))
    if seasonal:
        series = series.monthly()
        slope = _yearly_growth(series) / YEAR
        values = series.values - (season := _season(series, slope))[series.months % 12]
    else:
        slope, values = _steady_slope(series), series.values
    rules, ages = [], origin - series.times
    for memory, own in itertools.product(HALF_LIVES, (0 * slope, slope)):
        weight = series.weight * 0.5 ** ((ages - ages[-1]) / (memory * (span or 1)))
        rules.append(
            Outlook(origin, 2 * span, np.average(values + ages[:, None] * own, 0, weight), own, season)
        )
    return rules


def _steady_slope(series: Series) -> Floats:
    """A robust trend: the median slope between periods that are a sixth of the history apart.

    A single jump does not move that median. An uneven rise may be part of a season, so the slope is
    multiplied by the fraction of the variance that it explains.
    """
    lag = max(len(series.times) // 6, 1)
    if len(series.times) <= FEWEST_PERIODS:
        return np.zeros(series.values.shape[1])
    rises, runs = (each[lag:] - each[:-lag] for each in (series.values, series.times[:, None]))
    slope = np.median(rises / runs, axis=0)
    left, whole = (np.var(series.values - own * series.times[:, None], axis=0) for own in (slope, 0))
    return slope * np.maximum(1 - left / np.maximum(whole, 1e-300), 0)


def _yearly_growth(monthly: Series) -> Floats:
    """The growth per year: the median change of a month from the same month a year earlier, with recent years
    weighted more.

    With only about one year of history, it is the change between the two ends, without the steps that look
    seasonal.
    """
    later = np.flatnonzero(np.isin(monthly.months, monthly.months + 12))
    if len(later) > 1:
        earlier = np.searchsorted(monthly.months, monthly.months[later] - 12)
        runs = (monthly.times[later] - monthly.times[earlier])[:, None] / YEAR
        weights = _recency(monthly.times[later])
        rises = (monthly.values[later] - monthly.values[earlier]) / runs
        middle: Callable[..., Floats] = np.quantile
        return middle(rises, 0.5, axis=0, weights=weights, method="inverted_cdf")
    runs = np.diff(monthly.times)[:, None]
    slopes = np.diff(monthly.values, axis=0) / runs
    usual = np.median(slopes, axis=0)
    is_unusual = np.abs(slopes - usual) > UNUSUAL_STEP * 1.48 * np.median(np.abs(slopes - usual), axis=0)
    is_unusual[SEASON_MONTHS:-SEASON_MONTHS] &= _is_undone(slopes - usual, is_unusual)
    return YEAR * np.sum(np.where(is_unusual, usual, slopes) * runs, axis=0) / runs.sum()


def _is_undone(steps: Floats, is_unusual: Any) -> Any:
    """For each column, whether its unusual steps nearly cancel, as the rise and the fall of a season do."""
    return np.abs(np.sum(steps * is_unusual, axis=0)) < np.sum(np.abs(steps) * is_unusual, axis=0) / 2


def _recency(times: Floats) -> Floats:
    """A weight for each time, which is 1 for the latest and halves every SEASON_YEARS years before it."""
    return 0.5 ** ((times[-1] - times) / YEAR / SEASON_YEARS)


def _season(monthly: Series, slope: Floats) -> Floats:
    """The seasonal effect of each calendar month, of shape (12, columns).

    It is the month's mean distance from a baseline that interpolates the yearly means, after the trend
    `slope` is removed. Only whole years are used, counted back from the end of the series.
    """
    years = (monthly.months[-1] - monthly.months) // 12
    is_whole = years < (monthly.months[-1] - monthly.months[0] + 1) // 12
    times, months = monthly.times[is_whole], monthly.months[is_whole] % 12
    flat = monthly.values[is_whole] - (times[:, None] - times[-1]) * slope
    _, starts, sizes = np.unique(-years[is_whole], return_index=True, return_counts=True)
    middles, means = np.add.reduceat(times, starts) / sizes, np.add.reduceat(flat, starts) / sizes[:, None]
    between = np.transpose([np.interp(times, middles, each) for each in np.eye(len(middles))])
    weights = (months == np.arange(12)[:, None]) * _recency(times)
    return weights @ (flat - between @ means) / np.maximum(weights.sum(axis=1), 1e-300)[:, None]

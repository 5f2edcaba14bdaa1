"""Forecasts of a short series of period means, from simple rules that are weighed by how they did on its latest part.

A rule has a level, which remembers the past for a shorter or a longer time, and may have a steady slope and a yearly
season. Every column of a series follows the same mixture of rules.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats

YEAR = 365.25
MEMORIES = (1 / 48, 1 / 16, 1 / 5, np.inf)  # A level's half-life is one of these shares of the history.
# The rules are tried from this many origins in the later half of the history, each for this share of it ahead.
ORIGINS, AHEAD = 8, 0.2
SHARPNESS = 4  # A rule's weight falls by this power of e if its squared error is twice the best rule's.
FEWEST_PERIODS = 3  # A rule is tried from no shorter a history.
SEASON_YEARS = 3  # A year's part in the season and in the slope halves after this many years.
# With one year of history, a step in its first or last so many months counts as seasonal if it is this many robust
# deviations larger than the other steps. A step that has lasted longer is a new level.
SEASON_MONTHS, UNUSUAL_STEP = 3, 3


@dataclass(frozen=True)
class Series:
    """`values` is (periods, columns). `times` rise. `months` counts each period's calendar month from any January on,
    and is None where the times are no days or the periods do not follow the calendar."""

    times: Floats
    values: Floats
    weight: Floats
    months: Any = None

    def first(self, count: int) -> "Series":
        months = None if self.months is None else self.months[:count]
        return Series(self.times[:count], self.values[:count], self.weight[:count], months)

    @property
    def has_a_year(self) -> bool:
        return self.months is not None and self.months[-1] - self.months[0] >= 11

    def monthly(self) -> "Series":
        months, starts = np.unique(self.months, return_index=True)
        weight = np.add.reduceat(self.weight, starts)
        sums = np.add.reduceat(np.column_stack([self.times, self.values]) * self.weight[:, None], starts)
        return Series(sums[:, 0] / weight, sums[:, 1:] / weight[:, None], weight, months)


@dataclass(frozen=True)
class Outlook:
    """The forecast is `level` at the time `origin`, plus `slope` for each later unit of time up to `horizon`, plus the
    month's row of `season`, which is (12, columns)."""

    origin: float
    horizon: float
    level: Floats
    slope: Floats
    season: Floats

    def __call__(self, times: Floats, months: Any) -> Floats:
        ahead = np.minimum(times - self.origin, self.horizon)[:, None]
        return self.level + ahead * self.slope + (0 if months is None else self.season[months % 12])

    def with_columns(self, columns: slice, other: "Outlook") -> "Outlook":
        """With those `columns` of another outlook of the same series."""
        is_taken = np.zeros(len(self.level), bool)
        is_taken[columns] = True
        fields = ("level", "slope", "season")
        return replace(
            self, **{name: np.where(is_taken, getattr(other, name), getattr(self, name)) for name in fields}
        )


def outlook(series: Series, judged: Floats, observed: Floats) -> tuple[Outlook, float, float]:
    """The mixture of rules, and the weights of those with a slope and of those with a season.

    The rules are weighed by how well they forecast the values `observed` from the values `judged`, which are both
    (periods, any number of columns).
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
    """Without any evidence, which a very short history gives, the first rule has all the weight."""
    if not errors.any():
        return np.eye(len(errors))[0]
    weights = np.exp(-SHARPNESS * (errors / max(errors.min(), 1e-12 * errors.max()) - 1))
    return weights / weights.sum()


def _errors(series: Series, observed: Floats) -> tuple[Floats, Floats]:
    """For the rules without and with a season, the squared errors on all later periods, and on those alone whose
    calendar month the rule had seen a year before."""
    count = len(series.times)
    errors, on_seasons = np.zeros((2, 2, 2 * len(MEMORIES)))
    origins = np.unique(np.linspace(max(count // 2, FEWEST_PERIODS), count - 1, ORIGINS).round().astype(int))
    for origin in origins if count > FEWEST_PERIODS else ():
        past, later = series.first(origin), slice(origin, origin + max(round(AHEAD * count), 1))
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
    """For each memory, the rule without a slope and the rule with one."""
    origin, span = series.times[-1], np.ptp(series.times)
    season = np.zeros((12, series.values.shape[1]))
    if seasonal:
        series = series.monthly()
        slope = _yearly_growth(series) / YEAR
        values = series.values - (season := _season(series, slope))[series.months % 12]
    else:
        slope, values = _steady_slope(series), series.values
    rules, ages = [], origin - series.times
    for memory, own in itertools.product(MEMORIES, (0 * slope, slope)):
        weight = series.weight * 0.5 ** ((ages - ages[-1]) / (memory * (span or 1)))
        rules.append(
            Outlook(origin, 2 * span, np.average(values + ages[:, None] * own, 0, weight), own, season)
        )
    return rules


def _steady_slope(series: Series) -> Floats:
    """The median slope between periods that are a sixth of the history apart, which no single step moves.

    A rise that is not steady may be a part of a season, so the slope counts by the share of the variance that it
    explains.
    """
    lag = max(len(series.times) // 6, 1)
    if len(series.times) <= FEWEST_PERIODS:
        return np.zeros(series.values.shape[1])
    rises, runs = (each[lag:] - each[:-lag] for each in (series.values, series.times[:, None]))
    slope = np.median(rises / runs, axis=0)
    left, whole = (np.var(series.values - own * series.times[:, None], axis=0) for own in (slope, 0))
    return slope * np.maximum(1 - left / np.maximum(whole, 1e-300), 0)


def _yearly_growth(monthly: Series) -> Floats:
    """The median change from one year to the next. One year alone has only the change between its two ends."""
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
    return 0.5 ** ((times[-1] - times) / YEAR / SEASON_YEARS)


def _season(monthly: Series, slope: Floats) -> Floats:
    """Each calendar month's mean distance from a line through the means of the whole years before the end."""
    years = (monthly.months[-1] - monthly.months) // 12
    is_whole = years < (monthly.months[-1] - monthly.months[0] + 1) // 12
    times, months = monthly.times[is_whole], monthly.months[is_whole] % 12
    flat = monthly.values[is_whole] - (times[:, None] - times[-1]) * slope
    _, starts, sizes = np.unique(-years[is_whole], return_index=True, return_counts=True)
    middles, means = np.add.reduceat(times, starts) / sizes, np.add.reduceat(flat, starts) / sizes[:, None]
    between = np.transpose([np.interp(times, middles, each) for each in np.eye(len(middles))])
    weights = (months == np.arange(12)[:, None]) * _recency(times)
    return weights @ (flat - between @ means) / np.maximum(weights.sum(axis=1), 1e-300)[:, None]

"""Models in production: later rows, retraining, intervals and drift. FOLDER holds the tables as Parquet files."""

import time
from functools import partial

import click
import numpy as np
import pandas as pd
from data import dated
from data.frames import Rows, quarter_splits, tasks_in
from harness.measuring import (
    on_each_core,
    only_option,
    print_headings,
    print_row,
    script,
    timed,
    tuning_option,
)
from methods import tables

MONTHS = 6
COVERAGE = 0.9
main = script(__doc__)


def as_rows(table):
    task = "binary" if table["target"].dtype == bool else "regression"
    return Rows(table.drop(columns="target"), table["target"], task)


def with_calendar(table):
    """The table with its date replaced by the parts that dpoly makes of a date."""
    date = table["date"].dt
    parts = {
        "trend": (table["date"] - pd.Timestamp("1970-01-01")) / pd.Timedelta("1D"),
        "month": date.month,
        "day": date.day,
        "weekday": date.day_of_week,
        "hour": date.hour + date.minute / 60,
    }
    return pd.DataFrame({**parts, **table.drop(columns="date")})


def lightgbm_on_later(early, late):
    model = tables.lightgbm(as_rows(with_calendar(early)), threads=1)
    return f"{as_rows(with_calendar(late)).error(model):.4g}"


def dpoly_on_later(early, late, **options):
    """The error on the later rows, followed in brackets by the error of the fit's own validation."""
    model = tables.dpoly(rows := as_rows(early), **options)
    validated = 1 - model.validation_["auc"] if rows.classifies else model.validation_["rmse"]
    return f"{as_rows(late).error(model):.4g} ({validated:.4g})"


LATER_METHODS = {
    "LightGBM": lightgbm_on_later,
    "dpoly": dpoly_on_later,
    "dpoly with time": partial(dpoly_on_later, time="date"),
}


def later_row(folder, name, methods, tuning):
    early, late = dated.by_time(dated.read(folder, name))
    if tuning:
        early, late = dated.by_time(early)
    return name, *(LATER_METHODS[method](early, late) for method in methods)


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(dated.TABLES)))
@only_option(LATER_METHODS)
@tuning_option
def later(folder, names, methods, tuning):
    """Train on the earlier rows of each dated table, and print the error on its latest fifth."""
    print_headings("table", *methods)
    for row in on_each_core(later_row, [(folder, name, methods, tuning) for name in names or dated.TABLES]):
        print_row(*row)


def monthly_row(folder, name, tuning):
    table = dated.read(folder, name)
    month, figures = table["date"].dt.to_period("M"), []
    first, *months = month.unique()[-MONTHS - 1 - 2 * tuning :][: MONTHS + 1]
    warm = tables.dpoly(as_rows(table[month < first]), warm_start=True)
    for each in months:
        rows, test = as_rows(table[month < each]), as_rows(table[month == each])
        fits = partial(tables.dpoly, rows), partial(warm.fit, rows.X, rows.y)
        fitted = [timed(fit, clock=time.process_time) for fit in fits]
        figures.append([(test.error(model), seconds) for model, seconds in fitted])
    return name, *(f"{error:.4g} ({seconds:.1f})" for error, seconds in np.mean(figures, axis=0))


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(dated.TABLES)))
@tuning_option
def monthly(folder, names, tuning):
    """Train on all rows before each of six months, test on that month, and print the mean error and seconds."""
    print_headings("table", "fresh fits", "warm starts")
    for row in on_each_core(monthly_row, [(folder, name, tuning) for name in names or dated.MONTHLY]):
        print_row(*row)


def corrected_quantiles(rows, new):
    """LightGBM's two quantiles, moved apart by their errors on a fifth of the rows (Romano and others, 2019)."""
    (training, held), tail = rows.split(0), (1 - COVERAGE) / 2
    low, high = (
        tables.lightgbm(training, threads=1, objective="quantile", alpha=q) for q in (tail, 1 - tail)
    )
    misses = np.maximum(low.predict(held.X) - held.y, held.y - high.predict(held.X))
    margin = np.quantile(misses, COVERAGE * (1 + 1 / len(misses)), method="higher")
    return np.column_stack([low.predict(new) - margin, high.predict(new) + margin])


INTERVAL_METHODS = {
    "dpoly": lambda rows, new: tables.dpoly(rows).predict_interval(new, COVERAGE),
    "LightGBM": corrected_quantiles,
}


def intervals_row(folder, name, methods, tuning):
    splits, cells = quarter_splits(folder, name, tuning), []
    truth = np.concatenate([test.y for _, test in splits])
    for method in methods:
        lower, upper = np.vstack([INTERVAL_METHODS[method](training, test.X) for training, test in splits]).T
        cells.append(f"{np.mean((lower <= truth) & (truth <= upper)):.1%}, {np.mean(upper - lower):.4g}")
    return name, *cells


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1)
@only_option(INTERVAL_METHODS)
@tuning_option
def intervals(folder, names, methods, tuning):
    """Print the coverage and the mean width of 90% intervals, on each table whose task is regression."""
    names = names or [name for name, task in tasks_in(folder).items() if task == "regression"]
    print_headings("table", *methods)
    for row in on_each_core(intervals_row, [(folder, name, methods, tuning) for name in names]):
        print_row(*row)


def drift_row(folder, name):
    training, test = quarter_splits(folder, name, tuning=False)[0]
    found = tables.dpoly(training, n_neurons=0, curves=True).drift(test.X)
    return name, int(found["moved"].sum()), f"{found['psi'].max():.3f}"


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1)
def drift(folder, names):
    """Count the false alarms of drift, which are the columns named on a random test split."""
    print_headings("table", "columns named", "highest PSI")
    for row in on_each_core(drift_row, [(folder, name) for name in names or tasks_in(folder).index]):
        print_row(*row)


if __name__ == "__main__":
    main()

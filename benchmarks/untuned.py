"""dpoly with no options beside boosted trees, on a folder of tables. Each fit has one thread."""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
from data.frames import quarter_splits, tasks_in
from harness.measuring import on_each_core, only_option, print_headings, print_row, script, tuning_option
from harness.pictures import colours, new_picture
from matplotlib.ticker import LogLocator
from methods import tables

METHODS = {
    "dpoly": tables.dpoly,
    "dpoly, layers=0": partial(tables.dpoly, layers=0),
    "CatBoost": partial(tables.catboost, threads=1),
    "LightGBM": partial(tables.lightgbm, threads=1),
    "tuned LightGBM": partial(tables.tuned_lightgbm, threads=1),
    "XGBoost": partial(tables.xgboost, threads=1),
}
main = script(__doc__)


def measure(folder, name, method, tuning, seed):
    """The mean error over a table's splits, and the mean processor seconds of a fit and its predictions."""
    figures = []
    for training, test in quarter_splits(folder, name, tuning):
        start = time.process_time()
        figures.append((test.error(METHODS[method](training, seed)), time.process_time() - start))
    return name, method, *np.mean(figures, axis=0)


def geometric_mean(values):
    return np.exp(np.log(values).mean())


def errors_and_seconds(results):
    """Two frames with a row for each table, and a column for each method that has run on all of those tables."""
    frames = (results[column].unstack().dropna(axis=1) for column in ("error", "seconds"))
    return [frame[[method for method in METHODS if method in frame]] for frame in frames]


def report(results, names):
    errors, seconds = errors_and_seconds(results.loc[list(names)])
    print_headings("table", *errors)
    for name in names:
        print_row(name, *(f"{errors.at[name, m]:.4g} ({seconds.at[name, m]:.1f})" for m in errors))
    if "CatBoost" in errors:
        ratios, times = (frame.div(frame["CatBoost"], axis=0) for frame in (errors, seconds))
        print_row("error over CatBoost's, geometric mean", *geometric_mean(ratios).map("{:.3f}".format))
        print_row("tables with a lower error than CatBoost's", *(ratios < 1).sum())
        print_row("tables with over 1.1 times its error", *(ratios > 1.1).sum())
        print_row("time over CatBoost's, median", *times.median().map("{:.2f}".format))


@main.command()
@click.argument("folder")
@click.argument("results", type=Path)
@click.argument("names", nargs=-1)
@only_option(METHODS)
@tuning_option
@click.option("--seed", default=0)
def compare(folder, results, names, methods, tuning, seed):
    """Fit the tables NAMES of FOLDER, or all of them. The CSV file RESULTS keeps the figures of earlier runs."""
    names = names or tasks_in(folder).index
    found = on_each_core(measure, [(folder, name, m, tuning, seed) for name in names for m in methods])
    found = pd.DataFrame(found, columns=["table", "method", "error", "seconds"]).set_index(
        ["table", "method"]
    )
    if results.exists():
        found = found.combine_first(pd.read_csv(results, index_col=["table", "method"]))
    found.to_csv(results)
    report(found, names)


@main.command()
@click.argument("output")
@click.option("--panel", "panels", type=(str, str), multiple=True, required=True, metavar="TITLE RESULTS")
def picture(output, panels):
    """Draw error against time, with a panel for each file of results, which must include CatBoost's."""
    figure, all_axes = new_picture(len(panels))
    for axes, (title, results) in zip(all_axes, panels, strict=True):
        errors, seconds = errors_and_seconds(pd.read_csv(results, index_col=["table", "method"]))
        x, y = geometric_mean(seconds), geometric_mean(errors.div(errors["CatBoost"], axis=0))
        for method, colour in colours(errors).items():
            axes.plot(x[method], y[method], "o", color=colour, ms=12 if method == "dpoly" else 8)
            # dpoly's labels go to the left of their points and the peers' to the right, so that they do not overlap.
            side = {"xytext": (-10, 0), "ha": "right"} if "dpoly" in method else {"xytext": (8, 0)}
            style = {"color": colour, "weight": "bold" if method == "dpoly" else None, "va": "center"}
            axes.annotate(method, (x[method], y[method]), textcoords="offset points", **side, **style)
        axes.set(title=title, xlabel="seconds on one core (geometric mean)")
        axes.set_xlim(x.min() / 1.5, x.max() * 5)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    all_axes[0].set_ylabel("test error over CatBoost's (geometric mean)")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main()

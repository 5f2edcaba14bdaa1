"""dpoly beside boosted trees on millions of generated rows, with every core.

FOLDER holds the tables as Parquet files. ROWS is a number such as 2e6. Stores are written under SCRATCH, and removed.
"""

from functools import partial
from unittest import mock

import click
import dask.array as da
import numpy as np
import pandas as pd
from click.testing import CliRunner
from data.frames import Rows, read
from data.scale_table import NOISE, ScaleTable
from harness.measuring import only_option, print_headings, print_row, scratch_argument, script, timed
from harness.pictures import draw_curves, new_picture
from harness.running import command, train_with_peaks, two_workers
from methods import many_rows
from sklearn.metrics import root_mean_squared_error

from dpoly import cli, load

WARM_UP_ROWS = 70_000
METHODS = {
    "dpoly": many_rows.dpoly,
    "LightGBM": many_rows.lightgbm,
    "LightGBM, 500 trees": partial(many_rows.lightgbm, n_estimators=500, num_leaves=127),
    "CatBoost": many_rows.catboost,
    "XGBoost on dask": many_rows.xgboost_on_dask,
}
# When dpoly and one of these peers both run, dpoly runs again with this fraction of the peer's time as `max_seconds`.
TIME_FRACTIONS = {"LightGBM": 0.2, "LightGBM, 500 trees": 1}
# The options of `dpoly train` for each method of the command `cluster`.
CLUSTER_OPTIONS = {"dpoly in process": None, "dpoly": [], "dpoly, 16 shares": ["--shares", 16]}
main = script(__doc__)


@main.command()
@click.argument("folder")
@click.argument("rows", type=float)
@only_option(METHODS)
@click.option("--picture", help="Draw the error against time in this file.")
def race(folder, rows, methods, picture):
    """Train from arrays in memory. dpoly is first run on a few rows, so that its time excludes loading Numba."""
    table, curves = ScaleTable(folder), {}
    (X, y), test = table.arrays(int(rows)), table.test_rows()
    if "dpoly" in methods:
        many_rows.dpoly(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS], test)

    def run(name, method):
        curve = method(X, y, test)
        print_row(name, f"{curve[-1][1]:.4f}", f"{curve[-1][0]:.1f}")
        return curve

    print_headings("method", "RMSE", "seconds")
    for name in methods:
        curves[name] = run(name, METHODS[name])
        if name in TIME_FRACTIONS and "dpoly" in methods:
            limit = curves[name][-1][0] * TIME_FRACTIONS[name]
            limited = run(f"dpoly, max_seconds={limit:.1f}", partial(many_rows.dpoly, max_seconds=limit))
            curves.setdefault("dpoly, with max_seconds", []).extend(limited)
    if picture:
        figure, (axes,) = new_picture()
        axes.axhline(NOISE, color="grey", ls=":", label="the lowest possible error")
        draw_curves(axes, curves)
        axes.set(ylim=(0.19, 0.34), ylabel="test RMSE", title=f"{rows:,.0f} rows")
        figure.savefig(picture, dpi=110)


def stored_model_error(model, test):
    return f"{root_mean_squared_error(test[1], load(model).predict(test[0])):.4f}"


@main.command()
@click.argument("folder")
@scratch_argument
@click.argument("rows", type=float)
@only_option([*CLUSTER_OPTIONS, "XGBoost"])
def cluster(folder, scratch, rows, methods):
    """Train from a store on two workers that are already running. Reading the store is timed."""
    table, model = ScaleTable(folder), f"{scratch}/model"
    store, test = table.write(f"{scratch}/table", int(rows)), table.test_rows()
    print_headings("method", "RMSE", "seconds", "rounds")
    with two_workers() as backend:
        for method in methods:
            if method == "XGBoost":
                X, y = (da.from_zarr(store, name) for name in "Xy")
                ((seconds, error),) = many_rows.xgboost_on(backend.client, X, y, test)
                print_row(method, f"{error:.4f}", f"{seconds:.1f}", "")
                continue
            options, address = CLUSTER_OPTIONS[method], backend.client.scheduler.address
            options = ["--workers", 0] if options is None else ["--scheduler", address, *options]
            fit = command("train", store, "-o", model, "--overwrite", *options)
            print_row(method, stored_model_error(model, test), f"{fit['fit_seconds']:.1f}", fit["rounds"])


@main.command()
@click.argument("folder")
@scratch_argument
@click.argument("rows", type=float)
def streamed(folder, scratch, rows):
    """Train on two workers of 3 GB, and print their peak memory."""
    table, model = ScaleTable(folder), f"{scratch}/model"
    store, seconds = timed(table.write, f"{scratch}/table", int(rows))
    print(f"Writing the store took {seconds:.0f} s.", flush=True)
    with two_workers(memory_limit="3GB") as backend:
        fit, worker, driver = train_with_peaks(backend.client, store, "-o", model)
    print_headings("RMSE", "seconds", "rounds", "worker's MB", "driver's MB")
    peaks = f"{worker / 1e6:,.0f}", f"{driver / 1e6:,.0f}"
    print_row(stored_model_error(model, table.test_rows()), round(fit["fit_seconds"]), fit["rounds"], *peaks)


@main.command()
@click.argument("folder")
@scratch_argument
def orders(folder, scratch):
    """Train on three data sets in a random order with two seeds, and sorted, both in memory and streamed."""
    table = ScaleTable(folder)
    generated = [
        Rows(pd.DataFrame(X).add_prefix("c"), pd.Series(y), "regression")
        for X, y in (table.arrays(1_200_000), table.test_rows())
    ]
    flights, claims = (read(folder, name).split(0) for name in ("flights", "claims"))
    file, model = f"{scratch}/rows.parquet", f"{scratch}/model"
    print_headings("data", "sorted by", "error", "shuffled", "another seed", "sorted", "sorted and streamed")
    for name, (training, test), key in (
        ("the generated table", generated, "y"),
        ("flights", flights, "y"),
        ("claims", claims, "DrivAge"),
    ):
        rows = training.X.assign(y=training.y, weight=1.0 if training.weight is None else training.weight)
        options = ["--target", "y", "--weight", "weight", *["--loss", "poisson"] * (test.task == "poisson")]
        in_order, errors = rows.iloc[np.argsort(rows[key].to_numpy(), kind="stable")], []
        for frame, seed, kept in ((rows, 0, 0.7), (rows, 1, 0.7), (in_order, 0, 0.7), (in_order, 0, 0)):
            frame.to_parquet(file, index=False)
            line = [
                "train",
                file,
                "-o",
                model,
                "--overwrite",
                "--workers",
                "0",
                "--seed",
                str(seed),
                *options,
            ]
            # The rows are streamed when the fraction of memory that may hold them is 0.
            with mock.patch("dpoly.engine.memory.KEEP_BELOW", kept):
                CliRunner().invoke(cli.main, line, catch_exceptions=False)
            errors.append(f"{test.error(load(model)):.4g}")
        print_row(name, key, test.error_name, *errors)


if __name__ == "__main__":
    main()

"""Many rows: dpoly beside boosted trees, on the table of `scale_table.py`. FOLDER has tables/protein.parquet.

python benchmarks/scale.py race FOLDER RESULTS ROWS [METHOD...]   # error against seconds, as a table and a picture
python benchmarks/scale.py cluster FOLDER SCRATCH ROWS            # from a store, on two workers and in 16 shares
python benchmarks/scale.py streamed FOLDER SCRATCH ROWS           # on two workers of 3 GB, with their peak memory
python benchmarks/scale.py orders FOLDER SCRATCH                  # sorted copies of three data sets

Every method has all cores. Each is first run on a few rows, so that no time includes loading a library.
"""

import os
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask.array as da
import data
import lightgbm
import matplotlib.pyplot as plt
import memory
import numpy as np
import pandas as pd
import tables
import xgboost.collective
import xgboost.dask
from catboost import CatBoostRegressor
from click.testing import CliRunner
from scale_table import NOISE, ScaleTable
from sklearn.metrics import root_mean_squared_error

from dpoly import GECORegressor, load
from dpoly.cli import main
from dpoly.engine.connect import Where, connect

WARM_UP_ROWS = 70_000
TREES = {"LightGBM": {}, "LightGBM, 500 trees": {"n_estimators": 500, "num_leaves": 127}}
PEERS = [*TREES, "CatBoost", "XGBoost on dask"]


@contextmanager
def two_workers(**options):
    with (
        connect(Where(workers=2, dashboard_address="127.0.0.1:0", **options)) as backend,
        backend.client.as_current(),
    ):
        yield backend


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


class Marks(list):
    """A callback of LightGBM and of CatBoost, which notes the time after each tree."""

    def __init__(self):
        self.start = time.perf_counter()

    def __call__(self, _):
        self.append(time.perf_counter() - self.start)

    def __hash__(self):
        return id(self)

    def after_iteration(self, info):
        self(info)
        return True

    def curve(self, predict, y):
        counts = np.unique(np.geomspace(len(self) / 10, len(self), 6).round().astype(int))
        return [(self[n - 1], root_mean_squared_error(y, predict(int(n)))) for n in counts]


def xgboost_on(client, X, y, test):
    """With its defaults, on dask arrays. Reading them is timed."""
    model = xgboost.dask.DaskXGBRegressor(coll_cfg=xgboost.collective.Config(tracker_host_ip="127.0.0.1"))
    start, model.client = time.perf_counter(), client
    # Each worker must get half of the rows, or one would do most of the work.
    half, workers = -(-len(y) // 2), list(client.nthreads())
    X, y = (
        da.concatenate(
            [
                client.persist(each[i * half : (i + 1) * half].rechunk(-1), workers=[workers[i]])
                for i in range(2)
            ]
        )
        for each in (X, y)
    )
    seconds = model.fit(X, y) and time.perf_counter() - start
    return seconds, root_mean_squared_error(test[1], model.get_booster().inplace_predict(test[0]))


def peer(name, X, y, test):
    """(seconds, test RMSE) as it trains."""
    if name == "XGBoost on dask":
        with two_workers() as backend:
            return [xgboost_on(backend.client, da.from_array(X), da.from_array(y), test)]
    marks = Marks()
    if name == "CatBoost":
        model = CatBoostRegressor(verbose=0, allow_writing_files=False).fit(X, y, callbacks=[marks])
        return marks.curve(lambda n: model.predict(test[0], ntree_end=n), test[1])
    model = lightgbm.LGBMRegressor(verbose=-1, **TREES[name]).fit(X, y, callbacks=[marks])
    return marks.curve(lambda n: model.predict(test[0], num_iteration=n), test[1])


def dpoly(X, y, test, **options):
    model, seconds = timed(GECORegressor(**options).fit, X, y)
    return seconds, root_mean_squared_error(test[1], model.predict(test[0]))


def race(folder, results, rows, *only):
    """dpoly runs with its defaults, and with a fifth of LightGBM's time and all that of the 500 trees."""
    table, rows, curves = ScaleTable(folder), int(float(rows)), {}
    (X, y), test = table.arrays(rows), table.test_rows()
    dpoly(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS], test)
    peer("LightGBM", X[:WARM_UP_ROWS], y[:WARM_UP_ROWS], test)

    def note(name, curve):
        curves[name] = curve
        print(f"| {name} | {curve[-1][1]:.4f} | {curve[-1][0]:.1f} |", flush=True)

    note("dpoly", [dpoly(X, y, test)])
    for name in only or PEERS:
        note(name, peer(name, X, y, test))
        if name in TREES:
            limit = curves[name][-1][0] / (5 if name == "LightGBM" else 1)
            note(f"dpoly, max_seconds={limit:.1f}", [dpoly(X, y, test, max_seconds=limit)])

    _, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    ours = sorted(curve[0] for name, curve in curves.items() if "dpoly" in name)
    axes.plot(*np.transpose(ours), "o-", lw=2.5, label="dpoly, with and without max_seconds")
    axes.annotate("no options", curves["dpoly"][0], (6, 6), textcoords="offset points", fontsize=9)
    for name in (name for name in curves if "dpoly" not in name):
        axes.plot(*np.transpose(curves[name]), "o-", lw=1.2, ms=3 if curves[name][1:] else 7, label=name)
    axes.axhline(NOISE, color="grey", ls=":", label="the noise")
    axes.set(xscale="log", ylim=(0.19, 0.34), xlabel="seconds", ylabel="test RMSE", title=f"{rows:,} rows")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(fontsize=9)
    plt.savefig(Path(results) / f"scale-{rows}.png", dpi=110)


def trained(store, test, *options):
    fit = data.command("train", store, "-o", model := f"{store}.model", "--overwrite", *options)
    error = root_mean_squared_error(test[1], load(model).predict(test[0]))
    return f"{error:.4f} | {fit['fit_seconds']:.1f} | {fit['rounds']} | {fit['shares']}"


def cluster(folder, scratch, rows):
    """The seconds are those of the fit, from opening the store on. The workers are running by then."""
    table = ScaleTable(folder)
    store, test = table.write(f"{scratch}/table", int(float(rows))), table.test_rows()
    print("| method | RMSE | seconds | rounds | shares |")
    print(f"| dpoly in process | {trained(store, test, '--workers', 0)} |", flush=True)
    with two_workers() as backend:
        there = "--scheduler", backend.client.scheduler.address
        print(f"| dpoly on two workers | {trained(store, test, *there)} |", flush=True)
        print(f"| the same, --shares 16 | {trained(store, test, *there, '--shares', 16)} |", flush=True)
        seconds, error = xgboost_on(backend.client, *(da.from_zarr(store, name) for name in "Xy"), test)
        print(f"| XGBoost on those workers | {error:.4f} | {seconds:.1f} | | |")


def streamed(folder, scratch, rows):
    table = ScaleTable(folder)
    store, seconds = timed(table.write, f"{scratch}/table", int(float(rows)))
    print(f"Writing the store took {seconds:.0f} s.", flush=True)
    with two_workers(memory_limit="3GB") as backend:
        client, before = backend.client, backend.client.run(os.getpid)
        command = "train", store, "-o", (model := f"{store}.model"), "--scheduler", client.scheduler.address
        fit, driver = data.measured(*command)
        assert client.run(os.getpid) == before, "A worker was restarted."
        peak = max(client.run(memory.peak).values())
    X, y = table.test_rows()
    print(
        f"RMSE {root_mean_squared_error(y, load(model).predict(X)):.4f}, with peaks of {peak / 1e6:,.0f} MB"
    )
    print(f"in a worker and {driver / 1e6:,.0f} MB in the driver; {fit}")


def orders(folder, scratch):
    """Each data set is trained on in a random order with two seeds, and sorted, in memory and streaming."""
    X, y = (table := ScaleTable(folder)).arrays(1_200_000)
    frames = [
        tables.Rows(pd.DataFrame(X).add_prefix("c"), pd.Series(y), None)
        for X, y in ((X, y), table.test_rows())
    ]
    flights, claims = (tables.read(folder, name).split(0) for name in ("flights", "claims"))
    print("| data, sorted by | shuffled | another seed | sorted | sorted and streamed |")
    for name, (training, test), metric, key in (
        ("the scale table, its target", frames, "R²", frames[0].y),
        ("flights, their class", flights, "AUC", flights[0].y),
        ("claims, the driver's age", claims, "deviance", claims[0].X["DrivAge"]),
    ):
        rows = training.X.assign(y=training.y, weight=1.0 if training.weight is None else training.weight)
        options = ["--target", "y", "--weight", "weight", *["--loss", "poisson"] * (metric == "deviance")]
        in_order, scores = rows.iloc[np.argsort(key.to_numpy(), kind="stable")], []
        for frame, seed, kept in ((rows, 0, 0.7), (rows, 1, 0.7), (in_order, 0, 0.7), (in_order, 0, 0)):
            frame.to_parquet(file := f"{scratch}/rows.parquet", index=False)
            command = [
                file,
                "-o",
                f"{scratch}/model",
                "--overwrite",
                "--workers",
                0,
                "--seed",
                seed,
                *options,
            ]
            with mock.patch("dpoly.engine.memory.KEEP_BELOW", kept):
                CliRunner().invoke(main, ["train", *map(str, command)], catch_exceptions=False)
            scores.append(f"{tables.score(load(f'{scratch}/model'), test, metric):.4f}")
        print("", f"{name} ({metric})", *scores, "", sep=" | ", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    command, folder, place, *others = sys.argv[1:]
    if command == "race":
        race(folder, place, *others)
    else:
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            {"cluster": cluster, "streamed": streamed, "orders": orders}[command](folder, scratch, *others)

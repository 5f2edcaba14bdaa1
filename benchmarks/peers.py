"""The peers. Each takes a split, a seed and settings, and returns (seconds, test error) as it trains.

Testing is never timed. A grid is tried on validation rows, and its best entry is what gets timed.
"""

import itertools
import time
import warnings
from functools import partial

import adamw
import dask.array as da
import lightgbm
import numpy as np
import xgboost
import xgboost.collective
import xgboost.dask
from sklearn.neural_network import MLPClassifier

TREES = 100


def grid(**values):
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def mlp(split, seed, units, epochs=8, **settings):
    scale = np.float32(255 if split.X.dtype == np.uint8 else 1)
    start, model = time.perf_counter(), MLPClassifier(units, batch_size=256, random_state=seed, **settings)
    X, classes, seconds, curve = split.X / scale, np.unique(split.y), 0.0, []
    X -= (mean := X.mean(axis=0))
    for _ in range(epochs):
        model.partial_fit(X, split.y, classes=classes)
        seconds += time.perf_counter() - start
        curve.append((seconds, split.error(model.predict(split.X_test / scale - mean))))
        start = time.perf_counter()
    return curve


def boosted(split, seed, library, cluster=None, **settings):
    """With a cluster, the data is on its workers before the clock starts, and only the end is marked."""
    marks, X, y = [], split.X, split.y
    options = {"n_estimators": TREES, "random_state": seed, "max_bin": 63, **settings}

    class Mark(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            marks.append(time.perf_counter())

    def run(model, X, y, **fitting):
        start = time.perf_counter()
        model.fit(X, y, **fitting)
        return start, time.perf_counter()

    if cluster:
        order = np.random.default_rng(seed).permutation(len(y))  # LightGBM fails where a worker has one class
        X, y = X[order], y[order]
        with cluster() as client, warnings.catch_warnings(action="ignore"):
            X, y = (da.from_array(a, (-(-len(a) // 2), *a.shape[1:])).persist() for a in (X, y))
            client.compute([X.sum(), y.sum()], sync=True)
            client.rebalance()
            if library == "xgboost":
                loopback = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
                model = xgboost.dask.DaskXGBClassifier(coll_cfg=loopback, **options)
            else:
                model = lightgbm.DaskLGBMClassifier(verbose=-1, **options)
            start, end = run(model, X, y)
            return [
                (end - start, split.error(model.predict(da.from_array(split.X_test, (20_000, -1))).compute()))
            ]
    if library == "xgboost":
        model = xgboost.XGBClassifier(callbacks=[Mark()], **options)
        start, _ = run(model, X, y)
        after = lambda n: model.predict(split.X_test, iteration_range=(0, n))  # noqa: E731
    else:
        model = lightgbm.LGBMClassifier(verbose=-1, force_col_wise=True, **options)
        start, _ = run(model, X, y, callbacks=[lambda _: marks.append(time.perf_counter())])
        after = lambda n: model.predict(split.X_test, num_iteration=n)  # noqa: E731
    return [(marks[n - 1] - start, split.error(after(n))) for n in range(10, TREES + 1, 10)]


def peers(neurons, cluster):
    """By name: the function, and its grid or the name of the peer whose settings it shares."""
    rates = grid(rate=[0.001, 0.003, 0.01], decay=[0.1, 1.0])
    trees = {"learning_rate": [0.15, 0.3], "colsample_bytree": [0.3]}
    return {
        f"AdamW, {neurons} squares": (partial(adamw.train, units=neurons), rates),
        "AdamW, 256 ReLU": (partial(adamw.train, units=256, activation="relu"), rates),
        f"AdamW, {neurons} squares, bfloat16": (
            partial(adamw.train, units=neurons, bfloat16=True),
            f"AdamW, {neurons} squares",
        ),
        "AdamW, 256 ReLU, bfloat16": (
            partial(adamw.train, units=256, activation="relu", bfloat16=True),
            "AdamW, 256 ReLU",
        ),
        "scikit-learn MLP": (
            partial(mlp, units=neurons),
            grid(learning_rate_init=[3e-4, 1e-3], alpha=[1e-4, 1e-2]),
        ),
        "XGBoost": (partial(boosted, library="xgboost"), grid(**trees, max_depth=[6, 8])),
        "LightGBM": (partial(boosted, library="lightgbm"), grid(**trees, num_leaves=[31, 127])),
        "XGBoost on dask": (partial(boosted, library="xgboost", cluster=cluster), "XGBoost"),
        "LightGBM on dask": (partial(boosted, library="lightgbm", cluster=cluster), "LightGBM"),
    }

"""dpoly with curves beside boosted trees, an EBM and a GLM, on eight real tables, from the same frames.

python benchmarks/tables.py compare FOLDER [NAME...] [--only METHOD]...
python benchmarks/tables.py odd                # heavy tails and sentinels
python benchmarks/tables.py serve FOLDER       # one row in onnxruntime
"""

import argparse
import os
import tempfile
import time
import timeit
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import train_test_split
from suite_data import flights_table

from dpoly import GECOClassifier, GECORegressor

METRICS = {
    "adult": "AUC",
    "electricity": "AUC",
    "flights": "AUC",
    "letter": "accuracy",
    "california": "R²",
    "diamonds": "R²",
    "protein": "R²",
    "claims": "deviance",
}


@dataclass(frozen=True)
class Rows:
    """For the claims, y is the rate and `weight` the exposure."""

    X: pd.DataFrame
    y: pd.Series
    weight: pd.Series | None

    def split(self, seed):
        parts = train_test_split(np.arange(len(self.y)), test_size=0.2, random_state=seed)
        return [
            Rows(*(None if a is None else a.iloc[part] for a in (self.X, self.y, self.weight)))
            for part in parts
        ]


def read(folder, name):
    table = flights_table() if name == "flights" else pd.read_parquet(f"{folder}/tables/{name}.parquet")
    X = table.iloc[:, 2:] if name == "claims" else table.iloc[:, :-1]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    if name == "claims":
        return Rows(X, table["ClaimNb"] / table["Exposure"], table["Exposure"])
    return Rows(X, table.iloc[:, -1], None)


def score(model, rows, metric):
    """The deviance is that of the counts, times 100, as a mean over the policies."""
    if metric == "AUC":
        return metrics.roc_auc_score(rows.y, model.predict_proba(rows.X)[:, 1])
    if metric == "deviance":
        return 100 * metrics.mean_poisson_deviance(rows.y * rows.weight, model.predict(rows.X) * rows.weight)
    return (metrics.r2_score if metric == "R²" else metrics.accuracy_score)(rows.y, model.predict(rows.X))


def classifies(metric):
    return metric in ("AUC", "accuracy")


def default(metric):
    if classifies(metric):
        return GECOClassifier()
    return GECORegressor(loss="poisson" if metric == "deviance" else "squared")


def curves(rows, metric, depth=2):
    return default(metric).set_params(curves=True, depth=depth).fit(rows.X, rows.y, rows.weight)


def better_depth(rows, metric):
    """The depth that scores better on a fifth of the training rows, fitted again on all of them."""
    training, held = rows.split(1)
    sign = -1 if metric == "deviance" else 1
    return curves(
        rows,
        metric,
        max((2, 3), key=lambda depth: sign * score(curves(training, metric, depth), held, metric)),
    )


def lightgbm(rows, metric, longer=False, **settings):
    import lightgbm

    model = (
        lightgbm.LGBMClassifier()
        if classifies(metric)
        else lightgbm.LGBMRegressor(objective="poisson" if metric == "deviance" else "l2")
    )
    model.set_params(verbose=-1, **settings)
    if not longer:
        return model.fit(rows.X, rows.y, rows.weight)
    training, held = rows.split(1)
    return model.set_params(n_estimators=3000, learning_rate=0.05, num_leaves=63).fit(
        training.X,
        training.y,
        training.weight,
        eval_set=[(held.X, held.y)],
        eval_sample_weight=[held.weight],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )


def ebm(rows, metric):
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    objective = "poisson_deviance" if metric == "deviance" else "rmse"
    model = (
        ExplainableBoostingClassifier()
        if classifies(metric)
        else ExplainableBoostingRegressor(objective=objective)
    )
    return model.set_params(n_jobs=1).fit(rows.X, rows.y, rows.weight)


def linear(rows, metric):
    """glum with almost no penalty. It fits no more than two classes, so scikit-learn's softmax stands in."""
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if metric == "accuracy":
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(rows.X, rows.y)
    family = {"AUC": "binomial", "R²": "normal", "deviance": "poisson"}[metric]
    y = rows.y == rows.y.max() if metric == "AUC" else rows.y
    model = GeneralizedLinearRegressor(family=family, alpha=1e-6, scale_predictors=True).fit(
        rows.X, y.astype(float), rows.weight
    )
    model.predict_proba = lambda X: np.column_stack([1 - (p := model.predict(X)), p])
    return model


METHODS = {
    "glum": linear,
    "dpoly-default": lambda rows, metric: default(metric).fit(rows.X, rows.y, rows.weight),
    "dpoly": curves,
    "LightGBM": lightgbm,
    "dpoly-depth": better_depth,
    "LightGBM-longer": lambda rows, metric: lightgbm(rows, metric, longer=True),
    "EBM": ebm,
}


def compare(folder, *names, only):
    """Each cell is a test score, and the seconds of the fit. Fits under 5 s give the median of three.

    The EBM's bags are independent, so it is given its processor time on one thread, divided by the cores.
    """
    methods = only or list(METHODS)
    print("| " + " | ".join(["table", "score", *methods]) + " |")
    for name in names or METRICS:
        (training, test), metric, cells = read(folder, name).split(0), METRICS[name], []
        for method in methods:
            seconds = []
            while len(seconds) < 3 and max(seconds, default=0) < 5:
                clock, cores = (
                    (time.process_time, os.cpu_count()) if method == "EBM" else (time.perf_counter, 1)
                )
                start = clock()
                model = METHODS[method](training, metric)
                seconds.append((clock() - start) / cores)
            depth = f", depth {model.depth}" if method == "dpoly-depth" else ""
            cells.append(f"{score(model, test, metric):.4f} ({np.median(seconds):.2f} s{depth})")
        print("| " + " | ".join([name, metric, *cells]) + " |", flush=True)


def odd():
    """A target with a linear part, a step and a product, in logarithms of features that are awkward."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    rng = np.random.default_rng(0)
    kinds = {"Pareto": rng.pareto(1.5, (25_000, 8)), "log-normal": rng.lognormal(0, 2, (25_000, 8))}
    for name, X in {**kinds, "-999": rng.lognormal(0, 0.5, (25_000, 8))}.items():
        logs = np.log1p(X)
        targets = {
            "linear": X @ rng.standard_normal(8),
            "bent": logs[:, 0] + (X[:, 1] > 1) + logs[:, 2] * logs[:, 3],
        }
        X = np.where(rng.random(X.shape) < 0.001 * (name == "-999"), -999, X)
        for shape, y in targets.items():
            y = y + 0.2 * rng.standard_normal(len(y))
            ours, peer = (
                m.fit(X[:20_000], y[:20_000]).predict(X[20_000:])
                for m in (GECORegressor(curves=True), HistGradientBoostingRegressor())
            )
            beyond = max(ours.max() - y[:20_000].max(), y[:20_000].min() - ours.min(), 0) / np.ptp(y[:20_000])
            scores = " against ".join(f"{metrics.r2_score(y[20_000:], each):.3f}" for each in (ours, peer))
            print(f"{name}, {shape}: R² {scores}; predictions leave the targets' range by {beyond:.1%} of it")


def serve(folder):
    import onnxruntime

    for name in ("adult", "claims", "california"):
        training, test = read(folder, name).split(0)
        model = default(METRICS[name]).fit(training.X, training.y, training.weight)
        print(f"{name}: {METRICS[name]} {score(model, test, METRICS[name]):.4f}, with {model.layers_} layers")
        with tempfile.TemporaryDirectory() as scratch:
            model.to_onnx(path := Path(scratch) / "model.onnx")
            session, size = onnxruntime.InferenceSession(path), path.stat().st_size
        feed = {c: test.X[[c]].to_numpy(object if test.X[c].dtype == "category" else float) for c in test.X}
        expected = model.predict_proba(test.X) if METRICS[name] == "AUC" else model.predict(test.X)
        difference, row = (
            np.abs(session.run(None, feed)[-1] - expected).max(),
            {c: a[:1].copy() for c, a in feed.items()},
        )
        seconds = np.median(timeit.repeat(lambda: session.run(None, row), number=200, repeat=25)) / 200  # noqa: B023
        print(f"{name}: {1e6 * seconds:.0f} µs a row, {size / 1e6:.1f} MB, within {difference:.0e} of Python")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["compare", "odd", "serve"])
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--only", action="append", choices=METHODS)
    given = parser.parse_args()
    if given.only and given.command != "compare":
        parser.error("--only belongs to compare.")
    warnings.simplefilter("ignore")
    globals()[given.command](*given.arguments, **{"only": given.only} if given.command == "compare" else {})

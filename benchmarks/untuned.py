"""dpoly with no options beside boosted trees, on the tables that datasets/tables.md lists. Each fit has one thread.

    python benchmarks/untuned.py FOLDER RESULTS.csv [NAME...] [--only METHOD]... [--tuning] [--seed N]

RESULTS.csv keeps each method's figures, and a run replaces those that it measures. With --tuning, the training rows
are split again, and the test rows are never read.
"""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import loguniform, uniform
from sklearn import metrics
from sklearn.model_selection import KFold, ParameterSampler, StratifiedKFold, train_test_split
from threadpoolctl import threadpool_limits

from dpoly import GECOClassifier, GECORegressor

MOST_ROWS = 50_000
TRIALS = 10  # The tuned LightGBM tries this many settings.


def quarters(X, y, task):
    folds = (KFold if task == "regression" else StratifiedKFold)(4, shuffle=True, random_state=0)
    return [(X.iloc[train], y[train], X.iloc[test], y[test]) for train, test in folds.split(X, y)]


def splits(folder, name, task, tuning):
    """A quarter of the rows is tested on. Small tables take two or all four of the quarters in turn."""
    table = pd.read_parquet(f"{folder}/{name}.parquet")
    table = table.sample(min(len(table), MOST_ROWS), random_state=0, ignore_index=True)
    X, y = table.iloc[:, :-1], table.iloc[:, -1]
    X = X.astype({c: float if pd.api.types.is_numeric_dtype(X[c]) else "category" for c in X})
    X = X.set_axis([f"c{i}" for i in range(X.shape[1])], axis=1)
    y = y.to_numpy(float) if task == "regression" else pd.factorize(y, sort=True)[0]
    found = quarters(X, y, task)
    found = quarters(*found[0][:2], task) if tuning else found
    return found[: 4 if len(y) < 1500 else 2 if len(y) < 4000 else 1]


def error(task, y, answers):
    if task == "regression":
        return metrics.root_mean_squared_error(y, answers)
    if task == "binary":
        return 1 - metrics.roc_auc_score(y, answers[:, 1])
    return metrics.log_loss(y, answers, labels=range(answers.shape[1]))


def answers_of(model, task, X):
    return model.predict(X) if task == "regression" else model.predict_proba(X)


def dpoly(task, X, y, new, seed, **options):
    model = (GECORegressor if task == "regression" else GECOClassifier)(random_state=seed, **options)
    return answers_of(model.fit(X, y), task, new)


def catboost(task, X, y, new, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(X.select_dtypes("category"))
    X, new = (each.astype(dict.fromkeys(text, object)).fillna(dict.fromkeys(text, "?")) for each in (X, new))
    model = (CatBoostRegressor if task == "regression" else CatBoostClassifier)(
        thread_count=1, verbose=0, cat_features=text, allow_writing_files=False, random_seed=seed
    )
    return answers_of(model.fit(X, y), task, new)


def lightgbm_of(task, seed, **settings):
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMRegressor if task == "regression" else LGBMClassifier
    return kind(n_jobs=1, verbose=-1, random_state=seed, **settings)


def lightgbm(task, X, y, new, seed):
    return answers_of(lightgbm_of(task, seed).fit(X, y), task, new)


def tuned_lightgbm(task, X, y, new, seed):
    """A random search with early stopping on a fifth of the training rows. The best trial is refitted on all."""
    from lightgbm import early_stopping

    grid = {
        "learning_rate": loguniform(0.02, 0.1),
        "num_leaves": [4, 8, 16, 32, 64, 128],
        "min_child_samples": [2, 5, 10, 20, 50],
        "colsample_bytree": uniform(0.4, 0.6),
        "subsample": uniform(0.7, 0.3),
        "reg_lambda": loguniform(1e-3, 10),
        "extra_trees": [False, False, True],
    }
    stratify = None if task == "regression" else y
    train, held, y_train, y_held = train_test_split(X, y, test_size=0.2, random_state=seed, stratify=stratify)
    trials = []
    for settings in [{"learning_rate": 0.05}, *ParameterSampler(grid, TRIALS - 1, random_state=seed)]:
        model = lightgbm_of(task, seed, n_estimators=2000, subsample_freq=1, **settings)
        model.fit(train, y_train, eval_set=[(held, y_held)], callbacks=[early_stopping(50, verbose=False)])
        (score,) = model.best_score_["valid_0"].values()
        trials.append((score, model.set_params(n_estimators=model.best_iteration_)))
    return answers_of(min(trials, key=lambda trial: trial[0])[1].fit(X, y), task, new)


METHODS = {
    "dpoly": dpoly,
    "dpoly, layers=0": partial(dpoly, layers=0),
    "CatBoost": catboost,
    "LightGBM": lightgbm,
    "tuned LightGBM": tuned_lightgbm,
}


def measure(folder, name, task, method, tuning, seed):
    """The mean error over the splits, and the mean processor seconds of a fit and its predictions."""
    figures = []
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        for X, y, new, truth in splits(folder, name, task, tuning):
            start = time.process_time()
            answers = METHODS[method](task, X, y, new, seed)
            figures.append((error(task, truth, answers), time.process_time() - start))
    return name, method, *np.mean(figures, axis=0)


def report(results):
    errors, seconds = (results[column].unstack().dropna(axis=1) for column in ("error", "seconds"))
    print("| table | " + " | ".join(errors) + " |")
    for name in errors.index:
        cells = (f"{errors.at[name, m]:.4g} ({seconds.at[name, m]:.1f})" for m in errors)
        print(f"| {name} | " + " | ".join(cells) + " |")
    for method in errors.columns.drop("CatBoost") if "CatBoost" in errors else ():
        ratios, times = errors[method] / errors["CatBoost"], seconds[method] / seconds["CatBoost"]
        print(
            f"{method} over CatBoost: geometric mean {np.exp(np.log(ratios).mean()):.3f}, {sum(ratios < 1)} wins, "
            f"{sum(ratios > 1.1)} over 1.1, median time {times.median():.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", action="append", choices=METHODS)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    tasks = pd.read_csv(f"{given.folder}/index.csv", index_col="name")["task"]
    with ProcessPoolExecutor(given.processes) as pool:
        jobs = [
            pool.submit(measure, given.folder, name, tasks[name], method, given.tuning, given.seed)
            for name in given.names or tasks.index
            for method in given.only or METHODS
        ]
    results = pd.DataFrame([job.result() for job in jobs], columns=["table", "method", "error", "seconds"])
    results = results.set_index(["table", "method"])
    if given.results.exists():
        results = results.combine_first(pd.read_csv(given.results, index_col=["table", "method"]))
    results.to_csv(given.results)
    report(results.loc[given.names or tasks.index])

"""Models in production: later rows, retraining, intervals and drift. FOLDER has the folder tables.

python benchmarks/dated.py later FOLDER [NAME...] [--tuning]      # errors on the latest rows, beside LightGBM
python benchmarks/dated.py monthly FOLDER [NAME...] [--tuning]    # warm starts beside fresh fits, over six months
python benchmarks/dated.py intervals FOLDER [NAME...] [--tuning]  # 90% intervals beside LightGBM's corrected quantiles
python benchmarks/dated.py drift FOLDER [NAME...]                 # the columns named on an unchanged test split

Every fit has one thread, and two run at a time. With --tuning, the test rows are never read.
"""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import dated_data
import numpy as np
import pandas as pd
import untuned
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from dpoly import GECOClassifier, GECORegressor

MONTHS = 6
COVERAGE = 0.9


def task_of(rows):
    return "binary" if rows["target"].dtype == bool else "regression"


def estimator(task, **options):
    return (GECORegressor if task == "regression" else GECOClassifier)(**options)


def fitted(model, rows):
    start = time.process_time()
    return model.fit(rows.iloc[:, :-1], rows["target"]), time.process_time() - start


def error(model, rows, task):
    """The RMSE, or 1 - AUC."""
    return untuned.error(task, rows["target"], untuned.answers_of(model, task, rows.iloc[:, :-1]))


def with_calendar(rows):
    """The same parts that dpoly makes of a date."""
    date = rows["date"].dt
    trend = (rows["date"] - pd.Timestamp("1970-01-01")) / pd.Timedelta("1D")
    parts = {
        "trend": trend,
        "month": date.month,
        "day": date.day,
        "weekday": date.day_of_week,
        "hour": date.hour + date.minute / 60,
    }
    return pd.DataFrame({**parts, **rows.drop(columns="date")})


def later(folder, name, tuning):
    early, late = dated_data.by_time(dated_data.read(folder, name))
    early, late = dated_data.by_time(early) if tuning else (early, late)
    task = task_of(early)
    trees = fitted(untuned.lightgbm_of(task, 0), with_calendar(early))[0]
    found = {"table": name, "LightGBM": error(trees, with_calendar(late), task)}
    for label, options in (("dpoly", {}), ("with time", {"time": "date"})):
        model = fitted(estimator(task, **options), early)[0]
        validated = model.validation_["rmse"] if task == "regression" else 1 - model.validation_["auc"]
        found |= {label: error(model, late, task), f"{label}: validation": validated}
    return found


def monthly(folder, name, tuning):
    """Each model is trained on all rows before a month, and tested on that month. The errors are means over the
    months."""
    rows = dated_data.read(folder, name)
    month, task, figures = rows["date"].dt.to_period("M"), task_of(rows), []
    first, *months = month.unique()[-MONTHS - 1 - 2 * tuning :][: MONTHS + 1]
    warm = fitted(estimator(task, warm_start=True), rows[month < first])[0]
    for each in months:
        fits = fitted(estimator(task), rows[month < each]), fitted(warm, rows[month < each])
        figures.append([(error(model, rows[month == each], task), seconds) for model, seconds in fits])
    (fresh, fresh_seconds), (own, seconds) = np.mean(figures, axis=0)
    return {
        "table": name,
        "fresh": fresh,
        "warm": own,
        "ratio": own / fresh,
        "fresh seconds": fresh_seconds,
        "warm seconds": seconds,
    }


def corrected_quantiles(X, y, new):
    """LightGBM's two quantiles, moved apart by their errors on a fifth of the rows (Romano and others, 2019)."""
    train, held, y_train, y_held = train_test_split(X, y, test_size=0.2, random_state=0)
    tail = (1 - COVERAGE) / 2
    models = [
        untuned.lightgbm_of("regression", 0, objective="quantile", alpha=q).fit(train, y_train)
        for q in (tail, 1 - tail)
    ]
    scores = np.maximum(models[0].predict(held) - y_held, y_held - models[1].predict(held))
    margin = np.quantile(scores, COVERAGE * (1 + 1 / len(scores)), method="higher")
    return np.column_stack([models[0].predict(new) - margin, models[1].predict(new) + margin])


def intervals(folder, name, tuning):
    ends, truths = {"dpoly": [], "LightGBM": []}, []
    for X, y, new, truth in untuned.splits(f"{folder}/tables", name, "regression", tuning):
        ends["dpoly"].append(GECORegressor().fit(X, y).predict_interval(new, COVERAGE))
        ends["LightGBM"].append(corrected_quantiles(X, y, new))
        truths.append(truth)
    found, truth = {"table": name, "rows": sum(map(len, truths))}, np.concatenate(truths)
    for method, parts in ends.items():
        lower, upper = np.vstack(parts).T
        found |= {
            f"{method}: coverage": np.mean((lower <= truth) & (truth <= upper)),
            f"{method}: width": np.mean(upper - lower),
        }
    return found | {"ratio": found["dpoly: width"] / found["LightGBM: width"]}


def drift(folder, name, tuning):
    task = pd.read_csv(f"{folder}/tables/index.csv", index_col="name")["task"][name]
    X, y, new, _ = untuned.splits(f"{folder}/tables", name, task, tuning)[0]
    found = estimator(task, n_neurons=0, curves=True).fit(X, y).drift(new)
    return {"table": name, "named": int(found["moved"].sum()), "highest psi": found["psi"].max()}


def on_one_thread(job, folder, tuning, name):
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        return job(folder, name, tuning)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (later, monthly, intervals, drift)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tuning", action="store_true")
    given = parser.parse_intermixed_args()
    tasks = pd.read_csv(f"{given.folder}/tables/index.csv", index_col="name")["task"]
    usual = {
        "later": dated_data.TABLES,
        "monthly": dated_data.REPORTED,
        "intervals": tasks.index[tasks == "regression"],
        "drift": tasks.index,
    }
    with ProcessPoolExecutor(2) as pool:
        found = pool.map(
            partial(on_one_thread, jobs[given.job], given.folder, given.tuning),
            given.names or list(usual[given.job]),
        )
        print(pd.DataFrame(found).to_string(index=False, float_format="{:.4g}".format))

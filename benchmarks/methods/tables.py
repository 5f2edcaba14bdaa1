"""dpoly and its peers on tables. Each function takes `Rows`, and returns a fitted model.

A peer's library is imported when the peer is run, so that any one method runs without the others installed.
"""

import numpy as np
from scipy.stats import loguniform, uniform
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ParameterSampler, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from dpoly import GECOClassifier, GECORegressor

TRIALS = 10  # The tuned LightGBM tries this many settings.


def dpoly(rows, seed=0, **options):
    if rows.task == "poisson":
        options["loss"] = "poisson"
    model = (GECOClassifier if rows.classifies else GECORegressor)(random_state=seed, **options)
    return model.fit(rows.X, rows.y, rows.weight)


def catboost(rows, seed=0, threads=None):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(rows.X.select_dtypes("category"))
    # CatBoost refuses missing values in a categorical column.
    fill = FunctionTransformer(
        lambda X: X.astype(dict.fromkeys(text, object)).fillna(dict.fromkeys(text, "?"))
    )
    model = (CatBoostClassifier if rows.classifies else CatBoostRegressor)(
        thread_count=threads, verbose=0, cat_features=text, allow_writing_files=False, random_seed=seed
    )
    return make_pipeline(fill, model.fit(fill.fit_transform(rows.X), rows.y, sample_weight=rows.weight))


def xgboost(rows, seed=0, threads=None):
    from xgboost import XGBClassifier, XGBRegressor

    model = (XGBClassifier if rows.classifies else XGBRegressor)(
        enable_categorical=True, n_jobs=threads, random_state=seed
    )
    return model.fit(rows.X, rows.y, sample_weight=rows.weight)


def unfitted_lightgbm(rows, seed=0, threads=None, **settings):
    from lightgbm import LGBMClassifier, LGBMRegressor

    if rows.task == "poisson":
        settings["objective"] = "poisson"
    kind = LGBMClassifier if rows.classifies else LGBMRegressor
    return kind(n_jobs=threads, verbose=-1, random_state=seed, **settings)


def lightgbm(rows, seed=0, threads=None, **settings):
    return unfitted_lightgbm(rows, seed, threads, **settings).fit(rows.X, rows.y, rows.weight)


def stopped_early(model, training, held):
    """Fit a LightGBM until 50 trees in a row have not lowered its loss on the held-out rows."""
    from lightgbm import early_stopping

    validation = {"eval_set": [(held.X, held.y)], "eval_sample_weight": [held.weight]}
    stop = early_stopping(50, verbose=False)
    return model.fit(training.X, training.y, training.weight, callbacks=[stop], **validation)


def longer_lightgbm(rows, **settings):
    """Up to 3,000 trees of 63 leaves at the learning rate 0.05, stopped early on a fifth of the rows."""
    model = unfitted_lightgbm(rows, n_estimators=3000, learning_rate=0.05, num_leaves=63, **settings)
    return stopped_early(model, *rows.split(1))


def tuned_lightgbm(rows, seed=0, threads=None):
    """A random search with early stopping on a fifth of the rows. The best trial is fitted again on all rows."""
    space = {
        "learning_rate": loguniform(0.02, 0.1),
        "num_leaves": [4, 8, 16, 32, 64, 128],
        "min_child_samples": [2, 5, 10, 20, 50],
        "colsample_bytree": uniform(0.4, 0.6),
        "subsample": uniform(0.7, 0.3),
        "reg_lambda": loguniform(1e-3, 10),
        "extra_trees": [False, False, True],
    }
    stratify = rows.y if rows.classifies else None
    parts = train_test_split(np.arange(len(rows.y)), test_size=0.2, random_state=seed, stratify=stratify)
    trials = []
    for settings in [{"learning_rate": 0.05}, *ParameterSampler(space, TRIALS - 1, random_state=seed)]:
        model = unfitted_lightgbm(rows, seed, threads, n_estimators=2000, subsample_freq=1, **settings)
        (loss,) = stopped_early(model, *map(rows.take, parts)).best_score_["valid_0"].values()
        trials.append((loss, model.set_params(n_estimators=model.best_iteration_)))
    return min(trials, key=lambda trial: trial[0])[1].fit(rows.X, rows.y, rows.weight)


def ebm(rows):
    """InterpretML's explainable boosting machine, with its defaults, on every core."""
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    if rows.classifies:
        model = ExplainableBoostingClassifier()
    else:
        model = ExplainableBoostingRegressor(
            objective="poisson_deviance" if rows.task == "poisson" else "rmse"
        )
    return model.set_params(n_jobs=-1).fit(rows.X, rows.y, rows.weight)


def glm(rows):
    """glum with almost no penalty. glum fits at most two classes, so scikit-learn's softmax is used for more."""
    if rows.task == "multiclass":
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(rows.X, rows.y)
    from glum import GeneralizedLinearRegressor

    family = {"binary": "binomial", "regression": "normal", "poisson": "poisson"}[rows.task]
    model = GeneralizedLinearRegressor(family=family, alpha=1e-6, scale_predictors=True)
    model.fit(rows.X, rows.y.astype(float), rows.weight)
    model.predict_proba = lambda X: np.column_stack([1 - (p := model.predict(X)), p])
    return model

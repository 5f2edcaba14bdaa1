"""The paper's section 4.2: compares GECO with a linear model on all monomials and with a polynomial-kernel SVM."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC

from dpoly.estimators.geco import GECOClassifier
from dpoly.experiments.lab import Lab, claim, timed

# The labels are the sign of a network with this many squared neurons.
PLANTED = 4
# The quantities that are measured for each model, and the title of each one's plot.
MEASURES = {
    "error": "test error",
    "seconds": "seconds, with the choice of penalty",
    "size": "numbers in the model",
}


def run(lab: Lab) -> dict[str, Any]:
    widths, rows = lab.size((10, 20, 40, 80, 160), (5, 10)), lab.size(10_000, 200)
    found: dict[str, dict[str, list[float]]] = {}
    for width in lab.progress.track("fitting", widths, len(widths)):
        rng = np.random.default_rng([lab.seed, width])
        X = rng.standard_normal((2 * rows, width), dtype=np.float32)
        y = (X @ np.linalg.qr(rng.standard_normal((width, PLANTED)))[0]) ** 2 @ np.resize(
            [1, -1], PLANTED
        ) > 0
        for name, (model, size) in _models(lab).items():
            _, seconds = timed(model.fit, X[:rows], y[:rows])
            for measure, value in zip(
                MEASURES, (1 - model.score(X[rows:], y[rows:]), seconds, size(model)), strict=True
            ):
                found.setdefault(name, {}).setdefault(measure, []).append(value)

    for axes, (measure, label) in zip(lab.figure.subplots(1, 3), MEASURES.items(), strict=True):
        for name, results in found.items():
            axes.loglog(widths, results[measure], "o-", label=name)
        axes.set(xlabel="dimension", title=label, xticks=widths, xticklabels=widths)
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.legend()

    def compared(text: str, measure: str, form: str) -> dict[str, Any]:
        """The claim that, in the highest dimension, GECO has a lower `measure` than both other models."""
        ours, *peers = last = [results[measure][-1] for results in found.values()]
        figures = ", ".join(f"{name} {value:{form}}" for name, value in zip(found, last, strict=True))
        return claim(text, ours < min(peers), f"in {widths[-1]} dimensions: {figures}")

    claims = [
        compared("A few neurons are learnt from fewer examples", "error", ".1%"),
        compared("GECO's time grows more slowly with the dimension", "seconds", ".1f"),
        compared("GECO's model is smaller", "size", ","),
    ]
    return {"claims": claims, "dimensions": widths, **found}


def _models(lab: Lab) -> dict[str, tuple[Any, Any]]:
    """For each method, an unfitted model and a function that counts the numbers stored in the fitted model.

    Every model chooses its penalty by validating on a fifth of the rows, and is then refitted on all rows.
    """
    split = ShuffleSplit(1, test_size=0.2, random_state=lab.seed)
    logistic = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.001, 0.03, 1, 30]}, cv=split)
    return {
        "GECO": (
            GECOClassifier(10, random_state=lab.seed),
            lambda model: (model.n_neurons_ + 1) * (model.n_features_in_ + 1),
        ),
        "monomials": (
            make_pipeline(PolynomialFeatures(2), logistic),
            lambda model: model[-1].best_estimator_.coef_.size,
        ),
        "kernel SVM": (
            GridSearchCV(
                SVC(kernel="poly", degree=2, coef0=1, cache_size=1000), {"C": [0.3, 3, 30]}, cv=split
            ),
            lambda model: model.best_estimator_.support_vectors_.size + model.best_estimator_.dual_coef_.size,
        ),
    }

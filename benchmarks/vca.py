"""VCA beside a polynomial-kernel SVM on the skin data, and its time and memory as the rows grow.

python benchmarks/vca.py skin FILE | rows | picture FILE.png
"""

import sys
import tempfile
import time

import data
import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from dpoly import VCA, VCAClassifier
from dpoly.models.schema import Schema
from dpoly.store.drafts import create_store


def skin(path):
    """The SVM's degree and C are chosen by cross-validation on 20,000 training rows."""
    print("| split | VCA error | seconds | generators | SVM error | seconds | support vectors |")
    svm = None
    for seed in range(3):
        split, ours, cells = data.skin(path, seed), VCAClassifier(), []
        if svm is None:
            grid = {"svc__degree": [2, 3, 4], "svc__C": [1, 10, 100]}
            sample = np.random.default_rng(seed).permutation(len(split.y))[:20_000]
            search = GridSearchCV(
                make_pipeline(StandardScaler(), SVC(kernel="poly", coef0=1)), grid, cv=3, n_jobs=2
            )
            svm = search.fit(split.X[sample], split.y[sample]).best_estimator_
            print(search.best_params_)
        for model in (ours, svm):
            start = time.perf_counter()
            model.fit(split.X, split.y)
            seconds, size = (
                time.perf_counter() - start,
                ours.n_generators_ if model is ours else len(svm[-1].support_),
            )
            cells.append(f"{split.error(model.predict(split.X_test)):.3%} | {seconds:.1f} | {size}")
        print(f"| {seed} | {' | '.join(cells)} |", flush=True)


def rows():
    """Points of a sphere, to degree 4, on two workers."""
    print("| rows | counts | fit seconds | driver's peak memory |")
    for millions in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            with create_store(f"{folder}/s") as draft:
                draft.schema, X = Schema(3), draft.array("X", (millions * 10**6, 3), float)
                for i in range(millions):
                    points = np.random.default_rng(i).standard_normal((10**6, 3))
                    X[i * 10**6 : (i + 1) * 10**6] = points / np.linalg.norm(points, axis=1, keepdims=True)
            fit, peak = data.measured(
                "vca", f"{folder}/s", "-o", f"{folder}/m", "--max-degree", 4, "--workers", 2
            )
        print(
            f"| {fit['rows']:,} | {fit['n_nonvanishing']} | {fit['fit_seconds']:.1f} | {peak / 1e6:.0f} MB |",
            flush=True,
        )


def picture(path):
    import matplotlib.pyplot as plt

    rng = np.random.default_rng(0)
    t = rng.uniform(0, 2 * np.pi, 300)
    X = np.column_stack([np.cos(t), np.sin(t) * np.cos(t)]) + 0.01 * rng.standard_normal((300, 2))
    model = VCA(4, tol=0.02).fit(X)
    x, y = np.meshgrid(np.linspace(-1.2, 1.2, 400), np.linspace(-0.7, 0.7, 300))
    values = model.transform(np.column_stack([x.ravel(), y.ravel()]))[:, 0].reshape(x.shape)
    _, axes = plt.subplots(figsize=(6.4, 3.9), layout="constrained")
    axes.scatter(*X.T, s=9, color="0.45", label="300 noisy points")
    axes.contour(x, y, values, [0], colors="C3")
    axes.set(aspect="equal", xlabel="x0", ylabel="x1", title="The zero set of the one generator, of degree 4")
    plt.savefig(path, dpi=110)
    print(model.n_nonvanishing_, *model.polynomials(digits=2))


if __name__ == "__main__":
    {f.__name__: f for f in (skin, rows, picture)}[sys.argv[1]](*sys.argv[2:])

"""VCA beside a polynomial-kernel SVM on the skin data, and its time and memory as the rows grow."""

import tempfile

import click
import matplotlib.pyplot as plt
import numpy as np
from data import arrays, stores
from harness.measuring import only_option, print_headings, print_row, script, timed
from harness.running import command_with_peak
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from dpoly import VCA, VCAClassifier

main = script(__doc__)


def tuned_svm(split):
    """An SVM whose degree and C are chosen by cross-validation on 20,000 training rows."""
    sample = np.random.default_rng(0).permutation(len(split.y))[:20_000]
    model = make_pipeline(StandardScaler(), SVC(kernel="poly", coef0=1))
    search = GridSearchCV(model, {"svc__degree": [2, 3, 4], "svc__C": [1, 10, 100]}, cv=3, n_jobs=-1)
    return search.fit(split.X[sample], split.y[sample]).best_estimator_


@main.command()
@click.argument("file")
@only_option(["VCA", "SVM"])
def skin(file, methods):
    """Classify three 60/40 splits of the skin data."""
    splits = [arrays.skin(file, seed) for seed in range(3)]
    print_headings("method", "split", "test error", "seconds", "generators or support vectors")
    for method in methods:
        model = VCAClassifier() if method == "VCA" else tuned_svm(splits[0])
        for seed, split in enumerate(splits):
            _, seconds = timed(model.fit, split.X, split.y)
            size = model.n_generators_ if method == "VCA" else f"{len(model[-1].support_)}, {model[-1]}"
            print_row(method, seed, f"{split.error(model.predict(split.X_test)):.3%}", f"{seconds:.1f}", size)


def on_a_sphere(seed):
    points = np.random.default_rng(seed).standard_normal((10**6, 3))
    return {"X": points / np.linalg.norm(points, axis=1, keepdims=True)}


@main.command()
def rows():
    """Fit the points of a sphere up to degree 4, on two workers."""
    print_headings("rows", "non-vanishing polynomials", "seconds", "driver's peak, MB")
    for millions in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            store = stores.write(f"{folder}/store", 3, map(on_a_sphere, range(millions)))
            fit, peak = command_with_peak(
                "vca", store, "-o", f"{folder}/model", "--max-degree", 4, "--workers", 2
            )
        print_row(f"{fit['rows']:,}", fit["n_nonvanishing"], f"{fit['fit_seconds']:.1f}", f"{peak / 1e6:.0f}")


@main.command()
@click.argument("path")
def picture(path):
    """Draw the curve that VCA finds in noisy points of a figure of eight."""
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
    main()

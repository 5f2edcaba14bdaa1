"""dpoly beside models that can be read, on whole tables. FOLDER holds the tables as Parquet files."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
from data.frames import read
from harness.measuring import median_seconds, only_option, print_headings, print_row, script, timed
from methods import tables
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score

from dpoly import GECORegressor

TABLES = ["adult", "electricity", "flights", "letter", "california", "diamonds", "protein", "claims"]
METHODS = {
    "GLM": tables.glm,
    "dpoly, layers=0": partial(tables.dpoly, layers=0),
    "dpoly": tables.dpoly,
    "LightGBM": tables.lightgbm,
    "longer LightGBM": tables.longer_lightgbm,
    "EBM": tables.ebm,
}
main = script(__doc__)


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1)
@only_option(METHODS)
def compare(folder, names, methods):
    """Print each method's test error and the seconds of its fit. A fit of under 5 s is timed three times."""
    print_headings("table", "error", *methods)
    for name in names or TABLES:
        (training, test), cells = read(folder, name).split(0), []
        for method in methods:
            times = []
            while len(times) < 3 and max(times, default=0) < 5:
                model, seconds = timed(METHODS[method], training)
                times.append(seconds)
            cells.append(f"{test.error(model):.4g} ({np.median(times):.2f})")
        print_row(name, test.error_name, *cells)


@main.command()
def odd():
    """Print the test R² on generated features with heavy tails, or with -999 in 0.1% of the cells."""
    rng = np.random.default_rng(0)
    kinds = {"Pareto": rng.pareto(1.5, (25_000, 8)), "log-normal": rng.lognormal(0, 2, (25_000, 8))}
    print_headings("features", "target", "dpoly", "HistGradientBoosting")
    for name, X in {**kinds, "-999": rng.lognormal(0, 0.5, (25_000, 8))}.items():
        logs = np.log1p(X)
        targets = {
            "linear": X @ rng.standard_normal(8),
            "a logarithm, a step and a product": logs[:, 0] + (X[:, 1] > 1) + logs[:, 2] * logs[:, 3],
        }
        X = np.where(rng.random(X.shape) < 0.001 * (name == "-999"), -999, X)
        for shape, y in targets.items():
            y = y + 0.2 * rng.standard_normal(len(y))
            models = (
                m.fit(X[:20_000], y[:20_000]) for m in (GECORegressor(), HistGradientBoostingRegressor())
            )
            print_row(name, shape, *(f"{r2_score(y[20_000:], m.predict(X[20_000:])):.3f}" for m in models))


@main.command()
@click.argument("folder")
def serve(folder):
    """Time the prediction of one raw row in onnxruntime, with default models."""
    print_headings("table", "columns", "layers", "µs a row", "MB", "largest difference from Python")
    for name in ("adult", "claims", "california"):
        training, test = read(folder, name).split(0)
        model = tables.dpoly(training)
        with tempfile.TemporaryDirectory() as scratch:
            model.to_onnx(path := Path(scratch) / "model.onnx")
            session, size = onnxruntime.InferenceSession(path), path.stat().st_size
        feed = {c: test.X[[c]].to_numpy(object if test.X[c].dtype == "category" else float) for c in test.X}
        expected = model.predict_proba(test.X) if test.classifies else model.predict(test.X)
        difference = np.abs(session.run(None, feed)[-1] - expected).max()
        seconds = median_seconds(partial(session.run, None, {c: a[:1].copy() for c, a in feed.items()}), 5000)
        print_row(
            name, len(feed), model.layers_, f"{1e6 * seconds:.0f}", f"{size / 1e6:.1f}", f"{difference:.0e}"
        )


if __name__ == "__main__":
    main()

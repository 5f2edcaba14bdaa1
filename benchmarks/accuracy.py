"""What dpoly's defaults reach on sorted, cubic and sparse data."""

import os

import click
import numpy as np
import scipy.sparse
from data import arrays
from harness.measuring import script, timed
from harness.running import peak_memory

from dpoly import GECOClassifier, GECORegressor

main = script(__doc__)


def report(name, split):
    model, seconds = timed(GECOClassifier().fit, split.X, split.y)
    print(f"{name}: test error {split.error(model.predict(split.X_test)):.3%} in {seconds:.1f} s", flush=True)


@main.command()
@click.argument("file")
def skin(file):
    """Fit three 60/40 splits of the skin data, whose training rows are sorted by class."""
    for seed in range(3):
        report(f"split {seed}", arrays.skin(file, seed))


@main.command()
@click.option("--seeds", default=3)
def cubic(seeds):
    """Fit known sums of cubes and squares with depth 3, and print the lowest test R² over the seeds."""
    for rows, width, cubes, squares, neurons in (
        (20_000, 30, 4, 2, 15),
        (40_000, 50, 5, 0, 15),
        (5_000, 10, 2, 3, 40),
    ):
        scores = []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            X = rng.standard_normal((rows + 5000, width))
            factors = X @ rng.standard_normal((4, width, max(cubes, squares))) / np.sqrt(width)
            signs = (-1.0) ** np.arange(squares)
            y = factors[:3, :, :cubes].prod(axis=0).sum(axis=1) + factors[3, :, :squares] ** 2 @ signs
            model = GECORegressor(neurons, depth=3).fit(X[:rows], y[:rows])
            scores.append(model.score(X[rows:], y[rows:]))
        print(f"{cubes} cubes and {squares} squares, {rows} × {width}: {min(scores):.5f}", flush=True)


@main.command()
def sparse():
    """Fit counts whose columns' frequencies follow a power law, as words do. The class is quadratic in them."""
    rng, rows, width = np.random.default_rng(0), 110_000, 100_000
    columns = (width * rng.random((rows, 50)) ** 4).astype(np.int32)
    X = scipy.sparse.csr_array(
        (np.ones(columns.size, "f4"), columns.ravel(), np.arange(rows + 1, dtype="i4") * 50), (rows, width)
    )
    X.sum_duplicates()
    u, v = (X[:, :200] @ rng.standard_normal((200, 2))).T
    y = (u - u.mean()) * (v - v.mean()) > 0
    report("100,000 × 100,000", arrays.Split(X[:100_000], y[:100_000], X[100_000:], y[100_000:]))
    print(f"The peak memory was {peak_memory(os.getpid()) / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()

"""The pedestrian model on a two-worker cluster, beside a linear model and AdamW on the same store.

python benchmarks/pedestrians.py OUT    # OUT is what `dpoly pedestrians` wrote
"""

import sys
import tempfile
import time

import adamw
import data
import numpy as np
from sklearn.linear_model import LogisticRegression


def row(name, error, seconds, rounds=""):
    print(f"| {name} | {error:.2%} | {seconds:.1f} | {rounds} |", flush=True)


def geco(folder, name, *options):
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        fit = data.command(
            "train", f"{folder}/train.zarr", "-o", model, "--neurons", 40, "--workers", 2, *options
        )
        error = 1 - data.command("evaluate", model, f"{folder}/test.zarr", "--workers", 0)["accuracy"]
    row(f"{name} (alpha {fit['alpha']:.3g})", error, fit["fit_seconds"], fit["rounds"])
    return error, fit


def main(folder):
    print("| method | test error | seconds | rounds |\n| --- | --- | --- | --- |")
    error, default = geco(folder, "dpoly, defaults")
    _, given = geco(folder, "dpoly, that alpha given", "--alpha", default["alpha"])
    geco(folder, "dpoly, depth 3", "--depth", 3)
    if "--published" in sys.argv:
        for solver in ("corrective", "greedy"):
            geco(folder, f"dpoly, {solver} as published", "--solver", solver, "--alpha", 0, "--no-whiten")

    split = data.pedestrians(folder)
    seconds, peer = np.median([adamw.train(split, seed=seed)[-1] for seed in range(3)], axis=0)
    row("PyTorch AdamW, 40 squares", peer, seconds)
    tuning = split.for_tuning()
    errors = {
        C: tuning.error(LogisticRegression(C=C, max_iter=300).fit(tuning.X, tuning.y).predict(tuning.X_test))
        for C in (0.01, 0.1, 1)
    }
    start = time.perf_counter()
    model = LogisticRegression(C=min(errors, key=errors.get), max_iter=300).fit(split.X, split.y)
    elapsed, linear = time.perf_counter() - start, split.error(model.predict(split.X_test))
    row(f"logistic regression (C {model.C})", linear, elapsed)
    print(f"\nError over the linear model's: {error / linear:.2f}. Over AdamW's: {error / peer:.2f}.")
    print(
        f"Time with alpha given, reading the store included, over AdamW's: {given['fit_seconds'] / seconds:.2f}."
    )


if __name__ == "__main__":
    main(sys.argv[1])

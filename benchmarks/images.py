"""dpoly beside neural networks and boosted trees on image features and pixels, with the same data and cores.

RESULTS is a folder, which gets a picture and a JSON file for each method. Settings and runs that it already holds
are used again.
"""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click
import numpy as np
from data import arrays
from harness.measuring import grid, only_option, print_headings, print_row, script
from harness.pictures import draw_curves, new_picture
from methods import images

# A method is run with up to this many seeds. No further seed is started once its runs have taken this long.
SEEDS, ENOUGH_SECONDS = 5, 40
main = script(__doc__)


@dataclass(frozen=True)
class Method:
    """A training function, with the candidate settings to choose from, or the method whose choice it shares.

    With several classes, a `slow` method's settings are chosen on a quarter of the rows.
    """

    train: object
    candidates: list = field(default_factory=lambda: [{}])
    tuned_as: str | None = None
    slow: bool = False


def methods_with(neurons):
    rates = grid(rate=[0.001, 0.003, 0.01], decay=[0.1, 1.0])
    trees = {"learning_rate": [0.15, 0.3], "colsample_bytree": [0.3], "max_bin": [63]}
    squares, relu = partial(images.adamw, units=neurons), partial(images.adamw, units=256, activation="relu")
    return {
        "dpoly": Method(images.dpoly),
        f"dpoly, {neurons} neurons, no layers": Method(partial(images.dpoly_network, n_neurons=neurons)),
        "dpoly, max_seconds": Method(partial(images.dpoly, limits=(2, 3, 5))),
        f"AdamW, {neurons} squares": Method(squares, rates),
        "AdamW, 256 ReLU": Method(relu, rates),
        "AdamW, 256 ReLU, 5 epochs": Method(partial(relu, epochs=5), tuned_as="AdamW, 256 ReLU"),
        "AdamW, 256 ReLU, 12 epochs": Method(partial(relu, epochs=12), tuned_as="AdamW, 256 ReLU"),
        "AdamW, 256 ReLU, bfloat16": Method(partial(relu, bfloat16=True), tuned_as="AdamW, 256 ReLU"),
        "logistic regression": Method(images.logistic, grid(C=[0.01, 0.1, 1]), slow=True),
        "scikit-learn MLP": Method(
            partial(images.mlp, units=neurons), grid(learning_rate_init=[3e-4, 1e-3], alpha=[1e-4, 1e-2])
        ),
        "LightGBM": Method(images.lightgbm, grid(**trees, num_leaves=[31, 127]), slow=True),
        "XGBoost": Method(images.xgboost, grid(**trees, max_depth=[6, 8]), slow=True),
        "LightGBM on dask": Method(images.lightgbm_on_dask, tuned_as="LightGBM"),
        "XGBoost on dask": Method(images.xgboost_on_dask, tuned_as="XGBoost"),
    }


def record_of(name, methods, split, folder):
    """A method's saved settings and curves. On the first call, the settings are chosen on validation rows."""
    if (file := folder / f"{name}.json").exists():
        return json.loads(file.read_text())
    method = methods[name]
    if method.tuned_as:
        settings = record_of(method.tuned_as, methods, split, folder)["settings"]
    elif len(method.candidates) == 1:
        settings = method.candidates[0]
    else:
        tuning = split.for_tuning()
        if method.slow and len(np.unique(split.y)) > 2:
            tuning = replace(tuning, X=tuning.X[::4], y=tuning.y[::4])
        settings = min(method.candidates, key=lambda each: method.train(tuning, 0, **each)[-1][1])
    file.write_text(json.dumps(record := {"settings": settings, "curves": []}))
    return record


def measure(names, methods, split, folder):
    """Each method's settings and curves. The methods take turns, so that a drift in speed affects all alike."""
    records = {name: record_of(name, methods, split, folder) for name in names}
    for seed in range(SEEDS):
        for name, record in records.items():
            curves = record["curves"]
            if len(curves) == seed and sum(curve[-1][0] for curve in curves) < ENOUGH_SECONDS:
                curves.append(methods[name].train(split, seed, **record["settings"]))
                (folder / f"{name}.json").write_text(json.dumps(record))
    return records


def compare(title, split, neurons, goal, folder, names):
    """Print each method's median figures, and draw its run of median length."""
    folder.mkdir(parents=True, exist_ok=True)
    print_headings("method", "test error", "seconds", f"seconds to {goal:.1%}", "runs", "chosen settings")
    drawn = {}
    for name, record in measure(names, methods_with(neurons), split, folder).items():
        curves = sorted(record["curves"], key=lambda curve: curve[-1][0])
        seconds, error = np.median([curve[-1] for curve in curves], axis=0)
        soonest = np.median([next((s for s, e in curve if e <= goal), np.inf) for curve in curves])
        settings = ", ".join(f"{key} {value:g}" for key, value in record["settings"].items())
        soonest = f"{soonest:.1f}" if soonest < np.inf else "never"
        print_row(name, f"{error:.2%}", f"{seconds:.1f}", soonest, len(curves), settings)
        drawn[name] = np.array(curves[len(curves) // 2]) * [1, 100]
    figure, (axes,) = new_picture()
    draw_curves(axes, drawn)
    best = min(curve[-1, 1] for curve in drawn.values())
    axes.set(ylim=(best - 0.4, best + 6), ylabel="test error, %", title=title)
    figure.savefig(folder / "picture.png", dpi=110)


@main.command()
@click.argument("stores")
@click.argument("results", type=Path)
@only_option(methods_with(40))
def pedestrians(stores, results, methods):
    """Compare on the folder STORES, which `dpoly pedestrians` wrote."""
    compare("Pedestrians", arrays.pedestrians(stores), 40, 0.06, results, methods)


@main.command()
@click.argument("folder")
@click.argument("results", type=Path)
@only_option(methods_with(200))
def fashion(folder, results, methods):
    """Compare on Fashion-MNIST, whose four IDX files are in FOLDER."""
    compare("Fashion-MNIST", arrays.fashion(folder), 200, 0.11, results, methods)


if __name__ == "__main__":
    main()

"""dpoly beside its peers, on the same data and cores: a table, and test error against seconds.

python benchmarks/compare.py pedestrians OUT RESULTS    # OUT is what `dpoly pedestrians` wrote
python benchmarks/compare.py fashion FOLDER RESULTS     # FOLDER has the four IDX files

RESULTS is a folder. Settings and runs that are there already are used again. Names of methods may follow it, and
then only dpoly and those run. A method that shares the settings of another must be named after it.
"""

import itertools
import json
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import data
import matplotlib.pyplot as plt
import numpy as np
from peers import peers

from dpoly import GECOClassifier
from dpoly.engine.connect import Where, connect
from dpoly.engine.local import LocalBackend
from dpoly.estimators.arrays import as_array
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.models.schema import Schema
from dpoly.sources.source import Source

RUNS, ENOUGH_SECONDS = 5, 130  # a method stops at whichever comes first
FASHION_GOAL, LIMITS = 0.11, (2, 2.5, 3, 4, 5)
CYCLES = [
    (4, 256),
    (5, 256),
    (12, 256),
    (4, 512),
    (6, 512),
]  # AdamW's other epochs and batches, for that goal


@contextmanager
def two_workers():
    with connect(Where(workers=2, dashboard_address="127.0.0.1:0")) as backend, backend.client.as_current():
        yield backend.client


class Stages(list):
    """Stands in for a checkpoint folder, to keep each state of a fit with its time."""

    encoding, has_layers = None, False

    def __init__(self, settings):
        self.settings = settings

    def __bool__(self):
        return True

    def guard(self):
        return nullcontext()

    def resume(self, data):
        return None

    def offer(self, data, state, records):
        self.append((time.perf_counter(), data, state))


def geco(split, seed, **options):
    """In process, from the arrays, with all set-up timed. The best models so far are tested afterwards."""
    start, stages = time.perf_counter(), Stages(Settings(seed=seed, **options))
    arrays = (None if a is None else as_array(a) for a in (split.X, split.y, None, split.groups))
    fit(
        LocalBackend(),
        Source(Schema(split.X.shape[1]), *arrays),
        stages.settings,
        checkpoints=stages,
    )
    stages[-1] = (time.perf_counter(), *stages[-1][1:])
    return [
        (moment - start, split.error(data.model(state).predict(split.X_test)))
        for moment, data, state in stages
    ]


def within_limits(split, seed):
    """A separate fit for each of `LIMITS`, with no other option."""
    curve = []
    for limit in LIMITS:
        start = time.perf_counter()
        model = GECOClassifier(max_seconds=limit, random_state=seed).fit(split.X, split.y)
        curve.append((time.perf_counter() - start, split.error(model.predict(split.X_test))))
    return curve


def tuned(name, train, candidates, split):
    """The candidate settings that validate best."""
    if len(candidates) == 1:
        return candidates[0]
    tuning = split.for_tuning()
    if ("Boost" in name or "GBM" in name) and len(np.unique(split.y)) > 2:  # else minutes a setting
        tuning = replace(tuning, X=tuning.X[::4], y=tuning.y[::4])
    return min(candidates, key=lambda each: train(tuning, seed=0, **each)[-1][1])


def measure(folder, methods, split):
    """Each method's settings and curves. They take turns, so that all meet the machine's drift alike."""
    results = {}
    for seed in range(RUNS):
        for name, (train, candidates) in methods.items():
            if (file := folder / f"{name}.json").exists():
                found = json.loads(file.read_text())
            elif isinstance(candidates, str):
                found = {"settings": results[candidates]["settings"], "curves": []}
            else:
                found = {"settings": tuned(name, train, candidates, split), "curves": []}
            curves = found["curves"]
            if len(curves) == seed and sum(curve[-1][0] for curve in curves) < ENOUGH_SECONDS:
                curves.append(train(split, seed=seed, **found["settings"]))
            file.write_text(json.dumps(found))
            results[name] = found
    return results


def reach(curves, goal):
    """The median time at which the error is first at most `goal`."""
    return np.median([next((s for s, error in curve if error <= goal), np.inf) for curve in curves])


def main(name, source, folder, *only):
    split, folder = getattr(data, name)(source), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    neurons = 40 if name == "pedestrians" else 200
    methods = peers(neurons, two_workers)
    if name == "fashion":
        for peer, (epochs, batch) in itertools.product(list(methods)[:2], CYCLES):
            train = partial(methods[peer][0], epochs=epochs, batch=batch)
            methods[f"{peer}, {epochs} epochs of {batch}"] = (train, peer)
        methods = dict(sorted(methods.items(), key=lambda item: not item[0].startswith("AdamW")))
    if unknown := set(only) - methods.keys():
        sys.exit(f"There is no method {unknown.pop()!r}. The methods are {list(methods)}.")
    methods = {method: methods[method] for method in only or methods}
    ours = partial(geco, n_neurons=neurons)
    alphas = [{"alpha": 2.0**-i} for i in ((3, 3.5, 4, 4.5, 5) if name == "pedestrians" else (5, 5.5, 6))]
    methods = {"dpoly, defaults": (ours, [{}]), "dpoly, alpha given": (ours, alphas), **methods}
    if name == "fashion":
        methods = {"dpoly, with max_seconds": (within_limits, [{}]), **methods}
    results = measure(folder, methods, split)

    ends = {
        method: np.median([curve[-1] for curve in found["curves"]], axis=0)
        for method, found in results.items()
    }
    goal = FASHION_GOAL if name == "fashion" else ends[f"AdamW, {neurons} squares"][1]
    print(f"| method | test error | seconds | seconds to {goal:.2%} | settings |\n" + "| --- " * 5 + "|")
    _, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for method, found in results.items():
        (seconds, error), soonest = ends[method], reach(found["curves"], goal)
        settings = ", ".join(f"{key} {value:g}" for key, value in found["settings"].items())
        soonest = f"{soonest:.1f}" if soonest < np.inf else "never"
        print(f"| {method} | {error:.2%} | {seconds:.1f} | {soonest} | {settings} |")
        if "epochs" not in method:
            x, y = np.transpose(
                sorted(found["curves"], key=lambda curve: curve[-1][0])[len(found["curves"]) // 2]
            )
            axes.plot(
                x,
                100 * y,
                "o-",
                label=method,
                ms=3 if len(x) > 1 else 7,
                lw=2.5 if "dpoly" in method else 1.2,
            )
    best = 100 * min(error for _, error in ends.values())
    axes.set(xscale="log", ylim=(best - 0.4, best + 5), xlabel="seconds", ylabel="test error, %", title=name)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(fontsize=8, ncols=2)
    plt.savefig(folder / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

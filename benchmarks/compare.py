"""dpoly beside its peers, on the same data and cores: a table, and test error against seconds.

python benchmarks/compare.py pedestrians OUT RESULTS    # OUT is what `dpoly pedestrians` wrote
python benchmarks/compare.py fashion FOLDER RESULTS     # FOLDER has the four IDX files

RESULTS is a folder. A method whose file is there already is not run again.
"""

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

from dpoly.data.columns import as_array
from dpoly.data.source import Source
from dpoly.engine.local import LocalBackend
from dpoly.models.schema import Schema
from dpoly.training.connect import Where, connect
from dpoly.training.fit import fit
from dpoly.training.job import Job

RUNS, SLOW_SECONDS = 3, 60  # what is slower runs once
FASHION_GOAL = 0.11


@contextmanager
def two_workers():
    with connect(Where(workers=2, dashboard_address="127.0.0.1:0")) as backend, backend.client.as_current():
        yield backend.client


class Stages(list):
    """Stands in for a checkpoint folder, to keep each state of a fit with its time."""

    def __bool__(self):
        return True

    def guard(self):
        return nullcontext()

    def resume(self, problem):
        return None

    def offer(self, problem, state, records):
        self.append((time.perf_counter(), problem, state))


def geco(split, seed, **options):
    """In process, from the arrays, with all set-up timed. The networks are tested afterwards."""
    start, stages, curve = time.perf_counter(), Stages(), []
    arrays = (None if a is None else as_array(a) for a in (split.X, split.y, None, split.groups))
    model = fit(
        LocalBackend(),
        Source(Schema(split.X.shape[1]), *arrays),
        Job.of(seed=seed, **options),
        checkpoints=stages,
    ).model
    stages[-1] = (time.perf_counter(), *stages[-1][1:])
    for moment, problem, state in stages:
        then = replace(model, function=replace(model.function, network=problem.to_x(state.network)))
        curve.append((moment - start, split.error(then.predict(split.X_test))))
    return curve


def measure(folder, name, train, candidates, split):
    """The curves of several seeds, with the candidate settings that validate best."""
    file = folder / f"{name}.json"
    if not file.exists():
        if isinstance(candidates, str):
            candidates = [json.loads((folder / f"{candidates}.json").read_text())["settings"]]
        settings = candidates[0]
        if len(candidates) > 1:
            tuning = split.for_tuning()
            if "Boost" in name or "GBM" in name:  # on ten classes, each setting would take minutes
                step = 1 if len(np.unique(split.y)) == 2 else 4
                tuning = replace(tuning, X=tuning.X[::step], y=tuning.y[::step])
            settings = min(candidates, key=lambda each: train(tuning, seed=0, **each)[-1][1])
        curves = [train(split, seed=0, **settings)]
        if curves[0][-1][0] < SLOW_SECONDS:
            curves += [train(split, seed=seed, **settings) for seed in range(1, RUNS)]
        file.write_text(json.dumps({"settings": settings, "curves": curves}))
    return json.loads(file.read_text())


def reach(curves, goal):
    """The median time at which the error is first at most `goal`."""
    return np.median([next((s for s, error in curve if error <= goal), np.inf) for curve in curves])


def main(name, source, folder):
    split, folder = getattr(data, name)(source), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    neurons = 40 if name == "pedestrians" else 200
    methods = peers(neurons, two_workers)
    if name == "fashion":
        methods = {peer: each for peer, each in methods.items() if "dask" not in peer}  # minutes each
        for peer in list(methods)[:2]:  # a shorter or longer cycle may reach the goal sooner
            methods |= {f"{peer}, {n} epochs": (partial(methods[peer][0], epochs=n), peer) for n in (5, 12)}
        methods = dict(sorted(methods.items(), key=lambda item: not item[0].startswith("AdamW")))
    ours = partial(geco, n_neurons=neurons)
    alphas = [{"alpha": 2.0**-i} for i in ((3, 4, 5) if name == "pedestrians" else (5, 6))]
    methods = {"dpoly, defaults": (ours, [{}]), "dpoly, alpha given": (ours, alphas), **methods}
    results = {method: measure(folder, method, *each, split) for method, each in methods.items()}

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
    main(*sys.argv[1:4])

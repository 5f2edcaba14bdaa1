"""dpoly and its peers on dense arrays. Each function takes a `Split`, a seed and settings.

It returns a curve, which is a list of (seconds, test error) as the model trains. Testing is never timed. A peer's
library is imported when the peer is run, so that any one method runs without the others installed.
"""

import time
from contextlib import nullcontext

import dask.array as da
import numpy as np
from harness.measuring import timed
from harness.running import two_workers
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from dpoly import GECOClassifier
from dpoly.engine.local import LocalBackend
from dpoly.estimators.arrays import as_array
from dpoly.geco.settings import Settings
from dpoly.jobs.fit import fit
from dpoly.models.schema import Schema
from dpoly.sources.source import Source

TREES = 100


class StateRecorder:
    """Takes the place of a fit's checkpoint folder, and keeps each state of the fit with its time."""

    encoding, has_layers = None, False

    def __init__(self, settings):
        self.settings, self.states = settings, []

    def guard(self):
        return nullcontext()

    def resume(self, data):
        return None

    def offer(self, data, state, records):
        self.states.append((time.perf_counter(), data, state))


def dpoly_network(split, seed, **options):
    """GECO's network without product layers, in this process. The model after each step is tested afterwards."""
    start, recorder = time.perf_counter(), StateRecorder(Settings(seed=seed, layers=0, **options))
    arrays = (None if a is None else as_array(a) for a in (split.X, split.y, None, split.groups))
    source = Source(Schema(split.X.shape[1]), *arrays)
    final = fit(LocalBackend(), source, recorder.settings, checkpoints=recorder).model
    models = [(moment, data.model(state)) for moment, data, state in recorder.states[:-1]]
    models.append((time.perf_counter(), final))
    return [(moment - start, split.error(model.predict(split.X_test))) for moment, model in models]


def dpoly(split, seed, limits=(None,)):
    """A separate fit for each value of `max_seconds` in `limits`, with no other option."""
    curve = []
    for limit in limits:
        model = GECOClassifier(max_seconds=limit, random_state=seed)
        _, seconds = timed(model.fit, split.X, split.y, groups=split.groups)
        curve.append((seconds, split.error(model.predict(split.X_test))))
    return curve


def adamw(split, seed, **settings):
    from methods.adamw import train

    return train(split, seed=seed, **settings)


def logistic(split, seed, C):
    scale = np.float32(255 if split.X.dtype == np.uint8 else 1)
    model, seconds = timed(LogisticRegression(C=C, max_iter=300).fit, split.X / scale, split.y)
    return [(seconds, split.error(model.predict(split.X_test / scale)))]


def mlp(split, seed, units, epochs=8, **settings):
    scale = np.float32(255 if split.X.dtype == np.uint8 else 1)
    start, model = time.perf_counter(), MLPClassifier(units, batch_size=256, random_state=seed, **settings)
    X, classes, seconds, curve = split.X / scale, np.unique(split.y), 0.0, []
    X -= (mean := X.mean(axis=0))
    for _ in range(epochs):
        model.partial_fit(X, split.y, classes=classes)
        seconds += time.perf_counter() - start
        curve.append((seconds, split.error(model.predict(split.X_test / scale - mean))))
        start = time.perf_counter()
    return curve


def lightgbm(split, seed, **settings):
    from lightgbm import LGBMClassifier

    model = LGBMClassifier(n_estimators=TREES, random_state=seed, verbose=-1, force_col_wise=True, **settings)
    start, marks = time.perf_counter(), []
    model.fit(split.X, split.y, callbacks=[lambda _: marks.append(time.perf_counter() - start)])
    counts = range(10, TREES + 1, 10)
    return [(marks[n - 1], split.error(model.predict(split.X_test, num_iteration=n))) for n in counts]


def xgboost(split, seed, **settings):
    from xgboost import XGBClassifier, callback

    start, marks = time.perf_counter(), []

    class Mark(callback.TrainingCallback):
        def after_iteration(self, *_):
            marks.append(time.perf_counter() - start)

    model = XGBClassifier(n_estimators=TREES, random_state=seed, callbacks=[Mark()], **settings)
    model.fit(split.X, split.y)
    counts = range(10, TREES + 1, 10)
    return [(marks[n - 1], split.error(model.predict(split.X_test, iteration_range=(0, n)))) for n in counts]


def on_dask(model, split, seed):
    """Fit a booster on two workers. The rows are on the workers before the clock starts."""
    # The rows are shuffled, because LightGBM fails when a worker holds only one class.
    order = np.random.default_rng(seed).permutation(len(split.y))
    with two_workers() as backend:
        X, y = (
            da.from_array(a[order], (-(-len(a) // 2), *a.shape[1:])).persist() for a in (split.X, split.y)
        )
        backend.client.compute([X.sum(), y.sum()], sync=True)
        backend.client.rebalance()
        _, seconds = timed(model.fit, X, y)
        return [(seconds, split.error(model.predict(da.from_array(split.X_test, (20_000, -1))).compute()))]


def lightgbm_on_dask(split, seed, **settings):
    from lightgbm import DaskLGBMClassifier

    model = DaskLGBMClassifier(n_estimators=TREES, random_state=seed, verbose=-1, **settings)
    return on_dask(model, split, seed)


def xgboost_on_dask(split, seed, **settings):
    from xgboost.collective import Config
    from xgboost.dask import DaskXGBClassifier

    loopback = Config(tracker_host_ip="127.0.0.1")
    model = DaskXGBClassifier(n_estimators=TREES, random_state=seed, coll_cfg=loopback, **settings)
    return on_dask(model, split, seed)

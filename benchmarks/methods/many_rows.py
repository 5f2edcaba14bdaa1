"""dpoly and its peers on millions of rows of a regression.

Each function takes arrays X and y and a pair of test arrays, and returns a list of (seconds, test RMSE) as the model
trains. A peer's library is imported when the peer is run.
"""

import time

import dask.array as da
import numpy as np
from harness.measuring import timed
from harness.running import two_workers
from sklearn.metrics import root_mean_squared_error

from dpoly import GECORegressor


def dpoly(X, y, test, **options):
    model, seconds = timed(GECORegressor(**options).fit, X, y)
    return [(seconds, root_mean_squared_error(test[1], model.predict(test[0])))]


class TreeTimes:
    """A callback for LightGBM and for CatBoost, which notes the time at which each tree is finished."""

    def __init__(self):
        self.start, self.seconds = time.perf_counter(), []

    def __call__(self, _):
        self.seconds.append(time.perf_counter() - self.start)

    def after_iteration(self, info):
        self(info)
        return True

    def curve(self, predict, y):
        """The time and the error at six numbers of trees. `predict` takes such a number."""
        trees = len(self.seconds)
        counts = np.unique(np.geomspace(trees / 10, trees, 6).round().astype(int))
        return [(self.seconds[n - 1], root_mean_squared_error(y, predict(int(n)))) for n in counts]


def lightgbm(X, y, test, **settings):
    from lightgbm import LGBMRegressor

    model = LGBMRegressor(verbose=-1, **settings).fit(X, y, callbacks=[times := TreeTimes()])
    return times.curve(lambda n: model.predict(test[0], num_iteration=n), test[1])


def catboost(X, y, test):
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(verbose=0, allow_writing_files=False).fit(
        X, y, callbacks=[times := TreeTimes()]
    )
    return times.curve(lambda n: model.predict(test[0], ntree_end=n), test[1])


def xgboost_on(client, X, y, test):
    """XGBoost with its defaults, on dask arrays and the client's two workers. Reading the arrays is timed."""
    from xgboost.collective import Config
    from xgboost.dask import DaskXGBRegressor

    model = DaskXGBRegressor(coll_cfg=Config(tracker_host_ip="127.0.0.1"))
    start, model.client = time.perf_counter(), client
    half, workers = -(-len(y) // 2), list(client.nthreads())

    def divided(array):
        """The array with one half on each worker. Otherwise one worker would do most of the work."""
        halves = (array[i * half : (i + 1) * half].rechunk(-1) for i in range(2))
        return da.concatenate([client.persist(each, workers=[workers[i]]) for i, each in enumerate(halves)])

    model.fit(divided(X), divided(y))
    seconds = time.perf_counter() - start
    return [(seconds, root_mean_squared_error(test[1], model.get_booster().inplace_predict(test[0])))]


def xgboost_on_dask(X, y, test):
    with two_workers() as backend:
        return xgboost_on(backend.client, da.from_array(X), da.from_array(y), test)

"""dpoly beside factorization machines and boosted trees, on clicks and ratings.

    python benchmarks/clicks.py compare FOLDER [NAME...] [--only METHOD]...
    python benchmarks/clicks.py generate SCRATCH       # a log of five million rows
    python benchmarks/clicks.py large SCRATCH          # dpoly's commands on it, on two workers
    python benchmarks/clicks.py large-fm SCRATCH       # the PyTorch FM on the same store
    python benchmarks/clicks.py pass SCRATCH           # one pass, beside SciPy's two products

FOLDER has frappe/ and ml-100k/, as the recipes in datasets/ leave them. Each peer's settings and its number of epochs
are chosen on a tenth of the training rows, which is not timed. It is then fitted on all of them.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import data
import numpy as np
import pandas as pd
import psutil
import scipy.sparse
import zarr
from click_log import ClickLog
from scipy.special import expit
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder

from dpoly import GECOClassifier, GECORegressor

TABLES = {
    "frappe": ("frappe", "used", None),
    "movielens": ("ml-100k", "rating", ["user", "item"]),
    "movielens-side": ("ml-100k", "rating", None),
}
LARGE_ROWS, TEST_ROWS, VALUES = 5_000_000, 250_000, 1_200_000
LARGE_SETTINGS = [
    *(f"Adagrad,{each}" for each in ("0.01,0.0003", "0.02,0.0001", "0.02,0.001", "0.05,0.005")),
    *(f"SparseAdam,{each}" for each in ("0.001,0.0003", "0.003,0.0003")),
]


@dataclass(frozen=True)
class Rows:
    """The same rows as a frame and as a one-hot matrix, whose columns belong to `fields`."""

    frame: pd.DataFrame
    X: scipy.sparse.csr_matrix
    y: np.ndarray
    fields: np.ndarray

    def __getitem__(self, part):
        return Rows(self.frame[part], self.X[part], self.y[part], self.fields)

    @property
    def classifies(self):
        return self.y.dtype == bool


def read(folder, name):
    place, target, columns = TABLES[name]
    train, test = (pd.read_csv(f"{folder}/{place}/{part}.csv", dtype=str) for part in ("train", "test"))
    table = pd.concat([train, test], ignore_index=True)
    y, frame = table.pop(target).to_numpy(float), table[columns or list(table)].astype("category")
    parts = [OneHotEncoder().fit_transform(frame[[c]]) for c in frame if c != "genres"]
    if "genres" in frame:
        frame = frame.assign(genres=table["genres"].str.split("|"), **table[["age", "year"]].astype(float))
        parts.append(MultiLabelBinarizer(sparse_output=True).fit_transform(frame["genres"]))
    fields = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    rows = Rows(frame, scipy.sparse.hstack(parts, "csr", "f8"), y > 0 if target == "used" else y, fields)
    return rows[: len(train)], rows[len(train) :]


def loss(y, predictions):
    return (metrics.log_loss if y.dtype == bool else metrics.root_mean_squared_error)(y, predictions)


# Each method fits on `rows`, and yields its predictions for `new` after each epoch, or once.


def dpoly(rows, new):
    model = (GECOClassifier if rows.classifies else GECORegressor)()
    model.fit(rows.frame, rows.y)
    yield model.predict_proba(new.frame)[:, 1] if rows.classifies else model.predict(new.frame)


def pytorch(rows, new, **settings):
    from torch_fm import FactorizationMachine, padded

    model = FactorizationMachine(rows.X.shape[1], rows.classifies, factors=40, **settings)
    training, held = padded(rows.X), padded(new.X)
    for _ in range(60):
        model.epoch(training, rows.y)
        yield model.predict(held)


def my_fm(rows, new, rank):
    """Gibbs sampling, with a prior for each field. It has nothing to tune but its rank."""
    import myfm

    model = (myfm.MyFMClassifier if rows.classifies else myfm.MyFMRegressor)(rank)
    model.fit(rows.X, rows.y, n_iter=200, grouping=rows.fields.tolist(), callback=lambda *_: (False, None))
    yield model.predict_proba(new.X) if rows.classifies else model.predict(new.X)


def vowpal(rows, new, rate, rank):
    """`--lrqfa` gives each pair of fields an interaction of low rank. Each pass reads VW's own cache."""
    from vowpalwabbit import Workspace

    spaces, mean = [chr(ord("a") + field) for field in rows.fields], rows.y.mean()

    def lines(some):
        for row, y in zip(
            some.X.tolil().rows, np.where(some.y, 1, -1) if rows.classifies else some.y - mean, strict=True
        ):
            yield f"{y} " + " ".join(f"|{spaces[j]} {j}" for j in row)

    options = f"--quiet -b 24 -l {rate} --lrqfa {''.join(sorted(set(spaces)))}{rank}"
    options += " --loss_function logistic" * rows.classifies
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "new").write_text("\n".join(lines(new)))
        Path(scratch, "rows").write_text("\n".join(lines(rows)))
        for epoch in range(20):
            start = f"-i {scratch}/model --quiet" if epoch else options
            Workspace(f"{start} -d {scratch}/rows -c -f {scratch}/model").finish()
            Workspace(f"--quiet -t -i {scratch}/model -d {scratch}/new -c -p {scratch}/out").finish()
            raw = np.loadtxt(f"{scratch}/out")
            yield expit(raw) if rows.classifies else raw + mean


def lightgbm(rows, new, leaves, one_hot):
    """On its own categorical splits, or on the one-hot matrix. An epoch is 50 trees."""
    import lightgbm

    def features(some):
        if one_hot:
            return some.X
        if "genres" not in some.frame:
            return some.frame
        genres = some.X[:, rows.fields == rows.fields.max()].toarray()
        return some.frame.drop(columns="genres").join(
            pd.DataFrame(genres, some.frame.index).add_prefix("genre")
        )

    settings = {"objective": "binary" if rows.classifies else "l2", "num_leaves": leaves, "verbose": -1}
    booster = lightgbm.Booster(settings, lightgbm.Dataset(features(rows), rows.y, params=settings))
    raw, held = 0, features(new)
    for epoch in range(40):
        for _ in range(50):
            booster.update()
        raw = raw + booster.predict(held, start_iteration=50 * epoch, raw_score=True)
        yield expit(raw) if rows.classifies else raw


METHODS = {
    "dpoly": (dpoly, {}),
    "PyTorch FM": (pytorch, {"rate": [0.05, 0.2], "decay": [3e-4, 2e-3, 0.02, 0.08, 0.2]}),
    "myFM": (my_fm, {"rank": [32]}),
    "VW": (vowpal, {"rate": [0.1, 0.5], "rank": [4, 16]}),
    "LightGBM": (lightgbm, {"leaves": [31, 255], "one_hot": [False, True]}),
}


def best_epoch(epochs, y, patience=3):
    """The lowest loss, and the epochs that it took."""
    losses = []
    for predictions in epochs:
        losses.append(loss(y, predictions))
        if len(losses) > np.argmin(losses) + patience:
            break
    return min(losses), int(np.argmin(losses)) + 1


def compare(folder, *names, only):
    for name in names or TABLES:
        training, test = read(folder, name)
        held = np.random.default_rng(0).random(len(training.y)) < 0.1
        for method in only or METHODS:
            run, grid = METHODS[method]
            tried = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
            settings, epochs, start = tried[0], 1, time.perf_counter()
            if len(tried) > 1:
                found = [
                    best_epoch(run(training[~held], training[held], **each), training.y[held])
                    for each in tried
                ]
                settings, epochs = tried[found.index(min(found))], min(found)[1]
            tuning, start = time.perf_counter() - start, time.perf_counter()
            *_, predictions = itertools.islice(run(training, test, **settings), epochs)
            seconds = time.perf_counter() - start
            auc = f"AUC {metrics.roc_auc_score(test.y, predictions):.4f}, " if test.classifies else ""
            print(
                f"| {name} | {method} | {auc}{loss(test.y, predictions):.4f} | {seconds:.1f} s | tuning {tuning:.0f} s "
                f"| {settings}, {epochs} epochs |",
                flush=True,
            )


def generate(scratch):
    log = ClickLog(VALUES)
    (folder := Path(scratch) / "log").mkdir(parents=True)
    for part in range(LARGE_ROWS // TEST_ROWS):
        values, _, clicks = log.draw(TEST_ROWS, part)
        log.write(folder / f"{part}.csv", values, clicks)
    for seed, name in enumerate(("validation", "test"), 1000):
        values, chance, clicks = log.draw(TEST_ROWS, seed)
        log.write(f"{scratch}/{name}.csv", values, clicks)
    print(f"The true probabilities have a log loss of {metrics.log_loss(clicks, chance):.4f}.")


def watched(*arguments):
    """A command's JSON, its seconds, the peak memory of all its processes, and the bytes that crossed loopback."""
    sent, start, peak = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.perf_counter(), 0
    process = data.start(*arguments, "--overwrite")
    while process.poll() is None:
        try:
            own = psutil.Process(process.pid)
            peak = max(peak, sum(each.memory_info().rss for each in (own, *own.children(recursive=True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent
    return data.result(process), time.perf_counter() - start, peak, sent


def large(scratch):
    store, model = f"{scratch}/log.zarr", f"{scratch}/log.dpoly"
    result, seconds, peak, _ = watched("import", f"{scratch}/log", store, "--target", "click")
    print(f"import: {result['features']:,} features, {seconds:.0f} s, {peak / 1e9:.1f} GB", flush=True)
    fit, seconds, peak, sent = watched("train", store, "-o", model, "--neurons", 16, "--workers", 2)
    print(f"train: {seconds:.0f} s, {peak / 1e9:.1f} GB, {sent / fit['rounds'] / 1e6:.0f} MB a round; {fit}")
    scores = data.command("evaluate", model, f"{scratch}/test.csv", "--workers", 0)
    print(f"log loss {scores['log_loss']:.4f}, AUC {scores['auc']:.4f}")


def stored(store):
    group = zarr.open_group(store, mode="r")
    arrays = group["X/data"][:], group["X/indices"][:], group["X/indptr"][:].astype("i4")
    return scipy.sparse.csr_array(arrays, tuple(group["X"].attrs["shape"])), group["y"][:] > 0


def large_fm(scratch, *settings):
    """Each setting is OPTIMIZER,RATE,DECAY. The validation loss chooses among them and among the epochs."""
    from torch_fm import FactorizationMachine, padded

    sets = {}
    for name in ("validation", "test"):
        like = "--like", f"{scratch}/log.zarr", "--overwrite"
        data.command("import", f"{scratch}/{name}.csv", f"{scratch}/{name}.zarr", *like)
    for name in ("log", "validation", "test"):
        X, y = stored(f"{scratch}/{name}.zarr")
        sets[name] = padded(X), y
    for setting in settings or LARGE_SETTINGS:
        optimizer, rate, decay = setting.split(",")
        model, best, seconds = (
            FactorizationMachine(X.shape[1], True, 16, float(rate), float(decay), 4096, optimizer),
            np.inf,
            0,
        )
        for epoch in itertools.count(1):
            start = time.perf_counter()
            model.epoch(*sets["log"])
            seconds += time.perf_counter() - start
            held, test = (loss(y, model.predict(rows)) for rows, y in (sets["validation"], sets["test"]))
            print(
                f"{setting}, epoch {epoch}, {seconds:.0f} s: validation {held:.4f}, test {test:.4f}",
                flush=True,
            )
            if held > best:
                break
            best = held


def one_pass(scratch):
    """On one thread, for 16 neurons. The bare products take all rows at once."""
    from dpoly.engine.local import LocalBackend
    from dpoly.geco.settings import Settings
    from dpoly.jobs.load import Loading
    from dpoly.jobs.log import Log
    from dpoly.jobs.prepare import prepare
    from dpoly.models.network import Network
    from dpoly.store.opening import open_store

    def median_seconds(function):
        def once():
            start = time.perf_counter()
            function()
            return time.perf_counter() - start

        return np.median([once() for _ in range(3)])

    X, _ = stored(store := f"{scratch}/log.zarr")
    layer = 1e-3 * np.random.default_rng(0).standard_normal((17, X.shape[1]), "f4")
    network, weights = Network(np.zeros(1), layer, np.ones((16, 1)), 16), layer.T.copy()
    source = open_store(store).source()
    with Loading(Log([]), np.inf) as loading:
        loaded = loading.load(prepare(LocalBackend(1), source, Settings(16)), False)
        own = median_seconds(lambda: loaded.problem.loss_and_gradient(network))
    bare = median_seconds(lambda: X.T @ (X @ weights))
    print(f"A pass takes {own:.2f} s, and the two bare products {bare:.2f} s: {own / bare:.2f} times.")


if __name__ == "__main__":
    commands = {
        "compare": compare,
        "generate": generate,
        "large": large,
        "large-fm": large_fm,
        "pass": one_pass,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--only", action="append", choices=METHODS)
    given = parser.parse_args()
    if given.only and given.command != "compare":
        parser.error("--only belongs to compare.")
    warnings.simplefilter("ignore")
    commands[given.command](*given.arguments, **{"only": given.only} if given.command == "compare" else {})

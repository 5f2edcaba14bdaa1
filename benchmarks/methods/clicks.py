"""dpoly and its peers on clicks and ratings.

Each method trains on `rows`, and yields its predictions for the rows `new` after each epoch, or once if it has no
epochs. A peer's library is imported when the peer is run, so that any one method runs without the others installed.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from dpoly import GECOClassifier, GECORegressor


def dpoly(rows, new, **options):
    model = (GECOClassifier if rows.classifies else GECORegressor)(**options)
    model.fit(rows.frame, rows.y)
    yield model.predict_proba(new.frame)[:, 1] if rows.classifies else model.predict(new.frame)


def pytorch(rows, new, **settings):
    from methods.torch_fm import FactorizationMachine, padded

    model = FactorizationMachine(rows.X.shape[1], rows.classifies, factors=40, **settings)
    training, held = padded(rows.X), padded(new.X)
    for _ in range(60):
        model.epoch(training, rows.y)
        yield model.predict(held)


def my_fm(rows, new, rank):
    """myFM's Bayesian factorization machine: 200 Gibbs samples, with a prior for each field."""
    import myfm

    model = (myfm.MyFMClassifier if rows.classifies else myfm.MyFMRegressor)(rank)
    model.fit(rows.X, rows.y, n_iter=200, grouping=rows.fields.tolist(), callback=lambda *_: (False, None))
    yield model.predict_proba(new.X) if rows.classifies else model.predict(new.X)


def vowpal(rows, new, rate, rank):
    """Vowpal Wabbit with `--lrqfa`, which gives each pair of fields an interaction of low rank."""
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
    """LightGBM with its own categorical splits, or on the one-hot matrix. Every 50 trees count as an epoch."""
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

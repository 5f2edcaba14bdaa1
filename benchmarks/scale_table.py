"""A table of any length: the protein table's rows, drawn with noise, whose target comes from boosted trees.

The target is the prediction of a LightGBM of 300 trees, plus noise of deviation `NOISE`, which is thus the lowest
possible RMSE. This favours trees.
"""

import lightgbm
import numpy as np
import pandas as pd

NOISE, TEST_ROWS = 0.2, 200_000
COLUMNS = [f"c{j}" for j in range(9)]


class ScaleTable:
    def __init__(self, folder):
        frame = pd.read_parquet(f"{folder}/tables/protein.parquet")
        self.X = frame.iloc[:, :-1].to_numpy("f4")
        teacher = lightgbm.LGBMRegressor(n_estimators=300, n_jobs=1, verbose=-1)
        self.teacher = teacher.fit(self.X, frame.iloc[:, -1].to_numpy()).booster_

    def draw(self, rows, seed=0):
        rng = np.random.default_rng(seed)
        X = self.X[rng.integers(len(self.X), size=rows)]
        X += 0.05 * self.X.std(axis=0) * rng.standard_normal(X.shape, "f4")
        return X, self.teacher.predict(X) + NOISE * rng.standard_normal(rows)

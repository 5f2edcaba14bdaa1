"""A table of any length: the protein table's rows, drawn with noise, whose target comes from boosted trees.

The target is the prediction of a LightGBM of 300 trees, plus noise with the standard deviation `NOISE`. No model can
have an RMSE below that. A target that trees made favours the peers that are trees.
"""

from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numba
import numpy as np
import pandas as pd
from numba.cpython.unsafe.numbers import trailing_zeros

from dpoly.models.schema import Schema
from dpoly.store.drafts import create_store

NOISE, TEST_ROWS, CHUNK_ROWS = 0.2, 200_000, 2**18


class ScaleTable:
    def __init__(self, folder):
        frame = pd.read_parquet(f"{folder}/protein.parquet")
        self.X = frame.iloc[:, :-1].to_numpy("f4")
        teacher = lightgbm.LGBMRegressor(n_estimators=300, n_jobs=1, verbose=-1).fit(
            self.X, frame.iloc[:, -1]
        )
        self._tables = leaf_tables(teacher.booster_.dump_model()["tree_info"], self.X.shape[1])
        some = self.X[:2000]
        np.testing.assert_allclose(predict(some, *self._tables), teacher.booster_.predict(some), atol=1e-5)

    def draw(self, rows, seed):
        rng = np.random.default_rng(seed)
        X = self.X.take(rng.integers(len(self.X), size=rows), axis=0)
        X += 0.05 * self.X.std(axis=0) * rng.standard_normal(X.shape, "f4")
        return X, predict(X, *self._tables) + NOISE * rng.standard_normal(rows, "f4")

    def test_rows(self):
        return self.draw(TEST_ROWS, [1, 0])

    def chunk(self, rows, start):
        return self.draw(min(CHUNK_ROWS, rows - start), [0, start])

    def arrays(self, rows):
        parts = [self.chunk(rows, start) for start in range(0, rows, CHUNK_ROWS)]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def write(self, path, rows):
        """A store of the rows that `arrays` gives."""
        with create_store(path) as draft, ThreadPoolExecutor(3) as pool:
            draft.schema = Schema(width := self.X.shape[1])
            X, y = (
                draft.array(name, shape, "f4", CHUNK_ROWS)
                for name, shape in (("X", (rows, width)), ("y", (rows,)))
            )

            def fill(start):
                X[start : start + CHUNK_ROWS], y[start : start + CHUNK_ROWS] = self.chunk(rows, start)

            list(pool.map(fill, range(0, rows, CHUNK_ROWS)))
        return path


def leaf_tables(trees, width):
    """The tables of QuickScorer (Lucchese and others, 2015), with which `predict` evaluates the trees quickly.

    They are each column's thresholds, a bit mask of the leaves that a value between two thresholds can still reach
    in each tree, and the leaves' values. LightGBM's own prediction is too slow for a billion rows.
    """
    splits, values = [], np.zeros((len(trees), 32), "f4")

    def visit(node, tree, first):
        """Number the node's leaves from the left, starting at `first`, and return the next free number."""
        if "leaf_value" in node:
            values[tree, first] = node["leaf_value"]
            return first + 1
        middle = visit(node["left_child"], tree, first)
        splits.append((node["split_feature"], node["threshold"], tree, 2**32 - 1 - 2**middle + 2**first))
        return visit(node["right_child"], tree, middle)

    for tree, each in enumerate(trees):
        visit(each["tree_structure"], tree, 0)
    thresholds, remaining = np.full((width, 256), np.inf), np.full((width, 256, len(trees)), 2**32 - 1, "u4")
    for column in range(width):
        own = np.unique([threshold for j, threshold, *_ in splits if j == column])
        thresholds[column, : len(own)] = own
    for column, threshold, tree, others in splits:
        remaining[column, np.searchsorted(thresholds[column], threshold) + 1 :, tree] &= np.uint32(others)
    return thresholds, remaining, values


@numba.njit(nogil=True, fastmath={"reassoc"})
def predict(X, thresholds, remaining, values):
    result, leaves = np.empty(len(X), np.float32), np.empty(len(values), np.uint32)
    for i in range(len(X)):
        leaves[:] = 2**32 - 1
        for j in range(X.shape[1]):
            place = 0
            for k in range(256):
                place += thresholds[j, k] < X[i, j]
            own = remaining[j, place]
            for tree in range(len(leaves)):
                leaves[tree] &= own[tree]
        total = np.float32(0)
        for tree in range(len(leaves)):
            total += values[tree, trailing_zeros(leaves[tree])]
        result[i] = total
    return result

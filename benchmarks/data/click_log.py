"""A generated click log: Zipf-distributed fields, and clicks drawn from a factorization machine."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import scipy.sparse
from scipy.special import expit

FIELDS, RANK = 39, 8


class ClickLog:
    """A log whose fields have about `values` distinct values in all. Their sizes grow geometrically from 4."""

    def __init__(self, values, seed=0):
        rng, largest = np.random.default_rng(seed), values / 4
        self.sizes = np.geomspace(4, largest, FIELDS).round().astype(int)
        self.starts = np.cumsum([0, *self.sizes])
        self.cumulative = [np.cumsum(1 / np.arange(1, size + 1)) for size in self.sizes]
        self.linear = 0.15 * rng.standard_normal(self.starts[-1], "f4")
        self.factors = 0.11 * rng.standard_normal((self.starts[-1], RANK), "f4")
        # The names are shuffled, so that a value's name does not reveal how frequent it is.
        self.names = rng.permutation(self.starts[-1])

    def draw(self, rows, seed):
        """The rows' feature numbers, of shape (rows, fields), their true click probabilities, and their clicks."""
        rng = np.random.default_rng([1, seed])
        ranks = [np.searchsorted(each, each[-1] * rng.random(rows)) for each in self.cumulative]
        values = (np.column_stack(ranks) + self.starts[:-1]).astype("i4")
        X = one_hot(values, self.starts[-1])
        pairs = (np.sum((X @ self.factors) ** 2, axis=1) - X @ np.sum(self.factors**2, axis=1)) / 2
        chance = expit(X @ self.linear + pairs - 1.5)
        return values, chance, rng.random(rows) < chance

    def write(self, path, values, clicks):
        texts = pa.array([f"v{name:x}" for name in self.names])
        columns = {f"field{j}": texts.take(values[:, j]) for j in range(FIELDS)}
        table = pa.table({"click": clicks.astype("i1"), **columns})
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))


def one_hot(values, width):
    starts = np.arange(0, values.size + 1, values.shape[1], dtype="i4")
    return scipy.sparse.csr_array((np.ones(values.size, "f4"), values.ravel(), starts), (len(values), width))

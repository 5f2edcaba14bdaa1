"""The pedestrians, Fashion-MNIST and the skin data, as arrays."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Split:
    """Training rows and test rows. Training rows with the same number in `groups` are validated together."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    groups: np.ndarray | None = None

    def error(self, predictions):
        """The fraction of the test rows whose class is predicted wrongly."""
        return float(np.mean(predictions != self.y_test))

    def for_tuning(self):
        """A split of the training rows alone, in which a fifth of the groups serve as the test rows."""
        groups = np.arange(len(self.y)) if self.groups is None else self.groups
        held = np.random.default_rng(0).random(groups.max() + 1)[groups] < 0.2
        return Split(self.X[~held], self.y[~held], self.X[held], self.y[held], groups[~held])


def pedestrians(folder):
    """The two stores that `dpoly pedestrians` wrote to the folder."""
    train, test = (zarr.open_group(Path(folder) / f"{name}.zarr", mode="r") for name in ("train", "test"))
    return Split(train["X"][:], train["y"][:], test["X"][:], test["y"][:], train["group"][:])


def fashion(folder=FASHION):
    def read(name, offset):
        return np.frombuffer(
            gzip.decompress((Path(folder) / f"{name}-ubyte.gz").read_bytes()), "u1", offset=offset
        )

    parts = [
        (read(f"{p}-images-idx3", 16).reshape(-1, 784), read(f"{p}-labels-idx1", 8))
        for p in ("train", "t10k")
    ]
    return Split(*parts[0], *parts[1])


def skin(path, seed):
    """A 60/40 split. The training rows stay in the file's order, which is by class."""
    table = np.loadtxt(path, dtype=int)
    order = np.random.default_rng(seed).permutation(len(table))
    train, test = table[np.sort(order[: len(table) * 3 // 5])], table[order[len(table) * 3 // 5 :]]
    return Split(train[:, :3], train[:, 3], test[:, :3], test[:, 3])

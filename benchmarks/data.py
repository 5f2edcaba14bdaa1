"""The benchmarks' data sets, as arrays."""

import gzip
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

FASHION = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Split:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    groups: np.ndarray | None = None

    def error(self, predictions):
        return float(np.mean(predictions != self.y_test))

    def for_tuning(self):
        """The training rows alone, with a fifth of their groups in place of the test rows."""
        groups = np.arange(len(self.y)) if self.groups is None else self.groups
        held = np.random.default_rng(0).random(groups.max() + 1)[groups] < 0.2
        return Split(self.X[~held], self.y[~held], self.X[held], self.y[held], groups[~held])


def pedestrians(folder):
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


def start(*args, **options):
    """Start dpoly as a user does."""
    arguments = [sys.executable, "-m", "dpoly", *map(str, args), "--json", "--quiet"]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, **options)


def measured(*args):
    """A command's JSON, and the peak memory of its own process, without its workers'. Linux only."""
    process, peak = start(*args), 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
        peak = 1024 * int(status.split()[0]) if status else peak
        time.sleep(0.1)
    return json.load(process.stdout), peak


def result(process):
    return json.loads(process.communicate()[0])


def command(*args):
    return result(start(*args))

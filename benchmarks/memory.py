"""Fits on two workers of limited memory, with each worker's peak beside its projection. Linux only.

python benchmarks/memory.py peaks SCRATCH        # dense, narrow, sparse and curve data
python benchmarks/memory.py rows SCRATCH         # one and a hundred million rows of 10 features
python benchmarks/memory.py wide SCRATCH OUT     # twenty noisy copies of what `dpoly pedestrians` wrote to OUT

The stores are written under SCRATCH, and removed.
"""

import os
import sys
import tempfile
from pathlib import Path

import data
import numpy as np

from dpoly.engine.connect import Where, connect
from dpoly.models.schema import Schema
from dpoly.store.drafts import Appender, create_store
from dpoly.store.rounded import round_features

COPIES = 20


def write(path, width, parts, rounded=False):
    """Each part has some rows of every array, by name."""
    with create_store(path) as draft:
        draft.schema, arrays = Schema(width), {}
        for part in parts:
            for name, values in part.items():
                arrays.setdefault(name, Appender(draft, name)).append(values)
        for array in arrays.values():
            array.close()
        if rounded:
            round_features(draft)
    return path


def planted(rows, width, seed=0):
    """The label follows two squares and a linear term, with noise."""
    rng, step = np.random.default_rng(seed), 2**22 // width
    for start in range(0, rows, step):
        X = rng.standard_normal((min(step, rows - start), width), np.float32)
        yield {
            "X": X,
            "y": (X[:, 0] + X[:, 1]) ** 2 / 2 - X[:, 2] ** 2 + X[:, 3] + rng.logistic(size=len(X)) > 0,
        }


def sparse_store(path, rows, width=100_000, fields=30):
    rng = np.random.default_rng(0)
    values = (width // fields * rng.random((rows, fields)) ** 4).astype(np.int32)
    indices = values + width // fields * np.arange(fields, dtype=np.int32)
    effects = rng.standard_normal(width)[indices[:, :3]]
    with create_store(path) as draft:
        draft.schema = Schema(width)
        draft.group.create_group("X", attributes={"encoding": "csr", "shape": [rows, width]})
        arrays = {
            "data": np.ones(indices.size, "f4"),
            "indices": indices.ravel(),
            "indptr": fields * np.arange(rows + 1),
        }
        for name, array in arrays.items():
            draft.array(f"X/{name}", array.shape, array.dtype, 2**18)[...] = array
        draft.write("y", effects[:, 0] * effects[:, 1] + effects[:, 2] + rng.logistic(size=rows) > 0)
    return path


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure(name, store, limit, *options, test=None):
    with connect(Where(workers=2, memory_limit=limit, dashboard_address="127.0.0.1:0")) as backend:
        client, before = backend.client, backend.client.run(os.getpid)
        command = ["train", store, *options, "--scheduler", client.scheduler.address]
        planned = data.command(*command, "--dry-run")["memory"]["workers"]
        fit, driver = data.measured(*command, "-o", f"{store}.model", "--overwrite")
        assert client.run(os.getpid) == before, "A worker was restarted."
        measured = max(client.run(peak).values())
    projected, streamed = max(w["peak_mb"] for w in planned), sum(w["streamed_mb"] for w in planned)
    scores = test and data.command("evaluate", f"{store}.model", test, "--workers", 0)
    error = f"{1 - scores['accuracy']:.2%}" if scores else ""
    sizes = (f"{size:,.0f}" for size in (streamed, projected, measured / 1e6, driver / 1e6))
    cells = name, limit, *sizes, fit["dtype"], fit["rounds"], fit["passes"], round(fit["fit_seconds"]), error
    print("", *cells, "", sep=" | ", flush=True)


def peaks(folder):
    for name, rows, width, options in [
        ("dense", 200_000, 1000, ["--dtype", "float32"]),
        ("dense", 400_000, 1000, []),
        ("narrow", 10_000_000, 10, []),
        ("curves", 2_000_000, 10, ["--curves"]),
    ]:
        store = write(f"{folder}/{name}-{rows}", width, planted(rows, width))
        measure(f"{name}, {rows:,} × {width:,}", store, "3GB", *options)
    measure("sparse, 1,000,000 × 100,000", sparse_store(f"{folder}/sparse", 10**6), "3GB", "--neurons", 8)


def rows(folder):
    test = write(f"{folder}/test", 10, planted(10**6, 10, seed=1))
    for count in (10**6, 10**8):
        measure(f"{count:,} × 10", write(f"{folder}/{count}", 10, planted(count, 10)), "3GB", test=test)


def noisy_copies(source):
    split, rng = data.pedestrians(source), np.random.default_rng(0)
    for _ in range(COPIES):
        for X, y, group in zip(
            *(np.array_split(a, 25) for a in (split.X, split.y, split.groups)), strict=True
        ):
            yield {"X": X + (rng.random(X.shape, np.float32) - 0.5) / 20, "y": y, "group": group}


def wide(folder, source):
    for dtype, limit in (("float32", "3GB"), ("int8", "1.5GB")):
        store = write(f"{folder}/{dtype}", 1440, noisy_copies(source), rounded=dtype == "int8")
        measure(f"2,000,000 × 1,440, stored as {dtype}", store, limit, test=f"{source}/test.zarr")


if __name__ == "__main__":
    print(
        "| data | limit | MB streamed | projected | worker | driver | dtype | rounds | passes | seconds | error |"
    )
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        {f.__name__: f for f in (peaks, rows, wide)}[sys.argv[1]](scratch, *sys.argv[3:])

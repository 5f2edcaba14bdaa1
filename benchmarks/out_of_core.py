"""Two million rows of 1,440 features, 11.5 GB, on two workers of 1.5 GB each. Linux only.

python benchmarks/out_of_core.py OUT SCRATCH    # OUT is what `dpoly pedestrians` wrote

The rows are twenty noisy copies of the pedestrians' training rows, in a store under SCRATCH.
"""

import os
import sys
import tempfile
from pathlib import Path

import data
import numpy as np

from dpoly.data.drafts import Appender, create_store
from dpoly.engine.connect import Where, connect
from dpoly.models.schema import Schema

COPIES = 20


def write(source, path):
    split, rng = data.pedestrians(source), np.random.default_rng(0)
    with create_store(path) as draft:
        draft.schema, X = Schema(split.X.shape[1]), Appender(draft, "X")
        for _ in range(COPIES):
            for part in np.array_split(split.X, 25):
                X.append(part + (rng.random(part.shape, dtype=np.float32) - 0.5) / 20)
        X.close()
        draft.write("y", np.tile(split.y, COPIES))
        draft.write("group", np.tile(split.groups, COPIES))


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e6


def measure(source, folder):
    with connect(Where(workers=2, memory_limit="1.5GB", dashboard_address="127.0.0.1:0")) as backend:
        client, before = backend.client, backend.client.run(os.getpid)
        fit, driver = data.measured(
            "train", f"{folder}/s", "-o", f"{folder}/m", "--scheduler", client.scheduler.address
        )
        print(fit)
        print(f"Workers restarted: {client.run(os.getpid) != before}.")
        print(f"Peaks in GB: workers {list(client.run(peak).values())}, driver {driver / 1e9:.2f}.")
    error = 1 - data.command("evaluate", f"{folder}/m", f"{source}/test.zarr", "--workers", 0)["accuracy"]
    print(f"Test error: {error:.2%}.")


def main(source, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write(source, f"{folder}/s")
        measure(source, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

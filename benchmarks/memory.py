"""Fits on two workers of limited memory, with a worker's peak memory beside its projection.

The stores are written under SCRATCH, and removed afterwards.
"""

import click
import numpy as np
from data import arrays
from data.stores import planted, sparse_store, write
from harness.measuring import print_headings, print_row, scratch_argument, script
from harness.running import command, train_with_peaks, two_workers

COPIES = 20
HEADINGS = (
    "data",
    "limit",
    "streamed MB",
    "projected MB",
    "worker's MB",
    "driver's MB",
    "dtype",
    "rounds",
    "seconds",
)
main = script(__doc__)


def measure(name, store, limit, *options, test=None):
    with two_workers(memory_limit=limit) as backend:
        there = "--scheduler", backend.client.scheduler.address
        planned = command("train", store, *options, *there, "--dry-run")["memory"]["workers"]
        fit, worker, driver = train_with_peaks(backend.client, store, *options, "-o", f"{store}.model")
    projected, streamed = max(w["peak_mb"] for w in planned), sum(w["streamed_mb"] for w in planned)
    scores = [command("evaluate", f"{store}.model", test, "--workers", 0)] if test else []
    errors = (f"{1 - each['accuracy']:.2%}" for each in scores)
    sizes = (f"{size:,.0f}" for size in (streamed, projected, worker / 1e6, driver / 1e6))
    print_row(name, limit, *sizes, fit["dtype"], fit["rounds"], round(fit["fit_seconds"]), *errors)


@main.command()
@scratch_argument
def peaks(scratch):
    """Train on dense, narrow and sparse data."""
    print_headings(*HEADINGS)
    for name, rows, width, options in [
        ("dense", 200_000, 1000, ["--dtype", "float32"]),
        ("dense", 400_000, 1000, []),
        ("narrow", 10_000_000, 10, []),
        ("curves", 2_000_000, 10, ["--curves"]),
    ]:
        store = write(f"{scratch}/{name}-{rows}", width, planted(rows, width))
        measure(f"{name}, {rows:,} × {width:,}", store, "3GB", *options)
    measure("sparse, 1,000,000 × 100,000", sparse_store(f"{scratch}/sparse", 10**6), "3GB", "--neurons", 8)


def noisy_copies(stores):
    split, rng = arrays.pedestrians(stores), np.random.default_rng(0)
    for _ in range(COPIES):
        parts = (np.array_split(a, 25) for a in (split.X, split.y, split.groups))
        for X, y, group in zip(*parts, strict=True):
            yield {"X": X + (rng.random(X.shape, np.float32) - 0.5) / 20, "y": y, "group": group}


@main.command()
@scratch_argument
@click.argument("stores")
@click.option("--dtype", type=click.Choice(["float32", "int8"]), default="float32", help="The store's type.")
@click.option("--limit", default="3GB", help="The memory of each worker.")
def wide(scratch, stores, dtype, limit):
    """Train on twenty noisy copies of the pedestrians, which `dpoly pedestrians` wrote to STORES."""
    store = write(f"{scratch}/{dtype}", 1440, noisy_copies(stores), rounded=dtype == "int8")
    print_headings(*HEADINGS, "test error")
    measure(f"2,000,000 × 1,440, stored as {dtype}", store, limit, test=f"{stores}/test.zarr")


if __name__ == "__main__":
    main()

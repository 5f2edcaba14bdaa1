"""Kill a worker, or the driver, at a random moment in each of 20 fits, and compare the models.

python benchmarks/failures.py workers | driver
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import data
import numpy as np
from distributed import Client, LocalCluster

from dpoly import load
from dpoly.data.store import create_store
from dpoly.models.schema import Schema

FITS = 20


def main(victim):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 40))
    y = (X @ rng.standard_normal((40, 6))) ** 2 @ [1, -1, 1, -1, 1, -1] + 40 * rng.standard_normal(len(X)) > 0
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=3, threads_per_worker=1, silence_logs=50, **loopback) as cluster,
        Client(cluster) as client,
    ):
        with create_store(f"{folder}/s") as draft:
            draft.schema = Schema(40)
            draft.write("X", X)
            draft.write("y", y)

        def runs():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.get_events("dpoly"))

        def start(name):
            """The fit's process, once it has announced itself to the scheduler."""
            client.wait_for_workers(3)
            options = [
                "--neurons",
                8,
                "--tol",
                1e-4,
                "--name",
                name,
                "--checkpoint",
                f"{folder}/{name}.checkpoint",
            ]
            process = data.start(
                "train",
                f"{folder}/s",
                "-o",
                f"{folder}/{name}",
                *options,
                "--scheduler",
                cluster.scheduler_address,
            )
            while not any(event.get("name") == name for _, event in runs()) and process.poll() is None:
                time.sleep(0.02)
            return process

        for name in ("cold", "undisturbed"):
            seconds = data.result(start(name))["fit_seconds"]
        expected, fits, tries = load(f"{folder}/undisturbed").decision_function(X), 0, 0
        print(
            f"An undisturbed fit takes {seconds:.1f} s.\n| killed after | resumed at step | largest difference |"
        )
        while fits < FITS:
            name, delay = f"fit{(tries := tries + 1)}", rng.uniform(0, seconds)
            workers, process = list(client.run(os.getpid).values()), start(name)
            time.sleep(delay)
            if Path(folder, name).exists():  # too late to count
                process.wait()
                continue
            os.kill(process.pid if victim == "driver" else rng.choice(workers), signal.SIGKILL)
            if victim == "driver":
                process.wait()
                if Path(folder, name).exists():
                    continue
                process = start(name)
            resumed = data.result(process)["resumed_at_step"]
            difference, fits = (
                np.abs(load(f"{folder}/{name}").decision_function(X) - expected).max(),
                fits + 1,
            )
            print(f"| {delay:.1f} s | {resumed or ''} | {difference:.0e} |", flush=True)
            assert difference < 1e-6


if __name__ == "__main__":
    main(sys.argv[1])

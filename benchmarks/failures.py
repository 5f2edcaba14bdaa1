"""Kill a worker, or the driver, at a random moment in each of 20 fits, and compare the models.

python benchmarks/failures.py workers | driver
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import data
import numpy as np
from distributed import Client, LocalCluster

from dpoly import load
from dpoly.models.schema import Schema
from dpoly.store.drafts import create_store

FITS = 20
WORKER = "--no-nanny --nthreads 1 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


def main(victim):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 40))
    y = (X @ rng.standard_normal((40, 6))) ** 2 @ [1, -1, 1, -1, 1, -1] + 40 * rng.standard_normal(len(X)) > 0
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
        ) as cluster,
        Client(cluster) as client,
        ExitStack() as cleanup,
    ):
        workers = []
        with create_store(f"{folder}/s") as draft:
            draft.schema = Schema(40)
            draft.write("X", X)
            draft.write("y", y)

        def runs():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.get_events("dpoly"))

        def start(name):
            """The fit's process, once it has announced itself to the scheduler."""
            while len(workers) < 3:
                command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *WORKER.split()]
                workers.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                cleanup.callback(workers[-1].kill)
            while set(client.run(os.getpid, on_error="ignore").values()) != {
                worker.pid for worker in workers
            }:
                time.sleep(0.2)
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
            process = start(name)
            time.sleep(delay)
            if Path(folder, name).exists():  # too late to count
                process.wait()
                continue
            (process if victim == "driver" else workers.pop(rng.integers(3))).kill()  # SIGKILL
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

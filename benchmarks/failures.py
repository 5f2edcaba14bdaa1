"""Kill a worker, or the driver, at a random moment in each of some fits, and compare the models."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from data import stores
from distributed import Client, LocalCluster
from harness import running
from harness.measuring import print_headings, print_row

from dpoly import load

WORKER = "--no-nanny --nthreads 1 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


@click.command(help=__doc__)
@click.argument("victim", type=click.Choice(["workers", "driver"]))
@click.option("--fits", "count", default=20)
def main(victim, count):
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
        stores.write(f"{folder}/s", 40, [{"X": X, "y": y}])

        def runs():
            return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.get_events("dpoly"))

        def start(name):
            """Bring the workers back to three, start a fit, and return its process once the scheduler knows of it."""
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
                "--scheduler",
                cluster.scheduler_address,
            ]
            files = ["-o", f"{folder}/{name}", "--checkpoint", f"{folder}/{name}.checkpoint"]
            process = running.start("train", f"{folder}/s", *files, *options)
            while not any(event.get("name") == name for _, event in runs()) and process.poll() is None:
                time.sleep(0.02)
            return process

        for name in ("cold", "undisturbed"):
            seconds = running.result(start(name))["fit_seconds"]
        expected, fits, tries = load(f"{folder}/undisturbed").decision_function(X), 0, 0
        print(f"An undisturbed fit takes {seconds:.1f} s.")
        print_headings("killed after", "resumed at step", "largest difference")
        while fits < count:
            name, delay = f"fit{(tries := tries + 1)}", rng.uniform(0, seconds)
            process = start(name)
            time.sleep(delay)
            if Path(folder, name).exists():  # The fit ended before the kill, so this try is not counted.
                process.wait()
                continue
            (process if victim == "driver" else workers.pop(rng.integers(3))).kill()
            if victim == "driver":
                process.wait()
                if Path(folder, name).exists():
                    continue
                process = start(name)
            resumed = running.result(process)["resumed_at_step"]
            difference = np.abs(load(f"{folder}/{name}").decision_function(X) - expected).max()
            fits += 1
            print_row(f"{delay:.1f} s", resumed or "", f"{difference:.0e}")
            assert difference < 1e-6


if __name__ == "__main__":
    main()

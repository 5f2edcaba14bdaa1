"""Import a million embeddings from 200 Parquet files on S3, beside pyarrow only reading them.

The S3 server is SeaweedFS on loopback, whose program `weed` must be on PATH. It shares the cores with the workers.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import click
import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
import zarr
from harness.measuring import scratch_argument, timed
from harness.running import peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from helpers import until
from processes import Processes, free_port, listening

FILES, ROWS, WIDTH = 200, 5000, 384
SOURCE = "s3://bucket/embeddings"
READ = """
import os, time, pyarrow.dataset, pyarrow.fs
s3 = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
start = time.perf_counter()
assert pyarrow.dataset.dataset("bucket/embeddings", filesystem=s3).to_table().num_rows == 10**6
print(time.perf_counter() - start)
"""


def start_s3(processes):
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    user = {"name": "a", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (identities := processes.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    loopback = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    processes.start(
        "weed",
        "server",
        "-s3",
        f"-s3.config={identities}",
        f"-dir={processes.folder}",
        "-master.volumeSizeLimitMB=2000",
        "-volume.max=40",
        *loopback,
        *flags,
    )
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    until(lambda: listening(ports["s3"]))
    time.sleep(5)


def vectors(number):
    return np.random.default_rng(number).standard_normal((ROWS, WIDTH), np.float32)


def write_files():
    fs = fsspec.filesystem("s3")
    fs.mkdir("bucket")
    for i in range(FILES):
        X = vectors(i)
        lists = pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH).cast(pa.list_(pa.float32()))
        table = pa.table(
            {"key": np.arange(ROWS) + i * ROWS, "embedding": lists, "label": (X[:, 0] > 0).astype(int)}
        )
        with fs.open(f"{SOURCE}/part-{i}.parquet", "wb") as file:
            pyarrow.parquet.write_table(table, file)


@click.command(help=__doc__)
@scratch_argument
def main(scratch):
    with Processes(Path(scratch)) as processes:
        start_s3(processes)
        write_files()
        processes.scheduler()
        workers = [processes.worker("--memory-limit", "1GB") for _ in range(2)]
        processes.client(2).close()

        def run_import(store):
            options = ["--target", "label", "--id", "key", "--scheduler", processes.address, "--overwrite"]
            driver = processes.dpoly("import", SOURCE, store, *options)
            errors = driver.communicate()[1]
            assert driver.returncode == 0 and "alone" not in errors, errors

        def read():
            return float(subprocess.run([sys.executable, "-c", READ], check=True, capture_output=True).stdout)

        read()  # This read warms the server's caches, so that the first timed run is like the others.
        runs = []
        for i in range(3):
            stores = f"{scratch}/{i}.zarr", f"s3://bucket/{i}.zarr"
            runs.append((*timed(read), *(timed(run_import, store)[1] for store in stores)))
        reading, arrow, to_disk, to_s3 = np.median(runs, axis=0)
        peak = max(peak_memory(worker.pid) for worker in workers) / 1e9
        print(f"pyarrow: {arrow:.1f} s, of which {reading:.1f} s are the read itself")
        print(f"dpoly to a disk: {to_disk:.1f} s ({to_disk / arrow:.2f} times)")
        print(f"dpoly to S3: {to_s3:.1f} s ({to_s3 / arrow:.2f} times), in at most {peak:.2f} GB a worker")

        def kill_a_worker():
            until(lambda: len(list(Path(scratch).glob("lost.zarr.partial-*/X/c/*"))) > 80)
            psutil.Process(workers[0].pid).kill()

        threading.Thread(target=kill_a_worker).start()
        seconds = timed(lambda: run_import(f"{scratch}/lost.zarr"))[1]
        X = zarr.open_group(f"{scratch}/lost.zarr")["X"]
        assert workers[0].poll() is not None
        assert all(np.array_equal(X[i * ROWS : (i + 1) * ROWS], vectors(i)) for i in range(FILES))
        print(f"With one worker killed a third of the way: {seconds:.1f} s, and every value is right")


if __name__ == "__main__":
    main()

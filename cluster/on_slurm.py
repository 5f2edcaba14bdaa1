"""Run a dpoly command on workers that are Slurm jobs. Needs dask-jobqueue and cryptography.

python cluster/on_slurm.py JOBS CORES MEMORY train /shared/train.zarr -o model.dpoly

Run it on a login node, in a folder that the nodes share. Set the queue, account and network
interface in ~/.config/dask/jobqueue.yaml. Traffic is under TLS, with a certificate made for this run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Security

(jobs, cores, memory), command = sys.argv[1:4], sys.argv[4:]
security = Security.temporary()
with (
    tempfile.TemporaryDirectory() as secrets,
    SLURMCluster(
        cores=int(cores),
        processes=1,
        memory=memory,
        security=security,
        shared_temp_directory=str(Path.cwd()),
        scheduler_options={"dashboard_address": "127.0.0.1:8787", "preload": ["dpoly.monitor.dashboard"]},
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
    ) as cluster,
):
    # The job script is tested first. If sbatch refused a job, `cluster.scale` would only log that, and the
    # command would wait for workers that never start.
    (script := Path(secrets, "job.sh")).write_text(cluster.job_script())
    if subprocess.call(["sbatch", "--test-only", script]):
        sys.exit("Slurm refuses the job, for the reason above. Check the arguments and jobqueue.yaml.")
    cluster.scale(jobs=int(jobs))
    pem = Path(secrets, "client.pem")
    pem.write_text(security.tls_client_cert + security.tls_client_key)
    options = ["--scheduler", cluster.scheduler_address, "--tls-ca-file", pem, "--tls-cert", pem]
    # dpoly is told to wait up to an hour for workers, because the jobs may wait in Slurm's queue.
    waiting = {"DASK_DPOLY__TIMEOUT": "1h", **os.environ}
    status = subprocess.call([sys.executable, "-m", "dpoly", *command, *options], env=waiting)
sys.exit(status)

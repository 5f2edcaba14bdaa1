"""Run a dpoly command on a cluster started over SSH. Needs asyncssh.

python cluster/over_ssh.py SCHEDULER_HOST,WORKER_HOST,... train /shared/train.zarr -o model.dpoly

Hosts are as in ~/.ssh/config, and each has dpoly at this Python's path. SSH only starts the
processes: dask's own traffic is plain TCP, so use this on a network that you trust.
"""

import subprocess
import sys

from distributed import SSHCluster

hosts, command = sys.argv[1].split(","), sys.argv[2:]
with SSHCluster(
    hosts,
    scheduler_options={
        "host": hosts[0],
        "port": 0,
        "dashboard_address": "127.0.0.1:8787",
        "preload": ["dpoly.monitor.dashboard"],
    },
    worker_options={"dashboard_address": "127.0.0.1:0"},
) as cluster:
    status = subprocess.call(
        [sys.executable, "-m", "dpoly", *command, "--scheduler", cluster.scheduler_address]
    )
sys.exit(status)

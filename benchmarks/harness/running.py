"""Running dpoly's commands and clusters as a user does, and reading their memory. This needs Linux."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from dpoly.engine.connect import Where, connect


def start(*arguments):
    """Start a dpoly command, which will print its result as JSON."""
    line = [sys.executable, "-m", "dpoly", *map(str, arguments), "--json", "--quiet"]
    return subprocess.Popen(line, stdout=subprocess.PIPE)


def result(process):
    """Wait for a command from `start`, and return its result."""
    return json.loads(process.communicate()[0])


def command(*arguments):
    return result(start(*arguments))


def peak_memory(pid):
    """The most resident bytes that a process has had so far, or 0 if it has ended."""
    status = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2]
    return 1024 * int(status.split()[0]) if status else 0


def command_with_peak(*arguments):
    """A command's result, and the peak memory of its own process, without that of its workers."""
    process, peak = start(*arguments), 0
    while process.poll() is None:
        peak = max(peak, peak_memory(process.pid))
        time.sleep(0.1)
    return result(process), peak


@contextmanager
def two_workers(**options):
    """A backend on two new worker processes, whose client is dask's current client."""
    with (
        connect(Where(workers=2, dashboard_address="127.0.0.1:0", **options)) as backend,
        backend.client.as_current(),
    ):
        yield backend


def train_with_peaks(client, *arguments):
    """The result of `dpoly train` on the client's workers, and the peak bytes of a worker and of the driver."""
    pids = client.run(os.getpid)
    fit, driver = command_with_peak("train", *arguments, "--scheduler", client.scheduler.address)
    assert client.run(os.getpid) == pids, "A worker was restarted."
    return fit, max(map(peak_memory, pids.values())), driver

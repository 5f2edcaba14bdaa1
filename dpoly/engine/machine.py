"""The memory and the cores that this process may use, under a container's or a job system's limits."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil
from dask.system import cpu_count

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return OMP_NUM_THREADS if it is a positive integer, and otherwise the number of available cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else cpu_count()


def memory_limit() -> int:
    """Return the lowest of the physical memory, the cgroup limits and Slurm's limits, in bytes.

    dask's own figure is not used, because dask reads only the outermost control group (cgroup), whereas Slurm
    and systemd set their limits on nested ones.
    """
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])


def return_free_memory() -> None:
    """Ask glibc to return freed heap memory to the operating system.

    glibc otherwise keeps the free space between live arrays, and that space counts against the memory limit.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's control groups (v1 or v2) and their ancestors."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        for file in (
            CGROUPS / controllers / folder / name for folder in (own, *own.parents) for name in names
        ):
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                yield int(text)


def _slurm_limits() -> Iterator[int]:
    """Yield the memory limits from Slurm's environment variables, in bytes.

    Slurm may enforce these limits by polling, without a control group. The variables are in MiB, and 0 means
    no limit.
    """
    node, core, cores = (
        os.environ.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if node.isdigit() and int(node):
        yield int(node) << 20
    if core.isdigit() and cores.isdigit() and int(core):
        yield int(core) * int(cores) << 20


def card_name() -> str:
    """Return "host:device" for the first GPU that this process sees. Processes that share a GPU get one name."""
    return f"{socket.gethostname()}:{os.environ.get('CUDA_VISIBLE_DEVICES', '0').partition(',')[0]}"

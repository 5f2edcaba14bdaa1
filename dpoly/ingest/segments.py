"""Groups the input of an import into segments, and checks that a cluster's workers can see the files.

A *segment* is a run of consecutive sections or slices of the input, which one task on the cluster reads.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dpoly.engine.protocol import Backend
from dpoly.errors import ClusterError
from dpoly.files import filesystem
from dpoly.readers.locate import File
from dpoly.readers.stream import Section
from dpoly.readers.table import Slice

# The lower and upper limits on the intended size of a segment, in bytes of input.
SMALLEST_BYTES, LARGEST_BYTES = 4 << 20, 128 << 20
# Each worker thread gets about this many segments, so that all threads finish at nearly the same time.
PER_THREAD = 4
T = TypeVar("T", Section, Slice)


def segments_of(sections: Sequence[T], cluster: Backend) -> list[list[T]]:
    """Groups consecutive sections into segments of about equal size in bytes.

    A section whose bytes and rows are both unknown counts as a full segment's worth.
    """
    threads = sum(worker.threads for worker in cluster.workers().values())
    total = sum(section.nbytes for section in sections)
    wanted = min(max(total / (PER_THREAD * threads), SMALLEST_BYTES), LARGEST_BYTES)
    segments: list[list[T]] = []
    filled = wanted
    for section in sections:
        if filled >= wanted:
            segments.append([])
            filled = 0
        segments[-1].append(section)
        filled += section.nbytes or (wanted if section.rows is None else 0)
    return segments


def all_workers_pass(cluster: Backend, complaint: Callable[..., str | None], *arguments: Any) -> bool:
    """Runs the check `complaint(*arguments)` on every worker, and returns whether all of them passed.

    The check returns None or a description of the problem. If a worker fails it, a warning says that this
    process will import the files without the cluster.
    """
    try:
        cluster.require(complaint, *arguments)
    except ClusterError as error:
        warnings.warn(f"{error} So this process imports the files alone.", stacklevel=1)
        return False
    return True


def cannot_read(file: File) -> str | None:
    """Runs on a worker. Returns a message if the file is absent there or has another size, and otherwise None."""
    fs, path = filesystem(file.url)
    if not fs.exists(path):
        return f"cannot see {file.url}."
    return (
        None if file.is_folder or file.size in (None, fs.size(path)) else f"sees another file at {file.url}."
    )

"""Whether a cluster can take an import, and cutting the input into segments, each of which is one task there."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dpoly.engine.protocol import Backend
from dpoly.errors import ClusterError
from dpoly.files import filesystem
from dpoly.readers.locate import File
from dpoly.readers.stream import Section
from dpoly.readers.table import Slice

SMALLEST_BYTES, LARGEST_BYTES = 4 << 20, 128 << 20
PER_THREAD = 4  # Each thread gets about this many segments, so that all finish at nearly the same time.
T = TypeVar("T", Section, Slice)


def segments_of(sections: Sequence[T], cluster: Backend) -> list[list[T]]:
    """Runs of consecutive sections, with about equally many bytes. One of unknown size stands alone."""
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


def all_can(cluster: Backend, complaint: Callable[..., str | None], *arguments: Any) -> bool:
    """Whether no worker has the complaint. If one has, a warning tells that this process does the work."""
    try:
        cluster.require(complaint, *arguments)
    except ClusterError as error:
        warnings.warn(f"{error} So this process imports the files alone.", stacklevel=1)
        return False
    return True


def cannot_read(file: File) -> str | None:
    fs, path = filesystem(file.url)
    if not fs.exists(path):
        return f"cannot see {file.url}."
    return (
        None if file.is_folder or file.size in (None, fs.size(path)) else f"sees another file at {file.url}."
    )

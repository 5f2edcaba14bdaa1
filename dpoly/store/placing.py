"""Writes one array of an unfinished store from several processes, each of which has one range of the rows.

Each process writes the chunks that lie wholly within its range. The rows at either end of a range, called
edges, share a chunk with a neighbouring range. They are sent to the driver, which joins and writes them. So
every chunk has one writer, and a task that is run again writes the same contents.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.storage import StorePath

from dpoly.errors import DpolyError
from dpoly.files import filesystem, naming_a_full_disk, with_retries
from dpoly.store.replacing import remove
from dpoly.store.zarr_arrays import for_writing, zarr_store

# An edge is a run of rows that fills only part of a chunk, as (the number of its first row, its values).
Edge = tuple[int, Any]


@dataclass(frozen=True)
class DraftArray:
    """A picklable handle through which any process can write to an array whose shape is already final.

    `draft` is the URL of the unfinished store, and `metadata` is the array's zarr metadata.
    """

    draft: str
    name: str
    metadata: Any

    def write(self, start: int, values: Any) -> None:
        array = for_writing(self.metadata, StorePath(zarr_store(self.draft, read_only=False), self.name))
        with naming_a_full_disk(self.draft):
            with_retries(lambda: array.__setitem__(slice(start, start + len(values)), values))
        # A worker may still be writing after its command failed and deleted the unfinished store. The write
        # above has then recreated the folder, which must be removed again.
        if not is_open(self.draft):
            remove(self.draft)
            raise DpolyError(
                f"The draft {self.draft} was removed while it was being written. Run the command again."
            )


def is_open(draft: str) -> bool:
    """Return whether the unfinished store at `draft` still exists.

    The result is false only if the storage reports the file as not found. fsspec's `exists` is not used,
    because it also returns false when the storage fails briefly.
    """
    fs, path = filesystem(draft)

    def look() -> bool:
        try:
            return bool(fs.info(f"{path}/zarr.json"))
        except FileNotFoundError:
            return False

    return with_retries(look)


class Placer:
    """Receives rows `start` to `stop` of an array in order, and writes each chunk that lies wholly among them."""

    def __init__(self, array: DraftArray, start: int, stop: int) -> None:
        self._array, self._start, self._stop, self._chunk = array, start, stop, array.metadata.chunks[0]
        self._edges: list[Edge] = []
        self._end = start
        # The buffer holds the unwritten rows from `_start` to `_end`, and is reused for every chunk.
        self._buffer: Any = None

    def append(self, values: Any) -> None:
        if self._end + len(values) > self._stop:
            raise files_changed()
        if self._buffer is None:
            rows = min(self._chunk, self._stop - self._start)
            self._buffer = np.empty(
                (rows, *values.shape[1:]), object if values.dtype.kind == "U" else values.dtype
            )
        while len(values):
            held, taken = self._end - self._start, min(len(values), self._chunk - self._end % self._chunk)
            self._buffer[held : held + taken], values = values[:taken], values[taken:]
            self._end += taken
            if held + taken == self._chunk:
                self._array.write(self._start, self._buffer)
                self._start = self._end
            elif self._end % self._chunk == 0 or self._end == self._stop:
                self._edges.append((self._start, self._buffer[: held + taken].copy()))
                self._start = self._end

    def edges(self) -> list[Edge]:
        """Return the rows that were not written because they fill only part of a chunk."""
        if self._end != self._stop:
            raise files_changed()
        return self._edges


class Joiner:
    """Receives the rows that each `Placer` left unwritten, in row order, and writes each chunk once it is full."""

    def __init__(self, array: DraftArray) -> None:
        self._array = array
        self._waiting: list[Edge] = []

    def add(self, edge: Edge) -> None:
        self._waiting.append(edge)
        end, metadata = edge[0] + len(edge[1]), self._array.metadata
        if end % metadata.chunks[0] == 0 or end == metadata.shape[0]:
            self._array.write(self._waiting[0][0], np.concatenate([values for _, values in self._waiting]))
            self._waiting = []


def files_changed() -> DpolyError:
    return DpolyError("The files changed while they were being imported. Run the command again.")

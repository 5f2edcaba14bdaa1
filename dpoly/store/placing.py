"""Writing an array of a draft from several processes, each of which has one range of its rows.

Each writes the chunks that lie within its range. The rows at either end share a chunk with a neighbour's, and go to
the driver, which joins them. So every chunk has one writer, and writing it again changes nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.storage import StorePath

from dpoly.errors import DpolyError
from dpoly.files import filesystem, naming_a_full_disk, with_retries
from dpoly.store.replacing import remove
from dpoly.store.zarr_arrays import for_writing, zarr_store

Edge = tuple[int, Any]  # The first row, and the values.


@dataclass(frozen=True)
class DraftArray:
    """An array that has its final shape, in a form that any process can write to."""

    draft: str
    name: str
    metadata: Any

    def write(self, start: int, values: Any) -> None:
        array = for_writing(self.metadata, StorePath(zarr_store(self.draft, read_only=False), self.name))
        with naming_a_full_disk(self.draft):
            with_retries(lambda: array.__setitem__(slice(start, start + len(values)), values))
        # A worker can outlive its command, and this write has then made the folder again.
        if not is_open(self.draft):
            remove(self.draft)
            raise DpolyError(
                f"The draft {self.draft} was removed while it was being written. Run the command again."
            )


def is_open(draft: str) -> bool:
    """Only a sure answer is false. `exists` would also be false for storage that fails for a moment."""
    fs, path = filesystem(draft)

    def look() -> bool:
        try:
            return bool(fs.info(f"{path}/zarr.json"))
        except FileNotFoundError:
            return False

    return with_retries(look)


class Placer:
    """Takes the rows from `start` up to `stop` in order."""

    def __init__(self, array: DraftArray, start: int, stop: int) -> None:
        self._array, self._start, self._stop, self._chunk = array, start, stop, array.metadata.chunks[0]
        self._edges: list[Edge] = []
        self._end = start
        # This holds the rows from `_start` to `_end`, and is used again for every chunk.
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
        """The rows that were not written."""
        if self._end != self._stop:
            raise files_changed()
        return self._edges


class Joiner:
    """Takes the edges of all ranges in order, and writes each chunk that they complete."""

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

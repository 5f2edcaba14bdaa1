"""Handles zarr arrays that the user passes to an estimator, directly or inside a dask collection."""

import io
import pickle
from functools import partial
from typing import Any

import dask
import zarr
from zarr.storage import LocalStore, MemoryStore, ZipStore

from dpoly.files import absolute
from dpoly.sources.arrays import Array
from dpoly.store.chunks import is_written_by_dpoly, require_chunks
from dpoly.store.conventions import as_written, in_memory


def from_user(array: Any) -> Array:
    """Wrap a zarr array that the user opened as an `Array` whose rows workers can read."""
    store = array.store
    if isinstance(store, MemoryStore):
        return in_memory(array)
    where = absolute(store.root) if isinstance(store, LocalStore) else store
    if isinstance(store, ZipStore) and store.path.suffix.lower() == ".zip":
        where = absolute(store.path)
    return as_written(array, where)


def refuse_lost_chunks(value: Any) -> None:
    """Raise an error if `value` reads a zarr array that dpoly wrote and that has lost a chunk.

    Without this check, dask and NumPy would silently read the lost chunk as zeros.
    """
    for array in filter(is_written_by_dpoly, zarr_arrays_in(value)):
        require_chunks(array, array.store)


def zarr_arrays_in(value: Any) -> list[Any]:
    """Return the zarr arrays that `value` reads: itself if it is one, or the inputs of a dask collection."""
    search = _ZarrArrayFinder(io.BytesIO())
    if isinstance(value, zarr.Array) or dask.is_dask_collection(value):
        search.dump(value)
    return [array for array in search.found.values() if array.ndim]


class _ZarrArrayFinder(pickle.Pickler):
    """A pickler that only collects, in `found`, the zarr arrays that it encounters.

    dask has no public way to list a graph's inputs, but pickling visits them all, however the graph is laid
    out.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Record `value` if it is a zarr array, and tell the pickler whether to look inside it.

        None makes the pickler descend, which it does into containers and dask's and xarray's objects. 0 makes
        it skip the value, as for data, functions and the user's own objects.
        """
        if isinstance(value, zarr.Array):
            self.found[id(value)] = value
        is_container = type(value) in (dict, list, tuple, partial)
        return None if is_container or type(value).__module__.startswith(("dask.", "xarray.")) else 0

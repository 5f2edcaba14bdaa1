"""zarr arrays that the user has opened, and gives to an estimator, as they are or behind a dask collection."""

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
    store = array.store
    if isinstance(store, MemoryStore):
        return in_memory(array)
    where = absolute(store.root) if isinstance(store, LocalStore) else store
    if isinstance(store, ZipStore) and store.path.suffix.lower() == ".zip":
        where = absolute(store.path)
    return as_written(array, where)


def refuse_lost_chunks(value: Any) -> None:
    """dask and NumPy would read a chunk that one of dpoly's stores has lost as zeros."""
    for array in filter(is_written_by_dpoly, zarr_arrays_in(value)):
        require_chunks(array, array.store)


def zarr_arrays_in(value: Any) -> list[Any]:
    """The value if it is a zarr array, or those that it reads if it is a dask collection."""
    search = _Search(io.BytesIO())
    if isinstance(value, zarr.Array) or dask.is_dask_collection(value):
        search.dump(value)
    return [array for array in search.found.values() if array.ndim]


class _Search(pickle.Pickler):
    """dask cannot list the inputs of a graph, whose layout is private. Pickling visits them all, in any layout."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        """None makes the pickler look inside a value. Data, functions and the user's own objects are passed over."""
        if isinstance(value, zarr.Array):
            self.found[id(value)] = value
        is_container = type(value) in (dict, list, tuple, partial)
        return None if is_container or type(value).__module__.startswith(("dask.", "xarray.")) else 0

"""zarr arrays that the user has opened, and gives to an estimator."""

from typing import Any

from zarr.storage import LocalStore, MemoryStore, ZipStore

from dpoly.files import absolute
from dpoly.sources.arrays import Array
from dpoly.store.conventions import as_written, in_memory


def from_user(array: Any) -> Array:
    store = array.store
    if isinstance(store, MemoryStore):
        return in_memory(array)
    where = absolute(store.root) if isinstance(store, LocalStore) else store
    if isinstance(store, ZipStore) and store.path.suffix.lower() == ".zip":
        where = absolute(store.path)
    return as_written(array, where)

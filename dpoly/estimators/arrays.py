"""Wraps users' arrays and frames in the `Array` interface, through which a `Source` reads blocks of rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import dask
import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.sources.arrays import Array, InMemory
from dpoly.store.chunks import is_written_by_dpoly, require_chunks, warn_of_absent_chunks
from dpoly.store.given import from_user, zarr_arrays_in
from dpoly.store.versions import Version
from dpoly.store.zarr_arrays import require_visible


class OnDask:
    """A dask array behind the `Array` interface.

    An array whose chunk sizes are unknown is computed and persisted at once, in order to learn them.
    """

    # A block may start at any row, because dask can split a chunk without reading it twice.
    chunk_rows = 1

    def __init__(self, array: Any) -> None:
        self.given, self._versions = array, [Version(each) for each in zarr_arrays_in(array)]
        self.array = array.persist().compute_chunk_sizes() if np.isnan(array.shape).any() else array
        self.shape, self.dtype = self.array.shape, self.array.dtype

    @cached_property
    def cells(self) -> float:
        """The mean number of stored values in a row. For a sparse array, finding it takes a pass over the data."""
        if not scipy.sparse.issparse(empty_like(self.array)):
            return float(np.prod(self.shape[1:]))
        counts = map(dask.delayed(_stored_values), self.array.to_delayed().ravel())
        return sum(dask.compute(*counts)) / max(self.shape[0], 1)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        """Return the array as blocks of `size` rows, in the form that the backend's tasks take."""
        require_stores(self.given, backend)
        return backend.stage(self.array.rechunk((size, *self.shape[1:]), method="tasks"))

    def verify(self) -> None:
        """Raise an error if any zarr array behind the dask array has changed since this object was made."""
        for version in self._versions:
            version.verify()


def _stored_values(block: Any) -> int:
    return block.nnz


def require_stores(array: Any, backend: Backend) -> None:
    """Check that the zarr arrays behind a dask array have their chunks, and that the workers can see them.

    Without this check, `dask.array.from_zarr` would silently read an absent store or chunk as zeros.
    """
    for each in zarr_arrays_in(array):
        (require_chunks if is_written_by_dpoly(each) else warn_of_absent_chunks)(each, each.store)
        require_visible(each, backend)


def empty_like(value: Any) -> Any:
    """Return an empty value of the type that a dask array, frame or series computes to, or None for non-dask input."""
    if not is_from("dask", value):
        return None
    if hasattr(value, "divisions"):
        from dask.dataframe.utils import make_meta

        return make_meta(value)
    from dask.array.utils import meta_from_array

    return meta_from_array(value)


def is_from(package: str, value: Any) -> bool:
    """Whether the type of `value` is defined in `package`. The package need not be installed or imported."""
    return type(value).__module__.partition(".")[0] == package


def as_array(value: Any) -> Array:
    """Wrap a NumPy, pandas, SciPy sparse, dask or zarr value in the `Array` interface that a `Source` takes."""
    if is_from("zarr", value):
        return from_user(value)
    if dask.is_dask_collection(value):
        return OnDask(frame_array(value) if hasattr(value, "to_dask_array") else value)
    return InMemory(value)


def frame_array(frame: Any) -> Any:
    """Convert a dask frame or series to a dask array, with pandas's extension dtypes turned into NumPy's."""
    empty = np.asarray(empty_like(frame))
    return frame.map_partitions(np.asarray, meta=empty)

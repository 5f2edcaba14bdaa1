"""The arrays and frames that users hold, as the arrays of rows that a `Source` takes."""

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
    """A dask array. One whose chunks have unknown sizes is computed, to learn them."""

    chunk_rows = 1  # dask cuts its chunks without reading any twice

    def __init__(self, array: Any) -> None:
        self.given, self._versions = array, [Version(each) for each in zarr_arrays_in(array)]
        self.array = array.persist().compute_chunk_sizes() if np.isnan(array.shape).any() else array
        self.shape, self.dtype = self.array.shape, self.array.dtype

    @cached_property
    def cells(self) -> float:
        if not scipy.sparse.issparse(empty_like(self.array)):
            return float(np.prod(self.shape[1:]))
        counts = map(dask.delayed(_stored_values), self.array.to_delayed().ravel())
        return sum(dask.compute(*counts)) / max(self.shape[0], 1)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        require_stores(self.given, backend)
        return backend.stage(self.array.rechunk((size, *self.shape[1:]), method="tasks"))

    def verify(self) -> None:
        for version in self._versions:
            version.verify()


def _stored_values(block: Any) -> int:
    return block.nnz


def require_stores(array: Any, backend: Backend) -> None:
    """Check the zarr arrays behind `dask.array.from_zarr`, which read as zeros where their store is absent."""
    for each in zarr_arrays_in(array):
        (require_chunks if is_written_by_dpoly(each) else warn_of_absent_chunks)(each, each.store)
        require_visible(each, backend)


def empty_like(value: Any) -> Any:
    """What a dask array, frame or series computes to, with no rows. None for any other value."""
    if not is_from("dask", value):
        return None
    if hasattr(value, "divisions"):
        from dask.dataframe.utils import make_meta

        return make_meta(value)
    from dask.array.utils import meta_from_array

    return meta_from_array(value)


def is_from(package: str, value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == package


def as_array(value: Any) -> Array:
    """NumPy, pandas, SciPy sparse, dask or zarr."""
    if is_from("zarr", value):
        return from_user(value)
    if dask.is_dask_collection(value):
        return OnDask(frame_array(value) if hasattr(value, "to_dask_array") else value)
    return InMemory(value)


def frame_array(frame: Any) -> Any:
    """A dask frame or series as a dask array, with pandas's own types as NumPy's."""
    empty = np.asarray(empty_like(frame))
    return frame.map_partitions(np.asarray, meta=empty)

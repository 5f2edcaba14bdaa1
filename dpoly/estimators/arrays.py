"""The arrays and frames that users hold, as the arrays of rows that a `Source` takes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import dask
import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.sources.arrays import Array, InMemory
from dpoly.store.given import from_user
from dpoly.store.versions import Version
from dpoly.store.zarr_arrays import require_visible


class OnDask:
    """A dask array. One whose chunks have unknown sizes is computed, to learn them."""

    chunk_rows = 1  # dask cuts its chunks without reading any twice

    def __init__(self, array: Any) -> None:
        self.given, self._versions = array, [Version(each) for each in _zarr_arrays(array)]
        self.array = array.persist().compute_chunk_sizes() if np.isnan(array.shape).any() else array
        self.shape, self.dtype = self.array.shape, self.array.dtype

    @cached_property
    def cells(self) -> float:
        if not scipy.sparse.issparse(self.array._meta):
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
    for each in _zarr_arrays(array):
        require_visible(each, backend)


def _zarr_arrays(array: Any) -> list[Any]:
    layers = (
        layer for name, layer in getattr(array.dask, "layers", {}).items() if name.startswith("original-")
    )
    values = (getattr(value, "value", value) for layer in layers for value in layer.values())
    return [value for value in values if is_from("zarr", value)]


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
    empty = np.asarray(frame._meta)
    return frame.map_partitions(np.asarray, meta=empty)

"""Reads zarr arrays with checks, so that missing data is never silently read as zeros.

zarr returns the fill value for a missing chunk, and therefore for every chunk of a store that has
disappeared.
"""

import hashlib
import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse
import zarr
from zarr.abc.store import RangeByteRequest
from zarr.codecs import ShardingCodec
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore, ZipStore

from dpoly.engine.protocol import Backend
from dpoly.errors import StorageError
from dpoly.files import is_web, with_retries
from dpoly.sources.arrays import spans
from dpoly.store.chunks import (
    can_list,
    chunk_shape,
    chunks_of,
    damaged,
    is_written_by_dpoly,
    require_chunks,
    warn_of_absent_chunks,
)
from dpoly.store.versions import METADATA, Version, reached


def zarr_store(where: Any, read_only: bool = True) -> Any:
    """The zarr store at an absolute path or URL. A store object is passed through."""
    if not isinstance(where, str):
        return where
    if is_web(where) and not where.lower().endswith(".zip"):
        return _HttpStore.from_url(where, {"use_listings_cache": False}, read_only)
    if "://" in where:
        url = f"zip::{where}" if where.lower().endswith(".zip") else where
        return FsspecStore.from_url(url, {"use_listings_cache": False} if url == where else None, read_only)
    return ZipStore(where) if where.lower().endswith(".zip") else LocalStore(where, read_only=read_only)


def for_writing(metadata: Any, place: Any) -> Any:
    """Open an existing array so that every chunk is written, even one that holds only the fill value.

    zarr does not save that setting with the array, so it must be given each time that the array is opened.
    """
    return zarr.Array(zarr.AsyncArray(metadata, place, {"write_empty_chunks": True}))


class _HttpStore(FsspecStore):
    """A zarr store over HTTP, which treats the status 403 for a metadata file as "not found".

    zarr probes for several metadata files, and a server that forbids listing may answer 403 for an absent
    file.
    """

    supports_listing = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return await super().get(key, prototype, byte_range)
        except Exception as error:
            if getattr(error, "status", None) == 403 and key.endswith((*METADATA, ".zmetadata")):
                return None
            raise

    async def exists(self, key: str) -> bool:
        """Unlike zarr's method, this raises if the server fails, and does not report the file as absent."""
        return await self.fs._exists(f"{self.path}/{key}", strict=True)


class _Checked(WrapperStore[Any]):
    """A store wrapper that raises OSError for a lost or truncated chunk.

    With `complete`, every chunk must exist. With `blosc`, a chunk must be as long as its Blosc header says,
    because Blosc would otherwise read past the end of the buffer.
    """

    complete = blosc = False

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return self._checked(key, await super().get(key, prototype, byte_range))

    def get_sync(self, key: str, **options: Any) -> Any:
        """Apply the same checks to synchronous reads, which the fused codec pipeline of newer zarr versions uses."""
        wrapper: Any = super()
        return self._checked(key, wrapper.get_sync(key, **options))

    def _checked(self, key: str, value: Any) -> Any:
        if key.endswith(METADATA):
            return value
        if value is None and self.complete:
            raise OSError("it is missing")
        if (
            value is not None
            and self.blosc
            and len(value) < max(int.from_bytes(value[12:16].to_bytes(), "little"), 16)
        ):
            raise OSError("it is cut short")
        return value


@dataclass(frozen=True)
class Address:
    """The location of a zarr array, in a picklable form from which any process can read its rows.

    `where` is the store and `path` the array within it. `complete` says that every chunk must exist.
    `opening` is a token that is new each time the driver opens the array. Each process caches the array's
    metadata under that token, so it never reuses metadata from an earlier opening.
    """

    where: Any
    path: str
    zarr_format: Any
    complete: bool
    transposed: bool = False  # If true, the rows lie along the second axis.
    opening: str = field(default_factory=lambda: uuid.uuid4().hex)

    def open(self) -> Any:
        store = _Checked(zarr_store(self.where))
        array = zarr.open_array(store, path=self.path, zarr_format=self.zarr_format)
        is_sharded = any(isinstance(codec, ShardingCodec) for codec in getattr(array.metadata, "codecs", ()))
        last = array.compressors[-1] if array.compressors and not is_sharded else None
        store.complete, store.blosc = self.complete, type(last).__name__.startswith("Blosc")
        return array

    def read(self, start: int, stop: int) -> Any:
        try:
            return with_retries(
                lambda: self._rows(_opened(self) if isinstance(self.where, str) else self.open(), start, stop)
            )
        except Exception:  # Filesystems and codecs each raise their own exception types.
            return self._read_or_explain(start, stop)

    def _rows(self, array: Any, start: int, stop: int) -> Any:
        return array[:, start:stop].T if self.transposed else array[start:stop]

    def _read_or_explain(self, start: int, stop: int) -> Any:
        """Try a failed read once more, and if it fails again, raise an error that names the chunk at fault."""
        try:
            array = self.open()
        except Exception as error:
            raise StorageError(
                f"Cannot open {self.path} in {self.where} ({error}). Was the store moved, or is it down?"
            ) from error
        try:
            return self._rows(array, start, stop)
        except Exception as failure:
            for key, region in chunks_of(array, *((0, array.shape[0]) if self.transposed else (start, stop))):
                try:
                    array[region]
                except Exception as error:
                    raise damaged(key, self.where, error) from error
            raise StorageError(
                f"Reading {self.where} keeps failing ({failure}). Check the storage."
            ) from failure


@lru_cache(maxsize=64)
def _opened(address: Address) -> Any:
    return address.open()


def reader(read: Callable[[int, int], Any], start: int, stop: int) -> Any:
    """Return a handle: a function without arguments that reads rows `start` to `stop`."""
    return partial(read, start, stop)


class InZarr:
    """An `Array` over a dense zarr array. With `complete`, a missing chunk is an error and not a warning."""

    def __init__(self, array: Any, where: Any, complete: bool, transposed: bool = False) -> None:
        complete = complete or is_written_by_dpoly(array)
        self.address = Address(where, array.path, array.metadata.zarr_format, complete, transposed)
        self.array, self.shape, self.dtype = array, array.shape[:: -1 if transposed else 1], array.dtype
        self.cells = float(math.prod(self.shape[1:]))
        self.chunk_rows = chunk_shape(array)[transposed] if array.ndim else 1
        self._version = Version(array, where)

    def verify(self) -> None:
        self._version.verify()

    def prepare(self, backend: Backend) -> None:
        """Check for missing chunks, and require every worker to see the same array as this process."""
        if not self.address.complete:
            warn_of_absent_chunks(self.array, self.address.where)
        # If the files cannot be listed, a missing chunk raises its error later, when it is read.
        elif can_list(self.array):
            require_chunks(self.array, self.address.where)
        require_visible(self.array, backend, self.address.where)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return spans(self.handles(backend), self.shape[0], size)

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        """Check the array, and return a function that maps (start, stop) to a handle for reading those rows."""
        self.prepare(backend)
        return partial(reader, self.address.read)


class SparseInZarr:
    """An `Array` over a CSR matrix, which is stored as a zarr group with the arrays data, indices and indptr."""

    chunk_rows = 1

    def __init__(self, group: Any, where: Any, complete: bool) -> None:
        self.parts = [InZarr(group[name], where, complete) for name in ("data", "indices", "indptr")]
        self.shape, self.dtype = tuple(group.attrs["shape"]), self.parts[0].dtype
        self.cells = self.parts[0].shape[0] / max(self.shape[0], 1)

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return spans(self.handles(backend), self.shape[0], size)

    def verify(self) -> None:
        for part in self.parts:
            part.verify()

    def handles(self, backend: Backend) -> Callable[[int, int], Any]:
        for part in self.parts:
            part.prepare(backend)
        addresses = [part.address for part in self.parts]
        return partial(reader, partial(_read_csr, addresses, self.shape[1]))


def _read_csr(addresses: list[Address], width: int, start: int, stop: int) -> Any:
    indptr = addresses[2].read(start, stop + 1)
    data, indices = (address.read(int(indptr[0]), int(indptr[-1])) for address in addresses[:2])
    return scipy.sparse.csr_array(
        (data, indices, (indptr - indptr[0]).astype(np.int32)), (stop - start, width)
    )


def require_visible(array: Any, backend: Backend, where: Any = None) -> None:
    """Require every worker to read the same metadata and first chunk of this array as this process does."""
    where = array.store if where is None else where
    keys = [f"{array.path}/{name}".lstrip("/") for name in METADATA[:2]] + list(METADATA[:1])
    keys += [key for key, _ in itertools.islice(chunks_of(array, 0, 1), 1)]
    backend.require(_complaint, where, keys, reached(where, partial(_digest, where, keys)))


def _digest(where: Any, keys: list[str]) -> list[str | None]:
    """Return a SHA-256 hash for each of `keys`, or None if it is absent. Only a chunk's first 4 KiB are hashed."""

    async def head(place: Any) -> Any:
        if place.path.endswith(METADATA):
            return await place.get()
        if not await place.exists():
            return None
        # Some stores, such as Icechunk's, refuse a range that goes past the end.
        return await place.get(
            byte_range=RangeByteRequest(0, min(await place.store.getsize(place.path), 4096))
        )

    async def read() -> list[Any]:
        root = await StorePath.open(zarr_store(where), "")
        return [await head(root / key) for key in keys]

    return [None if value is None else hashlib.sha256(value.to_bytes()).hexdigest() for value in sync(read())]


def _complaint(where: Any, keys: list[str], expected: list[str | None]) -> str | None:
    """On a worker, return a message if the store's files do not have the `expected` hashes, and otherwise None."""
    remedy = "Put the store on a shared disk or on object storage, under the same absolute path for all."
    try:
        seen = with_retries(partial(_digest, where, keys))
    # Each filesystem raises its own exception types.
    except Exception as error:
        return f"cannot see the store {where} ({error}). {remedy}"
    if seen == expected:
        return None
    return f"{'sees another store at' if any(seen) else 'cannot see the store'} {where}. {remedy}"

"""Detects that a zarr array was replaced or modified while a job was reading it.

The driver lists the array's files when it opens the array, and again after the workers have read from it.
Only the two listings are compared, so the clocks of different machines need not agree.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, WrapperStore, ZipStore

from dpoly.errors import DpolyError, StorageError
from dpoly.files import is_web, with_retries

T = TypeVar("T")
METADATA = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
# These fields of an fsspec listing change when a file is rewritten. Each filesystem reports some of them.
_STAMPS = ("size", "ETag", "etag", "LastModified", "Last-Modified", "last_modified", "generation", "mtime")


class Version:
    """A hash of the listing of an array's files, taken at creation. `verify` raises if the listing has changed."""

    def __init__(self, array: Any, where: Any = None) -> None:
        self._store, self._path = unwrapped(array.store), array.path
        self._where = where or self._store
        self._chunk = array.metadata.encode_chunk_key((0,) * array.ndim)
        self._digest = self._now()

    def verify(self) -> None:
        if self._now() != self._digest:
            raise changed(self._where)

    def _now(self) -> bytes:
        return reached(self._where, self._listed)

    def _listed(self) -> bytes:
        digest = hashlib.sha256()
        for stamp in self._stamps():
            digest.update(repr(stamp).encode())
        return digest.digest()

    def _stamps(self) -> Iterator[Any]:
        store = self._store
        if isinstance(store, LocalStore):
            yield from _on_disk(store.root / self._path)
        elif isinstance(store, ZipStore):
            yield _stamp(store.path.stat())
        elif isinstance(store, FsspecStore):
            files = sync(self._remote_files(store))
            yield from ((name, [files[name].get(key) for key in _STAMPS]) for name in sorted(files))

    async def _remote_files(self, store: FsspecStore) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of each of the array's files, by name.

        A web server may not list its files, so over HTTP only the metadata and the first chunk are examined.
        """
        folder = f"{store.path}/{self._path}".rstrip("/")
        store.fs.invalidate_cache()
        if not is_web(folder):
            return await store.fs._find(folder, detail=True)
        names = [f"{folder}/{name}" for name in (*METADATA[:2], self._chunk)]
        return {name: await _web_file(store.fs, name) for name in names}


def unwrapped(store: Any) -> Any:
    """Return the zarr store inside any `WrapperStore` layers. zarr documents `_store` as the wrapped store."""
    return unwrapped(store._store) if isinstance(store, WrapperStore) else store


async def _web_file(fs: Any, url: str) -> dict[str, Any]:
    """Return fsspec's details of the file at an HTTP URL, or {} if the file is absent.

    fsspec raises FileNotFoundError for any failure. Only the statuses 403 and 404 are taken to mean that the
    file is absent, and other failures are raised.
    """
    try:
        return await fs._info(url)
    except FileNotFoundError as error:
        if getattr(error.__cause__, "status", None) in (403, 404):
            return {}
        raise error.__cause__ or error from None


def reached(where: Any, read: Callable[[], T]) -> T:
    """Return `read()`, with retries. A lasting failure is raised as a StorageError that names `where`.

    `read` should do nothing but access storage, since any exception is reported as a storage failure.
    """
    try:
        return with_retries(read)
    except Exception as error:  # Each filesystem raises its own exception types.
        raise StorageError(f"Cannot reach {where} ({error}). Check the storage.") from error


def changed(where: Any) -> DpolyError:
    """Return the error to raise when the store `where` changed while it was being read."""
    return DpolyError(
        f"The store {where} was replaced or changed while it was being read, so the result could mix two versions. "
        "Run the command again."
    )


def _on_disk(folder: Path | str) -> Iterator[Any]:
    """Yield the name, size and modification time of each file under `folder`, except unrelated hidden files."""
    with os.scandir(folder) as listed:
        entries = sorted(listed, key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir():
            yield from _on_disk(entry.path)
        elif not entry.name.startswith(".") or entry.name in METADATA:
            yield entry.name, _stamp(entry.stat())


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Return a file's size and modification time, by which a change is detected.

    The inode number is not used, because a FUSE mount may give the same file a new one at any time.
    """
    return status.st_size, status.st_mtime_ns

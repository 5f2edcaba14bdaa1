"""Lists the chunks that a zarr array should have, and checks that they exist.

zarr silently returns the fill value for a missing chunk. dpoly writes every chunk, even one that holds only
the fill value, so a chunk that is missing from one of dpoly's arrays has been lost.
"""

import asyncio
import bisect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import zarr
from zarr.codecs import Crc32cCodec
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from dpoly.errors import StorageError
from dpoly.files import is_web
from dpoly.store.versions import reached, unwrapped

MAX_ARRAY_DEPTH = (
    2  # An array of dpoly's, such as X/data, lies at most this many levels below its store's root.
)


def chunk_sizes(array: Any) -> Sequence[Sequence[int]]:
    """Return, for each axis, the lengths along that axis of the stored objects (chunks, or shards if sharded)."""
    # From zarr 3.2, the chunks along one axis may have different lengths.
    if hasattr(array, "write_chunk_sizes"):
        return array.write_chunk_sizes
    return [
        [min(size, extent - start) for start in range(0, extent, size)]
        for extent, size in zip(array.shape, array.shards or array.chunks, strict=True)
    ]


def chunk_shape(array: Any) -> tuple[int, ...]:
    """Return the chunk shape. If the chunks differ in shape, return their greatest length along each axis."""
    try:
        return array.chunks
    except NotImplementedError:
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def chunks_of(array: Any, start: int, stop: int) -> Iterator[tuple[str, tuple[slice, ...]]]:
    """Yield the storage key and the array slices of each chunk or shard that overlaps rows `start` to `stop`."""
    edges = [list(itertools.accumulate(sizes, initial=0)) for sizes in chunk_sizes(array)]
    ranges = [range(len(each) - 1) for each in edges]
    ranges[0] = ranges[0][bisect.bisect_right(edges[0], start) - 1 : bisect.bisect_left(edges[0], stop)]
    for place in itertools.product(*ranges):
        key = f"{array.path}/{array.metadata.encode_chunk_key(place)}".lstrip("/")
        yield key, tuple(slice(each[i], each[i + 1]) for i, each in zip(place, edges, strict=True))


def is_written_by_dpoly(array: Any) -> bool:
    """Return whether a zarr array has CRC32C checksums and lies inside a store that dpoly wrote.

    The user may have opened the array by its own path, so the folders above it are searched for the store's
    root.
    """
    if not any(isinstance(codec, Crc32cCodec) for codec in array.compressors):
        return False
    return any(
        reached(array.store, partial(_is_dpoly_group, *place))
        for place in itertools.islice(_parent_folders(array), MAX_ARRAY_DEPTH)
    )


def _parent_folders(array: Any) -> Iterator[tuple[Any, str]]:
    """Yield (zarr store, path) for each folder above an array, starting with the nearest."""
    for path in PurePosixPath(array.path).parents:
        yield array.store, "/".join(path.parts)
    if isinstance(store := unwrapped(array.store), LocalStore):
        yield from ((LocalStore(root, read_only=True), "") for root in store.root.resolve().parents)
    elif isinstance(store, FsspecStore):
        root = store.path.rstrip("/")
        while (root := root.rpartition("/")[0]) and not root.endswith("/"):
            yield FsspecStore(store.fs, read_only=True, path=root), ""


def _is_dpoly_group(store: Any, path: str) -> bool:
    """Return whether `path` is a zarr group with dpoly's attribute. An unreadable folder counts as false."""
    with suppress(FileNotFoundError, PermissionError, ValueError):
        return (
            "dpoly"
            in zarr.open_group(store, path=path, mode="r", zarr_format=3, use_consolidated=False).attrs
        )
    return False


def can_list(array: Any) -> bool:
    """Return whether the array's files can be listed. Over HTTP they cannot, even if zarr's store claims so."""
    store = unwrapped(array.store)
    return array.store.supports_listing and not (isinstance(store, FsspecStore) and is_web(store.path))


def require_chunks(array: Any, where: Any) -> None:
    """Raise StorageError if any chunk of the array is missing. `where` names the store in the message."""
    for key in _absent(array, where)[0][:1]:
        raise damaged(key, where, "it is missing")


def warn_of_absent_chunks(array: Any, where: Any) -> None:
    """Warn if an array that dpoly did not write has absent chunks.

    This is not an error, because other writers omit chunks that hold only the fill value.
    """
    # AnnData's mask and codes arrays often hold only zeros, so their absent chunks are expected.
    if not can_list(array) or array.path.endswith(("/mask", "/codes")):
        return
    absent, total = _absent(array, where)
    if absent:
        warnings.warn(
            f"{len(absent)} of the {total} chunks of {array.path or 'the array'} in {where} are absent, and read "
            f"as {array.fill_value}. zarr does not write a chunk that holds only that value; if these held more, "
            "restore them.",
            stacklevel=2,
        )


def _absent(array: Any, where: Any) -> tuple[list[str], int]:
    """The keys of the chunks that are absent, and how many chunks there are in all."""
    wanted = [key for key, _ in chunks_of(array, 0, array.shape[0])]

    async def present() -> set[str]:
        if can_list(array):
            return {key async for key in array.store.list_prefix(array.path)}
        return set(itertools.compress(wanted, await asyncio.gather(*map(array.store.exists, wanted))))

    found = reached(where, lambda: sync(present()))
    return [key for key in wanted if key not in found], len(wanted)


def damaged(key: str, where: Any, cause: object) -> StorageError:
    """Return the error to raise for a chunk that is missing or cannot be decoded."""
    return StorageError(
        f"Chunk {key} of {where} cannot be read ({cause}). Check the storage, restore the chunk from a "
        "copy, or make the store again."
    )

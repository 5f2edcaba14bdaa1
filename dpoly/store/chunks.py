"""Which chunks a zarr array should have, and whether it has them.

zarr gives the fill value for a missing chunk. dpoly writes every chunk, so in its arrays a missing one has been lost.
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

DEPTH = 2  # An array of dpoly's, such as X/data, lies at most this many levels below its store's root.


def chunk_sizes(array: Any) -> Sequence[Sequence[int]]:
    """For each axis, the lengths of the stored objects along it, which are chunks or shards."""
    if hasattr(array, "write_chunk_sizes"):  # Since zarr 3.2 the lengths may differ.
        return array.write_chunk_sizes
    return [
        [min(size, extent - start) for start in range(0, extent, size)]
        for extent, size in zip(array.shape, array.shards or array.chunks, strict=True)
    ]


def chunk_shape(array: Any) -> tuple[int, ...]:
    """The shape of the chunks, or where they differ their greatest length along each axis."""
    try:
        return array.chunks
    except NotImplementedError:
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def chunks_of(array: Any, start: int, stop: int) -> Iterator[tuple[str, tuple[slice, ...]]]:
    """The key and the region of each stored object that holds some of these rows."""
    edges = [list(itertools.accumulate(sizes, initial=0)) for sizes in chunk_sizes(array)]
    ranges = [range(len(each) - 1) for each in edges]
    ranges[0] = ranges[0][bisect.bisect_right(edges[0], start) - 1 : bisect.bisect_left(edges[0], stop)]
    for place in itertools.product(*ranges):
        key = f"{array.path}/{array.metadata.encode_chunk_key(place)}".lstrip("/")
        yield key, tuple(slice(each[i], each[i + 1]) for i, each in zip(place, edges, strict=True))


def is_written_by_dpoly(array: Any) -> bool:
    """Whether an array has dpoly's checksums, and lies in one of its stores. It may have been opened on its own."""
    if not any(isinstance(codec, Crc32cCodec) for codec in array.compressors):
        return False
    return any(
        reached(array.store, partial(_is_dpoly_group, *place))
        for place in itertools.islice(_above(array), DEPTH)
    )


def _above(array: Any) -> Iterator[tuple[Any, str]]:
    """The store and the path of each folder above an array, from the nearest on."""
    for path in PurePosixPath(array.path).parents:
        yield array.store, "/".join(path.parts)
    if isinstance(store := unwrapped(array.store), LocalStore):
        yield from ((LocalStore(root, read_only=True), "") for root in store.root.resolve().parents)
    elif isinstance(store, FsspecStore):
        root = store.path.rstrip("/")
        while (root := root.rpartition("/")[0]) and not root.endswith("/"):
            yield FsspecStore(store.fs, read_only=True, path=root), ""


def _is_dpoly_group(store: Any, path: str) -> bool:
    """A folder that is no group, or that the user may not read, is none of dpoly's stores."""
    with suppress(FileNotFoundError, PermissionError, ValueError):
        return (
            "dpoly"
            in zarr.open_group(store, path=path, mode="r", zarr_format=3, use_consolidated=False).attrs
        )
    return False


def can_list(array: Any) -> bool:
    """A web server may not list its files, whatever zarr's store claims."""
    store = unwrapped(array.store)
    return array.store.supports_listing and not (isinstance(store, FsspecStore) and is_web(store.path))


def require_chunks(array: Any, where: Any) -> None:
    """Refuse an array that lacks a chunk."""
    for key in _absent(array, where)[0][:1]:
        raise damaged(key, where, "it is missing")


def warn_of_absent_chunks(array: Any, where: Any) -> None:
    """For an array that dpoly did not write, in which an absent chunk may or may not have been lost."""
    if not can_list(array) or array.path.endswith(("/mask", "/codes")):  # AnnData's are often all zeros.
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
    return StorageError(
        f"Chunk {key} of {where} cannot be read ({cause}). Check the storage, restore the chunk from a "
        "copy, or make the store again."
    )

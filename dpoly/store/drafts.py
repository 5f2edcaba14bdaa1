"""Writes a store under a temporary name, and moves it to its final location once it is complete.

The store under its temporary name is called a draft.
"""

import asyncio
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, TransposeCodec
from zarr.core.sync import sync

from dpoly.errors import DpolyError
from dpoly.files import (
    Kept,
    Location,
    absolute,
    naming_a_full_disk,
    partial_name,
    writable_filesystem,
    write_file,
)
from dpoly.migrations import FORMAT
from dpoly.models.schema import Schema
from dpoly.store.opening import is_store
from dpoly.store.replacing import discard, group_metadata, put_in_place
from dpoly.store.zarr_arrays import for_writing, zarr_store

# A chunk of a dense array holds at most about this many values.
CHUNK_CELLS = 2**21
# `Draft.write` cuts a one-dimensional array into chunks of this many rows.
VECTOR_CHUNK_ROWS = 2**14
# A chunk of a CSR matrix's `data` or `indices` array holds this many values.
SPARSE_CHUNK = 2**20
# This many bytes of an array are compressed as a trial, to decide whether to use Blosc's byte shuffle.
SAMPLE_BYTES = 2**18
_INCOMPLETE = {"format": FORMAT, "complete": False}
# A list of more strings than this, such as a column's categories, is stored as a zarr array and not in the
# schema's JSON.
INLINE_VALUES = 1000


def chunk_rows_for(width: int) -> int:
    """Return the number of rows in a chunk of an array with `width` columns.

    The number is a power of 2, like the number of rows in a fit's blocks, so that chunks and blocks align.
    """
    return min(2 ** int(math.log2(max(CHUNK_CELLS // (width + 4), 1))), 2**16)


class Draft:
    """A store that is being written. Readers refuse it as incomplete until `create_store` has finished it."""

    def __init__(self, url: str) -> None:
        self.url, self.schema = url, Schema(0)
        self.writers = ThreadPoolExecutor(2, "dpoly-write")
        self.group = zarr.create_group(zarr_store(url, read_only=False), attributes={"dpoly": _INCOMPLETE})

    def array(
        self, name: str, shape: tuple[int, ...], dtype: Any, chunk_rows: int | None = None, sample: Any = None
    ) -> Any:
        """Create a compressed array in which every chunk is written, even if empty, and has a checksum.

        `sample` is some of the array's rows, from which the compression settings are chosen.
        """
        if chunk_rows is None:
            chunk_rows = (
                SPARSE_CHUNK if name in ("X/data", "X/indices") else chunk_rows_for(math.prod(shape[1:]))
            )
        text = np.dtype(dtype).kind in "UOT"
        # A table with categories or dates is stored column by column and compressed with zstd. Category codes
        # and day numbers repeat down a column and need few bits, which zstd's entropy coder exploits and LZ4
        # does not.
        by_column = len(shape) == 2 and not self.schema.is_plain and not self.schema.has_vectors
        return self.group.create_array(
            name,
            shape=shape,
            dtype=str if text else dtype,
            chunks=(chunk_rows, *shape[1:]),
            filters=[TransposeCodec(order=(1, 0))] if by_column else None,
            compressors=[
                BloscCodec(
                    cname="zstd" if by_column else "lz4",
                    clevel=1 if by_column else 3,
                    shuffle="shuffle" if not text and _shuffle_pays(sample) else "noshuffle",
                ),
                Crc32cCodec(),
            ],
            config={"write_empty_chunks": True},
        )

    def write(self, name: str, values: Any) -> None:
        self.array(name, values.shape, values.dtype, VECTOR_CHUNK_ROWS if values.ndim == 1 else None)[...] = (
            values
        )

    def with_arrays(self, value: Any, name: str) -> Any:
        """Write each long list of strings in the JSON `value` as a zarr array, and return the remaining JSON.

        In the result, {"$array": array name} stands for each such list. The arrays' names start with `name`.
        """
        if isinstance(value, dict):
            return {key: self.with_arrays(item, f"{name}.{key}") for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        if len(value) <= INLINE_VALUES or not isinstance(value[0], str):
            return [self.with_arrays(item, f"{name}.{i}") for i, item in enumerate(value)]
        self.array(name, (len(value),), object, 2**18)[...] = np.array(value, object)
        return {"$array": name}

    def final_metadata(self) -> bytes:
        """Return the contents of the root zarr.json, which holds the schema and marks the store as complete."""
        schema = self.with_arrays(self.schema.to_json(), "schema")
        own = {"id": uuid.uuid4().hex, "format": FORMAT, "complete": True, "schema": schema}
        return group_metadata({**self.group.attrs, "dpoly": own})

    def reopen(self, name: str) -> Any:
        """Open one of the draft's existing arrays for further writing."""
        array: Any = self.group[name]
        return for_writing(array.metadata, array.store_path)

    def rewrite(self, name: str, change: Callable[..., Any]) -> None:
        """Replace the rows of the array `name` by `change(rows)` in place, a few chunks at a time."""
        _copy(self.group[name], self.reopen(name), change)

    def retype(self, name: str, dtype: Any, change: Callable[..., Any] | None = None) -> None:
        """Replace the array `name` by one of another dtype. `change(rows)` gives the new values, or else a
        cast does.
        """
        cast = partial(np.asarray, dtype=dtype)
        # zarr cannot rename an array, so the values are copied to a temporary array and then back to the old
        # name.
        for old, new, convert in ((name, "_copy", change or cast), ("_copy", name, cast)):
            source: Any = self.group[old]
            _copy(source, self.array(new, source.shape, dtype), convert)
            del self.group[old]


def _shuffle_pays(sample: Any) -> bool:
    """Return whether Blosc's byte shuffle is worth using, from a trial compression of `sample`.

    The shuffle groups the bytes of numbers by significance, and takes most of the time of a write. It hardly
    shrinks values that use all their digits, such as embeddings. Without a large enough sample, the answer is
    true.
    """
    if sample is None or sample.nbytes < SAMPLE_BYTES:
        return True
    values = sample.ravel()[: SAMPLE_BYTES // sample.itemsize]
    return len(numcodecs.Blosc("lz4", 3, numcodecs.Blosc.SHUFFLE).encode(values)) < 0.9 * values.nbytes


def _copy(source: Any, target: Any, change: Callable[..., Any]) -> None:
    step = 4 * target.chunks[0]
    for start in range(0, source.shape[0], step):
        target[start : start + step] = change(source[start : start + step])


class Appender:
    """Appends rows to an array of a draft.

    Rows are buffered until they fill a chunk, so each chunk is written once. A background thread does the
    writing while more rows arrive.
    """

    def __init__(self, draft: Draft, name: str, chunk_rows: int | None = None) -> None:
        self._draft, self._name, self._chunk_rows = draft, name, chunk_rows
        self._array: Any = None
        self._waiting: list[Any] = []
        self._writing: Future[None] | None = None

    def append(self, values: Any) -> None:
        if self._array is None:
            self._array = self._draft.array(
                self._name, (0, *values.shape[1:]), values.dtype, self._chunk_rows, values
            )
        self._waiting.append(values)
        rows, chunk = sum(map(len, self._waiting)), self._array.chunks[0]
        if rows >= chunk:
            self._flush(rows - rows % chunk)

    def close(self) -> None:
        if self._waiting:
            self._flush(sum(map(len, self._waiting)))
        if self._writing is not None:
            self._writing.result()

    def _flush(self, rows: int) -> None:
        values = np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting = [values[rows:]]
        if self._writing is not None:
            self._writing.result()
        self._writing = self._draft.writers.submit(self._write, values[:rows]) if rows else None

    def _write(self, values: Any) -> None:
        self._array.append(values)


def check_store_target(location: Location, overwrite: bool) -> None:
    """Raise an error if a store cannot or may not be written at `location`."""
    fs, path = writable_filesystem(location)
    if path.lower().endswith(".zip"):
        raise DpolyError(f"dpoly reads zipped stores but writes folders. Leave .zip out of {location}.")
    if not fs.exists(path) or fs.isdir(path) and not fs.ls(path):
        return
    if not is_store(location):
        raise DpolyError(
            f"{location} exists and is not a store, so dpoly will not replace it. Choose another name."
        )
    if not overwrite:
        raise DpolyError(f"{location} already exists. Choose another name, or pass --overwrite.")


@contextmanager
def create_store(location: Location, overwrite: bool = False) -> Iterator[Draft]:
    """Yield a draft to write to under a temporary name, and move it to `location` once it is complete."""
    with create_stores([location], overwrite) as (draft,):
        yield draft


@contextmanager
def create_stores(locations: Sequence[Location], overwrite: bool) -> Iterator[list[Draft]]:
    """Yield a draft for each of several stores that belong together, such as a training and a test store.

    If writing fails, all drafts are deleted. No store is moved into place until all are complete, and a
    failure after that point deletes none of them.
    """
    for location in locations:
        check_store_target(location, overwrite)
    urls = {partial_name(url): url for url in map(absolute, locations)}
    try:
        with naming_a_full_disk(" and ".join(map(str, locations))):
            with ExitStack() as stack:
                drafts = list(map(Draft, urls))
                for draft in drafts:
                    stack.enter_context(draft.writers)
                yield drafts
            marks = {draft.url: draft.final_metadata() for draft in drafts}
    except BaseException:
        sync(_await_pending_writes())
        for name in urls:
            discard(name)
        raise
    try:
        _write_final_metadata(marks)
        for name in marks:
            put_in_place(name, urls.pop(name), overwrite)
    except BaseException as error:
        for name, url in urls.items():
            error.add_note(f"The store for {url} is in {name}.")
        raise


def _write_final_metadata(marks: dict[str, bytes]) -> None:
    """Write each draft's final zarr.json. `marks` maps a draft's URL to that file's contents.

    If the storage refuses the file, it is saved on this machine, and the error says where to copy it. The
    draft needs nothing else to be complete.
    """
    failures = []
    for draft, mark in marks.items():
        try:
            write_file(f"{draft}/zarr.json", mark, overwrite=True)
        except Kept as error:
            failures.append(f"{error.reason} Copy {error.kept} there, which completes the store.")
    if failures:
        raise DpolyError("\n".join(failures))


async def _await_pending_writes() -> None:
    """Wait up to 10 seconds for zarr's pending writes.

    Those writes continue after an interruption or an error, and would recreate a folder that had been
    removed.
    """
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=10)


@contextmanager
def scratch_store(near: Location) -> Iterator[str]:
    """Yield a temporary store location beside `near`, and delete whatever is there afterwards."""
    url = partial_name(absolute(near))
    try:
        yield url
    finally:
        discard(url)

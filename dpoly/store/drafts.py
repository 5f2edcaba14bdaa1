"""Writing a store under another name, until it is whole."""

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

CHUNK_CELLS = 2**21
VECTOR_CHUNK_ROWS = 2**14
SPARSE_CHUNK = 2**20
SAMPLE_BYTES = 2**18
_INCOMPLETE = {"format": FORMAT, "complete": False}
INLINE_VALUES = 1000  # A longer vocabulary is an array of its own, and not part of the schema's JSON.


def chunk_rows_for(width: int) -> int:
    """A power of 2, so that chunks tile the blocks of a fit."""
    return min(2 ** int(math.log2(max(CHUNK_CELLS // (width + 4), 1))), 2**16)


class Draft:
    """A store being written. It is refused as incomplete until `create_store` has finished it."""

    def __init__(self, url: str) -> None:
        self.url, self.schema = url, Schema(0)
        self.writers = ThreadPoolExecutor(2, "dpoly-write")
        self.group = zarr.create_group(zarr_store(url, read_only=False), attributes={"dpoly": _INCOMPLETE})

    def array(
        self, name: str, shape: tuple[int, ...], dtype: Any, chunk_rows: int | None = None, sample: Any = None
    ) -> Any:
        """A new array, whose every chunk is written and carries a checksum. `sample` is some of its rows."""
        if chunk_rows is None:
            chunk_rows = (
                SPARSE_CHUNK if name in ("X/data", "X/indices") else chunk_rows_for(math.prod(shape[1:]))
            )
        text = np.dtype(dtype).kind in "UOT"
        # Codes and days repeat down a column, and take few bits, which only an entropy coder makes use of.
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
        """A JSON value, with each long list of text written as an array, for which {"$array": name} stands."""
        if isinstance(value, dict):
            return {key: self.with_arrays(item, f"{name}.{key}") for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        if len(value) <= INLINE_VALUES or not isinstance(value[0], str):
            return [self.with_arrays(item, f"{name}.{i}") for i, item in enumerate(value)]
        self.array(name, (len(value),), object, 2**18)[...] = np.array(value, object)
        return {"$array": name}

    def final_metadata(self) -> bytes:
        """The zarr.json that marks the store as whole."""
        schema = self.with_arrays(self.schema.to_json(), "schema")
        own = {"id": uuid.uuid4().hex, "format": FORMAT, "complete": True, "schema": schema}
        return group_metadata({**self.group.attrs, "dpoly": own})

    def reopen(self, name: str) -> Any:
        """An array to write more to."""
        array: Any = self.group[name]
        return for_writing(array.metadata, array.store_path)

    def rewrite(self, name: str, change: Callable[..., Any]) -> None:
        _copy(self.group[name], self.reopen(name), change)

    def retype(self, name: str, dtype: Any, change: Callable[..., Any] | None = None) -> None:
        """`change` gives the new values, which by default are the old ones."""
        cast = partial(np.asarray, dtype=dtype)
        # zarr cannot rename an array, so it is copied twice.
        for old, new, convert in ((name, "_copy", change or cast), ("_copy", name, cast)):
            source: Any = self.group[old]
            _copy(source, self.array(new, source.shape, dtype), convert)
            del self.group[old]


def _shuffle_pays(sample: Any) -> bool:
    """Grouping the bytes of numbers by their significance takes most of the time of a write. It hardly shrinks
    values that use all their digits, such as embeddings."""
    if sample is None or sample.nbytes < SAMPLE_BYTES:
        return True
    values = sample.ravel()[: SAMPLE_BYTES // sample.itemsize]
    return len(numcodecs.Blosc("lz4", 3, numcodecs.Blosc.SHUFFLE).encode(values)) < 0.9 * values.nbytes


def _copy(source: Any, target: Any, change: Callable[..., Any]) -> None:
    step = 4 * target.chunks[0]
    for start in range(0, source.shape[0], step):
        target[start : start + step] = change(source[start : start + step])


class Appender:
    """Grows an array of a draft. Each chunk is written once, on a thread, while more rows arrive."""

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
    """Write a store under another name, and put it in place once it is whole."""
    with create_stores([location], overwrite) as (draft,):
        yield draft


@contextmanager
def create_stores(locations: Sequence[Location], overwrite: bool) -> Iterator[list[Draft]]:
    """Stores that belong together. None is put in place before all are whole, and from then on none is deleted."""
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
        sync(_writes_in_flight())
        for name in urls:
            discard(name)
        raise
    try:
        _mark_as_whole(marks)
        for name in marks:
            put_in_place(name, urls.pop(name), overwrite)
    except BaseException as error:
        for name, url in urls.items():
            error.add_note(f"The store for {url} is in {name}.")
        raise


def _mark_as_whole(marks: dict[str, bytes]) -> None:
    """A mark that the storage refuses is kept on this machine, since the draft needs nothing else."""
    failures = []
    for draft, mark in marks.items():
        try:
            write_file(f"{draft}/zarr.json", mark, overwrite=True)
        except Kept as error:
            failures.append(f"{error.reason} Copy {error.kept} there, which completes the store.")
    if failures:
        raise DpolyError("\n".join(failures))


async def _writes_in_flight() -> None:
    """zarr's writes go on after an interruption or a first error, and would bring a removed folder back."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=10)


@contextmanager
def scratch_store(near: Location) -> Iterator[str]:
    """A location for a store that is needed only for a while."""
    url = partial_name(absolute(near))
    try:
        yield url
    finally:
        discard(url)

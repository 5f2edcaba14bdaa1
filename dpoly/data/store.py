"""Stores: zarr groups with the arrays X and y, and perhaps weight and group."""

import math
import uuid
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from dpoly.data.columns import Array
from dpoly.data.rounded import ENCODING, GRID, RoundedInZarr
from dpoly.data.source import Source
from dpoly.data.zarr_arrays import InZarr, SparseInZarr, zarr_store
from dpoly.errors import DpolyError
from dpoly.files import Location, absolute, filesystem, partial_name
from dpoly.models.schema import Schema, name_key

FORMAT = 2  # A store that does not need it is written as format 1, which earlier versions read.
CHUNK_CELLS = 2**21
VECTOR_CHUNK_ROWS = 2**14
_MARKS = {"zarr.json", ".zgroup", ".zarray"}
_INCOMPLETE = {"format": 1, "complete": False}


@dataclass(frozen=True)
class Store:
    """`format` is None for a store that dpoly did not write."""

    url: str
    group: Any
    format: int | None
    schema: Schema | None

    def array(self, name: str) -> Array | None:
        node = self.group.get(name)
        if node is None:
            return None
        if isinstance(node, zarr.Array):
            array = InZarr(node, self.url, complete=self.format is not None)
            if self.format and node.attrs.get("encoding") == ENCODING:
                return RoundedInZarr(array, InZarr(self.group[GRID], self.url, complete=True))
            return array
        if name == "X" and node.attrs.get("encoding") == "csr":
            return SparseInZarr(node, self.url, complete=self.format is not None)
        raise DpolyError(f"{name} in {self.url} is a group, and must be an array.")

    def identifiers(self, name: str) -> tuple[str, InZarr]:
        """The heading and the array of a value a row: `name`, or the column imported as the id."""
        imported = self.schema and self.schema.reading.get("id")
        if imported and (name_key(name) == name_key(imported) or name.lstrip("-").isdigit()):
            name, array = imported, self.array("id")
        else:
            array = self.array(name)
        if not isinstance(array, InZarr) or array.shape != (self.source(need_y=False).rows,):
            raise DpolyError(
                f"The store has no array {name!r} with one value a row. Import it with --id {name}."
            )
        if name in ("prediction", "probability"):
            raise DpolyError(f"The output has a column {name!r} of its own. Rename the id column.")
        return name, array

    def source(self, need_y: bool = True) -> Source:
        X, y, weight, group = map(self.array, ("X", "y", "weight", "group"))
        if X is None or need_y and y is None:
            has = ", ".join(sorted(self.group.keys())) or "nothing"
            raise DpolyError(
                f"The store {self.url} has no array {'X' if X is None else 'y'}. It holds: {has}."
            )
        return Source(self.schema or Schema(X.shape[-1] if X.shape else 0), X, y, weight, group)


def is_store(location: Location) -> bool:
    fs, path = filesystem(location)
    if fs.isfile(path):
        return path.lower().endswith(".zip") and _is_zipped_store(fs, path)
    return any(fs.exists(f"{path}/{name}") for name in _MARKS)


def is_unfinished(location: Location) -> bool:
    """Whether there is only a draft, left by a writer that was killed or still runs."""
    fs, path = filesystem(location)
    return not str(location).startswith("http") and not fs.exists(path) and bool(fs.glob(f"{path}.partial-*"))


def _is_zipped_store(fs: Any, path: str) -> bool:
    with fs.open(path) as file:
        return not zipfile.is_zipfile(file) or bool(_MARKS & set(zipfile.ZipFile(file).namelist()))


def open_store(location: Location) -> Store:
    url, (fs, path) = absolute(location), filesystem(location)
    incomplete = DpolyError(
        f"The store {location} is incomplete: writing it was cut off, or goes on. Make it again."
    )
    if not is_store(location):
        if fs.exists(path):
            raise DpolyError(f"{location} is not a zarr store. `dpoly import` makes one from files.")
        raise (
            incomplete if is_unfinished(location) else DpolyError(f"There is no {location}. Check the path.")
        )
    try:
        group = zarr.open_group(zarr_store(url), mode="r", use_consolidated=False)
    except Exception as error:  # zarr, JSON and zip each have their own errors
        raise DpolyError(f"{location} is not a readable zarr group with arrays X and y ({error}).") from error
    if (own := group.attrs.get("dpoly")) is None:
        return Store(url, group, None, None)
    assert isinstance(own, dict)
    if own["format"] > FORMAT:
        raise DpolyError(
            f"{location} has store format {own['format']}, and this dpoly reads up to {FORMAT}. Upgrade dpoly."
        )
    if not own["complete"]:
        raise incomplete
    return Store(url, group, own["format"], Schema.from_json(own["schema"]))


def chunk_rows_for(width: int) -> int:
    """A power of 2, so that chunks tile the blocks of a fit."""
    return min(2 ** int(math.log2(max(CHUNK_CELLS // (width + 4), 1))), 2**16)


class Draft:
    """A store being written. It is refused as incomplete until `create_store` has finished it."""

    def __init__(self, url: str) -> None:
        self.url, self.schema = url, Schema(0)
        self.writers = ThreadPoolExecutor(2, "dpoly-write")
        self.group = zarr.create_group(zarr_store(url, read_only=False), attributes={"dpoly": _INCOMPLETE})

    def array(self, name: str, shape: tuple[int, ...], dtype: Any, chunk_rows: int | None = None) -> Any:
        """A new array, whose every chunk is written and carries a checksum."""
        if chunk_rows is None:
            chunk_rows = chunk_rows_for(math.prod(shape[1:]))
        text = np.dtype(dtype).kind in "UOT"
        return self.group.create_array(
            name,
            shape=shape,
            dtype=str if text else dtype,
            chunks=(chunk_rows, *shape[1:]),
            compressors=[
                BloscCodec(cname="lz4", clevel=3, shuffle="noshuffle" if text else "shuffle"),
                Crc32cCodec(),
            ],
            config={"write_empty_chunks": True},
        )

    def write(self, name: str, values: Any) -> None:
        self.array(name, values.shape, values.dtype, VECTOR_CHUNK_ROWS if values.ndim == 1 else None)[...] = (
            values
        )

    def rewrite(self, name: str, change: Callable[..., Any], *beside: str) -> None:
        """`change` also gets the same rows of the arrays `beside`."""
        _copy(self.group[name], self.group[name], change, *(self.group[other] for other in beside))

    def retype(self, name: str, dtype: Any, change: Callable[..., Any] | None = None) -> None:
        """`change` gives the new values, which by default are the old ones."""
        cast = partial(np.asarray, dtype=dtype)
        for old, new, convert in (
            (name, "_copy", change or cast),
            ("_copy", name, cast),
        ):  # zarr cannot rename
            source: Any = self.group[old]
            _copy(source, self.array(new, source.shape, dtype), convert)
            del self.group[old]


def _copy(source: Any, target: Any, change: Callable[..., Any], *beside: Any) -> None:
    step = 4 * target.chunks[0]
    for start in range(0, source.shape[0], step):
        target[start : start + step] = change(*(each[start : start + step] for each in (source, *beside)))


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
                self._name, (0, *values.shape[1:]), values.dtype, self._chunk_rows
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
    fs, path = filesystem(location)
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
    check_store_target(location, overwrite)
    url = absolute(location)
    draft = Draft(partial_name(url))
    fs, path = filesystem(url)
    _, draft_path = filesystem(draft.url)
    try:
        with draft.writers:
            yield draft
        finished: Any = {
            "id": uuid.uuid4().hex,
            "format": 2 if GRID in draft.group else draft.schema.format,
            "complete": True,
            "schema": draft.schema.to_json(),
        }
        if "://" in url:
            _copy_into_place(fs, draft_path, path)
            zarr.open_group(zarr_store(url, read_only=False), mode="r+").attrs["dpoly"] = finished
        else:
            draft.group.attrs["dpoly"] = finished
            _rename_into_place(fs, draft_path, path)
    finally:
        _remove(fs, draft_path)


def _rename_into_place(fs: Any, draft: str, path: str) -> None:
    old = f"{draft}-old"
    if fs.exists(path):
        fs.mv(path, old)
    fs.mv(draft, path)
    _remove(fs, old)


def _copy_into_place(fs: Any, draft: str, path: str) -> None:
    """Object stores cannot rename. The mark of an incomplete store goes first, so no reader sees a mix."""
    fs.cp_file(f"{draft}/zarr.json", f"{path}/zarr.json")
    if stale := [key for key in fs.find(path) if key != f"{path}/zarr.json"]:
        fs.rm(stale)
    keys = fs.find(draft)
    fs.copy(keys, [path + key.removeprefix(draft) for key in keys])


@contextmanager
def scratch_store(near: Location) -> Iterator[str]:
    """A location for a store that is needed only for a while."""
    url = partial_name(absolute(near))
    try:
        yield url
    finally:
        _remove(*filesystem(url))


def _remove(fs: Any, path: str) -> None:
    fs.invalidate_cache()
    if fs.exists(path):
        fs.rm(path, recursive=True)

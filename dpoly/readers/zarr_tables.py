"""Reads a zarr group as a table. Each 1-D array is a column, and each matrix is a column of vectors."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns.lists import as_lists
from dpoly.columns.profile import Profile
from dpoly.engine.local import LocalBackend
from dpoly.readers.locate import File
from dpoly.readers.roles import Header
from dpoly.readers.stream import PART_BYTES, Options, Request
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables, where_row
from dpoly.sources.arrays import InMemory
from dpoly.sources.matching import conversion, labelled_schema
from dpoly.sources.rows import fetch
from dpoly.store import foreign
from dpoly.store.conventions import as_written, dimensions, is_categorical
from dpoly.store.opening import open_store


def read_as_table(request: Request) -> Tables:
    """Opens zarr groups as tables.

    The labels of each matrix's columns (such as gene names) are saved in the schema as "entry_labels". The
    same matrix in another group is reordered to match them.
    """
    entries = dict(request.like.reading.get("entry_labels", {})) if request.like else {}
    tables = {file.url: _open_table(request.options, entries, file) for file in request.files}
    return Tables(request.files, lambda file: tables[file.url], {"entry_labels": entries})


def row_spans(rows: int, cells: float, chunk_rows: int) -> Iterator[tuple[int, int]]:
    """Yields (start, stop) row ranges of about `PART_BYTES` each, which are multiples of `chunk_rows` rows.

    `cells` is the number of values in a row, each of which is counted as 8 bytes.
    """
    step = max(int(PART_BYTES / 8 / max(cells, 1)) // chunk_rows, 1) * chunk_rows
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _open_table(options: Options, entries: dict[str, list[str]], file: File) -> Opened:
    """Opens one zarr group as a table of those arrays that lie along its row dimension.

    `entries` maps the names of matrices to their column labels. This function adds the matrices that it
    lacks.
    """
    group = open_store(file.url).group
    nodes = {name: node for name, node in foreign.variables(group).items() if foreign.axes_of(node)}
    vectors = [node for name, node in nodes.items() if foreign.axes_of(node) == 1]
    named = (foreign.find(group, name) for name in (*options.target, *options.features))
    # The row dimension is that of a 1-D array named in --target or --features. If there is none, it is the
    # dimension that most 1-D arrays share.
    guides = [node for node in named if node is not None and foreign.axes_of(node) == 1] or sorted(
        vectors, key=lambda node: -sum(dimensions(node) == dimensions(other) for other in vectors)
    )
    axis = dimensions(guides[0])[:1] if guides else ()
    turned = {name: foreign.is_transposed(group, node, list(axis)) for name, node in nodes.items()}
    arrays = {name: as_written(node, file.url, turned[name]) for name, node in nodes.items()}
    rows = (
        as_written(guides[0], file.url).shape[0]
        if guides
        else max((a.shape[0] for a in arrays.values()), default=0)
    )
    if not rows:
        raise NoRows(file.url)
    arrays = {
        name: a
        for name, a in arrays.items()
        if a.shape[0] == rows and set(axis) <= set(dimensions(nodes[name]))
    }
    # The row labels, and AnnData's matrices other than X, are used as features only if an option names them.
    index = group["obs"].attrs["_index"] if foreign.is_anndata(group) else None
    aside = [
        i
        for i, name in enumerate(arrays)
        if name in (*axis, "obs_names", index) or index and name != "X" and len(arrays[name].shape) > 1
    ]
    labels = {}
    for i, (name, array) in enumerate(arrays.items()):
        if len(array.shape) > 1 and (own := foreign.entry_labels(group, nodes[name], turned[name])):
            labels[i] = entries.setdefault(name, own), own
    table = GroupTable(
        Header(file.url, len(arrays), list(arrays), aside=aside), list(arrays.values()), labels
    )
    return table, [_profile(array, is_categorical(nodes[name])) for name, array in arrays.items()]


def _profile(array: Any, categorical: bool) -> Profile:
    sparse = len(array.shape) == 2 and array.cells < array.shape[1]
    none = (
        scipy.sparse.csr_array((0, array.shape[1]))
        if sparse
        else np.zeros((0, *array.shape[1:]), array.dtype)
    )
    entries = int(array.cells * array.shape[0])
    return Profile({_as_arrow(none).type}, categorical=categorical, entries=entries, rows=array.shape[0])


def _as_arrow(values: Any) -> pa.Array:
    if values.ndim > 1:
        return as_lists(
            values if values.ndim == 2 else values.reshape(len(values), math.prod(values.shape[1:]))
        )
    if values.dtype.kind in "UOTS":
        return pa.array(values.tolist(), pa.string())
    return pa.array(values, from_pandas=True)


class GroupTable:
    """The arrays of a zarr group as a `Table`.

    `labels` maps the position of each matrix with labelled columns to a pair: the labels in the order that
    the schema needs, and the labels in this group's order.
    """

    def __init__(
        self, header: Header, arrays: list[Any], labels: dict[int, tuple[list[str], list[str]]]
    ) -> None:
        self.header, self._arrays, self._labels = header, arrays, labels
        self._orders: dict[int, Any] = {}
        self._handles: dict[int, Any] = {}

    def slices(self, width: int) -> list[Slice]:
        """Divides the rows into slices.

        Of an array that is already in memory, each slice holds only its own rows, so that a task sent to a
        worker does not carry the whole array.
        """
        widest = max(self._arrays, key=lambda array: array.cells)
        held = {i: array.array for i, array in enumerate(self._arrays) if isinstance(array, InMemory)}
        rest = GroupTable(
            self.header, [None if i in held else a for i, a in enumerate(self._arrays)], self._labels
        )
        return [
            Slice(partial(rest._parts, a, b, {i: held[i][a:b] for i in held}), b - a, 4 * width * (b - a))
            for a, b in row_spans(widest.shape[0], width, min(widest.chunk_rows, 2**16))
        ]

    def _parts(
        self, start: int, stop: int, held: dict[int, Any], numbers: list[int], texts: list[int]
    ) -> Parts:
        for i in set(numbers + texts) - self._handles.keys():
            if i in self._labels:
                wanted, own = (labelled_schema(len(each), each, None, {}) for each in self._labels[i])
                self._orders[i] = conversion(wanted, own)
            self._handles[i] = None if i in held else self._arrays[i].handles(LocalBackend())
        yield partial(self._cells, start, stop, held, numbers + texts)

    def _cells(self, start: int, stop: int, held: dict[int, Any], wanted: list[int]) -> Cells:
        values = {i: held[i] if i in held else fetch(self._handles[i](start, stop)) for i in wanted}
        values = {i: each.reshape(len(each), -1) if each.ndim > 2 else each for i, each in values.items()}
        ordered = {
            i: convert(values[i], start) for i, convert in self._orders.items() if convert and i in values
        }
        columns = {i: _as_arrow(each) for i, each in (values | ordered).items()}
        return Cells(columns, stop - start, partial(where_row, self.header.file, start))

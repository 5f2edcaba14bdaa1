"""zarr groups. One matrix with its targets is read as a store is, and any other group as a table.

In a table, an array of one axis is a column. A matrix is a column of vectors.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.data import foreign
from dpoly.data.blocks import fetch, labels, numeric
from dpoly.data.conventions import as_written, dimensions, is_categorical
from dpoly.data.store import Store, open_store
from dpoly.encoding.alignment import aligned, alignment
from dpoly.encoding.vectors import spark_vectors
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.importing.evidence import Evidence
from dpoly.importing.locate import File
from dpoly.importing.roles import Header
from dpoly.importing.stream import PART_BYTES, Options, Request, Rows, Section, Stream
from dpoly.importing.table import Cells, NoRows, Opened, Parts, Slice
from dpoly.importing.tables import read_tables
from dpoly.models.schema import Schema

Handles = Callable[[int, int], Any]
NAMING = {"features": "X", "target": "y", "weight": "weight", "group": "group"}


def as_matrix(store: Store, options: Options, like: Schema | None, labelled: bool) -> Store | None:
    """The store with its arrays in the roles that the options or the model give them. None if it is a table."""
    given = {
        name: value for name, value in asdict(options.without("format", "id", "impute")).items() if value
    }
    if given.keys() - NAMING.keys() or len(options.features) > 1 or len(options.target) > 1:
        return None
    trained = like.reading.get("arrays", {}) if like else {}
    names = {role: name for role, name in trained.items() if store.node(name) is not None}
    names |= {NAMING[option]: "".join(value) for option, value in given.items()}
    store = replace(
        store, names={role: name for role, name in names.items() if labelled or like is None or role == "X"}
    )
    if like and "X" not in names and _has_columns(store, like):
        return None
    if (matrix := store.node("X")) is None:
        return None if given or like else store
    return None if options.features and foreign.axes_of(matrix) != 2 else store


def _has_columns(store: Store, like: Schema) -> bool:
    """Whether the model was trained on a table, for each of whose columns the store has an array."""
    return like.is_named and all(
        (node := foreign.find(store.group, column.name)) is not None
        and (foreign.axes_of(node) > 1) == bool(column.size)
        for _, column in like.placed()
    )


def read(request: Request) -> Stream:
    stores = [open_store(file.url) for file in request.files]
    if any(store.format is not None for store in stores):
        raise DpolyError(f"{stores[0].url} is a store already. Give it to train or predict as it is.")
    matrices = [as_matrix(store, request.options, request.like, request.labelled) for store in stores]
    if None in matrices:
        return read_tables(request, partial(_open_table, request.options))
    sources = [store.source(need_y=request.labelled) for store in filter(None, matrices)]
    schema, sections = request.like or sources[0].schema, []
    dtype = np.result_type(*(source.X.dtype for source in sources))
    for store, source in zip(filter(None, matrices), sources, strict=True):
        arrays: dict[str, Any] = {
            "X": source.X,
            "y": source.y,
            "weight": source.weight,
            "group": source.group,
        }
        if request.options.id:
            heading, arrays["id"] = store.identifiers(request.options.id)
            schema = replace(schema, reading={**schema.reading, "id": heading})
        handles = {name: array.handles(LocalBackend()) for name, array in arrays.items() if array is not None}
        places = alignment(schema, source.schema)
        for start, stop in _spans(source.rows, source.X.cells, source.X.chunk_rows):
            part = partial(
                _rows,
                store.url,
                {name: each(start, stop) for name, each in handles.items()},
                places,
                dtype,
                start,
            )
            sections.append(
                Section(partial(_one_part, part), stop - start, int(4 * source.X.cells * (stop - start)))
            )
    return Stream(schema, sections)


def _spans(rows: int, cells: float, chunk_rows: int) -> Iterator[tuple[int, int]]:
    step = max(int(PART_BYTES / 8 / max(cells, 1)) // chunk_rows, 1) * chunk_rows
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _one_part(part: Callable[[], Rows], schema: Schema) -> Iterator[Callable[[], Rows]]:
    yield part


def _rows(url: str, handles: dict[str, Any], places: Any, dtype: np.dtype[Any], start: int) -> Rows:
    values = {name: fetch(handle) for name, handle in handles.items()}
    X = aligned(numeric(values.pop("X").astype(dtype, copy=False)), places)
    values = {name: labels(array) if array.size == len(array) else array for name, array in values.items()}
    return Rows(X, values, partial(_where, url, start))


def _where(url: str, start: int, row: int) -> str:
    return f"{url}, row {start + row} (counted from 0)"


def _open_table(options: Options, file: File) -> Opened:
    group = open_store(file.url).group
    nodes = {name: node for name, node in foreign.variables(group).items() if foreign.axes_of(node)}
    vectors = [node for name, node in nodes.items() if foreign.axes_of(node) == 1]
    named = [
        node
        for name in (*options.target, *options.features)
        if (node := foreign.find(group, name)) is not None
    ]
    # Any array that an option names shows which axis the rows are. Otherwise most arrays do.
    guides = [node for node in named if foreign.axes_of(node) == 1] or sorted(
        vectors, key=lambda node: -sum(dimensions(node) == dimensions(other) for other in vectors)
    )
    arrays = {
        name: as_written(node, file.url, foreign.is_transposed(group, node, guides))
        for name, node in nodes.items()
    }
    axis = dimensions(guides[0])[:1] if guides else ()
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
    # The labels of the rows are no features, and neither are AnnData's other matrices, unless an option names them.
    index = group["obs"].attrs["_index"] if foreign.is_anndata(group) else None
    aside = [
        i
        for i, name in enumerate(arrays)
        if name in (*axis, "obs_names", index) or index and name != "X" and len(arrays[name].shape) > 1
    ]
    table = GroupTable(Header(file.url, len(arrays), list(arrays), aside=aside), list(arrays.values()))
    return table, [_evidence(array, is_categorical(nodes[name])) for name, array in arrays.items()]


def _evidence(array: Any, categorical: bool) -> Evidence:
    if len(array.shape) == 2 and array.cells < array.shape[1]:
        kind = _as_arrow(scipy.sparse.csr_array((0, array.shape[1]))).type
    else:
        kind = _as_arrow(np.zeros((0, *array.shape[1:]), array.dtype)).type
    return Evidence(
        {kind}, categorical, counts=Counter(entries=int(array.cells * array.shape[0]), rows=array.shape[0])
    )


def _as_arrow(values: Any) -> pa.Array:
    if scipy.sparse.issparse(values):
        return spark_vectors(values)
    if values.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), int(np.prod(values.shape[1:])))
    if values.dtype.kind in "UOTS":
        return pa.array(values.tolist(), pa.string())
    return pa.array(values, from_pandas=True)


class GroupTable:
    def __init__(self, header: Header, arrays: list[Any]) -> None:
        self.header, self._arrays = header, arrays
        self._handles: dict[int, Handles] = {}

    def slices(self, width: int) -> list[Slice]:
        widest = max(self._arrays, key=lambda array: array.cells)
        spans = _spans(widest.shape[0], width, min(widest.chunk_rows, 2**16))
        return [
            Slice(partial(self._parts, start, stop), stop - start, 4 * width * (stop - start))
            for start, stop in spans
        ]

    def _parts(self, start: int, stop: int, numbers: list[int], texts: list[int]) -> Parts:
        for i in set(numbers + texts) - self._handles.keys():
            self._handles[i] = self._arrays[i].handles(LocalBackend())
        yield partial(self._cells, start, stop, numbers + texts)

    def _cells(self, start: int, stop: int, wanted: list[int]) -> Cells:
        columns = {i: _as_arrow(fetch(self._handles[i](start, stop))) for i in wanted}
        return Cells(columns, stop - start, partial(_where, self.header.file, start))

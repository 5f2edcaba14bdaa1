"""Frames of raw rows as arrays of features, which are encoded a piece at a time."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.data.columns import spans
from dpoly.encoding.counting import ValueCounts
from dpoly.encoding.encoder import Encoded, Encoder, warn_of_unseen
from dpoly.encoding.frames import Tally, arrow_columns, frame_schema, tallies
from dpoly.encoding.vectors import stored_entries
from dpoly.encoding.vocabulary import Rules, split_tags
from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Column, Schema


def schema_of(frame: Any, targets: tuple[str, ...] | None, rules: Rules, hashed: Mapping[str, int]) -> Schema:
    """For a dask frame, this takes a pass over its partitions, whose counts are merged in a tree."""
    if not dask.is_dask_collection(frame):
        return frame_schema(frame, tallies(frame, hashed), targets, rules, hashed)
    parts = [dask.delayed(tallies)(part, list(hashed)) for part in frame.to_delayed()]
    while len(parts) > 1:
        parts = [dask.delayed(_merge_tallies)(*parts[i : i + 8]) for i in range(0, len(parts), 8)]
    return frame_schema(frame, parts[0].compute(), targets, rules, hashed)


def _merge_tallies(*parts: list[Tally]) -> list[Tally]:
    return [
        reduce(operator.iadd, column, Tally("number", ValueCounts())) for column in zip(*parts, strict=True)
    ]


def features_of(frame: Any, places: Sequence[int], schema: Schema, gaps: bool, training: bool = False) -> Any:
    """A dask array for a dask frame, and otherwise an `InFrame`. `places` are those of the schema's columns."""
    encoder = Encoder(schema, gaps)
    if not dask.is_dask_collection(frame):
        return InFrame(arrow_columns(frame, places), encoder, schema)
    import dask.array as da

    shared, encode = dask.delayed(encoder, traverse=False), dask.delayed(_encode_partition)
    meta = scipy.sparse.csr_array((0, schema.width)) if schema.is_sparse else np.empty((0, schema.width))
    parts = (
        encode(part, list(places), shared, number, training) for number, part in enumerate(frame.to_delayed())
    )
    return da.concatenate([da.from_delayed(part, (np.nan, schema.width), meta=meta) for part in parts])


class InFrame:
    chunk_rows = 1
    dtype = np.dtype(np.float64)

    def __init__(self, columns: list[pa.Array], encoder: Encoder, schema: Schema) -> None:
        self._columns, self._encoder = columns, encoder
        self.shape, self.cells = (len(columns[0]), schema.width), float(schema.width)
        if schema.is_sparse:
            pairs = zip(schema.columns or (), columns, strict=True)
            self.cells = min(sum(_entries_per_row(*pair) for pair in pairs), schema.width - 0.5)

    def encode(self, start: int, stop: int) -> Encoded:
        columns = [column[start:stop] for column in self._columns]
        return self._encoder(columns, lambda row: f"Row {start + row} (counted from 0)")

    def cut(self, size: int, backend: Backend) -> Sequence[Any]:
        return spans(self._handle, self.shape[0], size)

    def verify(self) -> None:
        """Arrow arrays do not change."""

    def _handle(self, start: int, stop: int) -> Any:
        return partial(self._features, start, stop)

    def _features(self, start: int, stop: int) -> Floats:
        return self.encode(start, stop).X


def _entries_per_row(column: Column, array: pa.Array) -> float:
    if column.separator:
        return len(split_tags(array, column.separator)[1]) / max(len(array), 1)
    if column.sparse:
        return stored_entries(array) / max(len(array), 1)
    return column.width if column.categories is None else 1


def _encode_partition(part: Any, places: Sequence[int], encoder: Encoder, number: int, training: bool) -> Any:
    encoded = encoder(
        arrow_columns(part, places), lambda row: f"Row {row} of partition {number} (both counted from 0)"
    )
    warn_of_unseen(None if training else encoded.unseen)
    return encoded.X

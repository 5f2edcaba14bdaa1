"""Frames of raw rows as arrays of features, which are encoded a piece at a time."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import dask
import numpy as np
import pyarrow as pa

from dpoly.encoding.encoder import Encoded, Encoder, warn_of_unseen
from dpoly.encoding.frames import arrow_columns, frame_schema, tallies
from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema


def schema_of(frame: Any, targets: tuple[str, ...] | None) -> Schema:
    """For a dask frame, this takes a pass over its partitions."""
    if not dask.is_dask_collection(frame):
        return frame_schema(frame, tallies(frame), targets)
    parts = dask.compute(*map(dask.delayed(tallies), frame.to_delayed()))
    return frame_schema(frame, [reduce(operator.add, column) for column in zip(*parts, strict=True)], targets)


def features_of(frame: Any, places: Sequence[int], schema: Schema, gaps: bool) -> Any:
    """A dask array for a dask frame, and otherwise an `InFrame`. `places` are those of the schema's columns."""
    encoder = Encoder(schema, gaps)
    if dask.is_dask_collection(frame):
        return frame.map_partitions(_encode_partition, places, encoder, meta=np.empty((0, schema.width)))
    return InFrame(arrow_columns(frame, places), encoder, schema.width)


class InFrame:
    chunk_rows = 1
    dtype = np.dtype(np.float64)

    def __init__(self, columns: list[pa.Array], encoder: Encoder, width: int) -> None:
        self._columns, self._encoder = columns, encoder
        self.shape, self.cells = (len(columns[0]), width), float(width)

    def encode(self, start: int, stop: int) -> Encoded:
        columns = [column[start:stop] for column in self._columns]
        return self._encoder(columns, lambda row: f"Row {start + row} (counted from 0)")

    def cut(self, edges: Sequence[int], backend: Backend) -> list[Any]:
        return [partial(self._features, start, stop) for start, stop in itertools.pairwise(edges)]

    def _features(self, start: int, stop: int) -> Floats:
        return self.encode(start, stop).X


def _encode_partition(
    part: Any, places: Sequence[int], encoder: Encoder, partition_info: Any = None
) -> Floats:
    def where(row: int) -> str:
        return f"Row {row} of partition {partition_info['number']} (both counted from 0)"

    encoded = encoder(arrow_columns(part, places), where)
    warn_of_unseen(encoded.unseen)
    return encoded.X

"""Reads Feather (Arrow's IPC file format), and Arrow's stream format, in which Hugging Face saves data sets."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from dpoly.readers.batches import open_batches
from dpoly.readers.locate import File
from dpoly.readers.opening import opened
from dpoly.readers.recognise import not_read
from dpoly.readers.stream import Request
from dpoly.readers.table import Opened, Tables


def read(request: Request) -> Tables:
    return Tables(request.files, _open)


def _open(file: File) -> Opened:
    with _reader(file, []) as (schema, batches):
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        # A named RangeIndex in the pandas metadata becomes a column only if its length equals the file's
        # number of rows. So the rows are counted only if the file has such an index.
        has_range = any(isinstance(each, dict) and each["name"] is not None for each in index)
        rows = sum(batch.num_rows for batch in batches) if has_range else None
    return open_batches(schema, partial(_batches, file, schema.names), rows, file)


def _batches(file: File, fields: list[str], names: list[str]) -> Generator[pa.RecordBatch, None, None]:
    wanted = set(names)
    with _reader(file, [i for i, name in enumerate(fields) if name in wanted]) as (_, batches):
        yield from batches


@contextmanager
def _reader(file: File, fields: list[int]) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Opens the file, and yields its schema and an iterator over its record batches.

    Only the fields at the positions `fields` are read. An empty list reads all fields.
    """
    options = pa.ipc.IpcReadOptions(included_fields=fields)
    with opened(file.url, file.size, seeks=True) as stream:
        signature = stream.read(6)
        stream.seek(0)
        if signature.startswith(b"FEA1"):
            raise not_read(file.url, "in version 1 of Feather", "Save it again in version 2, or as Parquet.")
        if signature == b"ARROW1":
            source = pa.ipc.open_file(stream, options=options)
            yield source.schema, map(source.get_batch, range(source.num_record_batches))
        else:
            source = pa.ipc.open_stream(stream, options=options)
            yield source.schema, source

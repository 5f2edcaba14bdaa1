"""Feather, which is Arrow's own file format, and Arrow's stream format, in which Hugging Face saves its data sets."""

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
        # A named range in pandas's notes is a column only if it still has the file's length.
        has_range = any(isinstance(each, dict) and each["name"] is not None for each in index)
        rows = sum(batch.num_rows for batch in batches) if has_range else None
    return open_batches(schema, partial(_batches, file, schema.names), rows, file)


def _batches(file: File, fields: list[str], names: list[str]) -> Generator[pa.RecordBatch, None, None]:
    wanted = set(names)
    with _reader(file, [i for i, name in enumerate(fields) if name in wanted]) as (_, batches):
        yield from batches


@contextmanager
def _reader(file: File, fields: list[int]) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """The schema and the batches of the fields at these positions, or of all if none is given."""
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

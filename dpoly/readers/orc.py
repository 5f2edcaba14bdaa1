"""Reads ORC files with Arrow, one stripe (ORC's block of rows) at a time."""

from collections.abc import Generator
from functools import partial

import pyarrow as pa
import pyarrow.orc

from dpoly.errors import DpolyError
from dpoly.readers.batches import open_batches
from dpoly.readers.locate import File
from dpoly.readers.opening import opened
from dpoly.readers.stream import Request
from dpoly.readers.table import Opened, Tables


def read(request: Request) -> Tables:
    return Tables(request.files, _open)


def _open(file: File) -> Opened:
    with opened(file.url, file.size, seeks=True) as stream:
        source = pyarrow.orc.ORCFile(stream)
        return open_batches(source.schema, partial(_stripes, file), source.nrows, file)


def _stripes(file: File, names: list[str]) -> Generator[pa.RecordBatch, None, None]:
    with opened(file.url, file.size, seeks=True) as stream:
        source = pyarrow.orc.ORCFile(stream)
        # Arrow interprets a name that contains a dot as a path into a struct, so in that case all fields are
        # read.
        chosen = None if any("." in name for name in names) else names
        try:
            yield from (source.read_stripe(i, chosen) for i in range(source.nstripes))
        except pa.ArrowInvalid as error:
            if "timestamp" not in str(error):
                raise
            raise DpolyError(
                f"{file.url} has a time before 1678 or after 2261, which Arrow does not read from ORC. Save the "
                "table as Parquet."
            ) from error

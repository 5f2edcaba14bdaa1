"""Parquet files, a few rows at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dpoly.encoding.vocabulary import LIST_SEPARATOR, is_list
from dpoly.errors import DpolyError
from dpoly.importing.cells import Cells
from dpoly.importing.locate import opened
from dpoly.importing.roles import Header
from dpoly.importing.stream import PART_BYTES, Request, Stream
from dpoly.importing.tables import read_tables


def read(request: Request) -> Stream:
    return read_tables(request, ParquetTable)


class ParquetTable:
    def __init__(self, file: str, request: Request) -> None:
        with opened(file) as stream:
            self._schema = pyarrow.parquet.read_schema(stream)
        names = self._schema.names
        row_numbers = [
            i for i, name in enumerate(names) if name.startswith(("__index_level_", "__null_dask_index"))
        ]
        self.header = Header(file, len(names), names, row_numbers)
        known = [column.name for column in request.like and request.like.columns or () if column.separator]
        self._tags = {*map(self.header.find, request.options.tags), *map(self.header.named, known)}

    def is_text(self, column: int, label: bool) -> bool:
        kind = self._schema.types[column]
        if label and pa.types.is_integer(kind):  # As float64, very large integer labels would become equal.
            first = next(self.parts([column], []), None)
            return first is not None and (pc.max(pc.abs(first().batch[0])).as_py() or 0) >= 2**53
        return not any(
            test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        )

    def parts(self, numbers: list[int], texts: list[int]) -> Iterator[Callable[[], Cells]]:
        names, start = [self._schema.names[i] for i in sorted({*numbers, *texts})], 0
        with opened(self.header.file) as stream:
            reader = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            for batch in reader.iter_batches(max(PART_BYTES // (8 * len(names)), 1024), columns=names):
                yield partial(self._cells, batch, start, numbers, texts)
                start += batch.num_rows

    def _cells(self, batch: pa.RecordBatch, start: int, numbers: list[int], texts: list[int]) -> Cells:
        columns = [self._cast(batch, i, pa.float64()) for i in numbers]
        columns += [pc.utf8_trim_whitespace(self._cast(batch, i, pa.string())).fill_null("") for i in texts]
        cells = pa.record_batch(columns, list(map(str, numbers + texts)))
        return Cells(cells, lambda row: f"{self.header.file}, row {start + row} (counted from 0)")

    def _cast(self, batch: pa.RecordBatch, column: int, kind: pa.DataType) -> pa.Array:
        try:
            array = batch.column(self._schema.names[column])
            if column in self._tags and is_list(array.type):
                array = pc.binary_join(array.cast(pa.list_(pa.string())), LIST_SEPARATOR)
            return array.cast(kind, safe=kind == pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise DpolyError(
                f"{self.header.file}, {self.header.describe(column)}, of type {self._schema.types[column]}, cannot be "
                f"read as {'text' if kind == pa.string() else 'numbers'} ({error}). Convert it, or pass it to --drop "
                "or --tags."
            ) from error

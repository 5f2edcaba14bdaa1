"""Write batches of predictions in order, as they arrive, to CSV, TSV, Parquet or zarr."""

import gzip
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from dpoly.errors import DpolyError
from dpoly.files import Location, atomic_write, check_target
from dpoly.store.drafts import Appender, check_store_target, create_store
from dpoly.store.ids import restored_ids

# This pattern matches at the start of text that a spreadsheet would run as a formula. It excludes plain
# numbers.
_FORMULA = r"^(?![+-]?\d*\.?\d+(?:[eE][+-]?\d+)?$)(?=\s*[=+\-@]|[\t\r])"


@dataclass(frozen=True)
class Field:
    """One named output, such as the predictions or the probabilities, for a batch of rows.

    `values` has shape (rows,) or (rows, len(parts)). In a table each part is a column, headed
    `<name>_<part>`, or just `<part>` if `prefixed` is False. For row ids read from a typed file, `arrow_type`
    is their original type.
    """

    name: str
    values: Any
    parts: Sequence[Any] = ()
    prefixed: bool = True
    arrow_type: pa.DataType | None = None

    @property
    def headings(self) -> list[str]:
        return [f"{self.name}_{part}" if self.prefixed else part for part in self.parts] or [self.name]


Batch = Sequence[Field]


def check_output(location: Location, overwrite: bool) -> None:
    """Refuse an output location that has an unknown format or cannot be written."""
    (check_store_target if _writer(location) is _write_zarr else check_target)(location, overwrite)


def write_predictions(location: Location, batches: Iterable[Batch], overwrite: bool) -> None:
    """Write the batches in the format that the suffix of `location` names.

    The output appears only once it is complete. Call `check_output` first, to detect a bad location before
    any work.
    """
    _writer(location)(location, batches, overwrite)


def _columns(batch: Batch) -> dict[str, Any]:
    return {
        name: values
        for field in batch
        for name, values in zip(field.headings, field.values.reshape(-1, len(field.headings)).T, strict=True)
    }


def _table(batch: Batch) -> pa.Table:
    typed = {field.name: restored_ids(field.values, field.arrow_type) for field in batch if field.arrow_type}
    return pa.table(_columns(batch) | typed)


def _write_text(location: Location, batches: Iterable[Batch], overwrite: bool) -> None:
    name = str(location).lower()
    with (
        atomic_write(location, overwrite) as raw,
        gzip.open(raw, "wb", 6) if name.endswith(".gz") else nullcontext(raw) as file,
    ):
        for i, frame in enumerate(pd.DataFrame(_columns(batch)) for batch in batches):
            for column in frame.columns:
                if pd.api.types.is_string_dtype(frame[column]):
                    frame[column] = _as_text(frame[column])
            header = list(_as_text(pd.Series(frame.columns))) if i == 0 else False
            separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
            file.write(frame.to_csv(sep=separator, index=False, header=header, lineterminator="\n").encode())


def _as_text(values: pd.Series) -> pd.Series:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula. Numbers such as -1.5 are unchanged."""
    return values.astype(object).str.replace(_FORMULA, "'", regex=True)


def _write_parquet(location: Location, batches: Iterable[Batch], overwrite: bool) -> None:
    tables = map(_table, batches)
    first = next(tables)
    with (
        atomic_write(location, overwrite) as file,
        pyarrow.parquet.ParquetWriter(file, first.schema) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_zarr(location: Location, batches: Iterable[Batch], overwrite: bool) -> None:
    with create_store(location, overwrite) as draft:
        arrays: dict[str, Appender] = {}
        for batch in batches:
            for field in batch:
                if field.name not in arrays:
                    arrays[field.name] = Appender(draft, field.name)
                    if len(field.parts):
                        draft.group.attrs[f"{field.name}_columns"] = np.asarray(field.parts).tolist()
                arrays[field.name].append(field.values)
        for array in arrays.values():
            array.close()


WRITERS: dict[str, Callable[[Location, Iterable[Batch], bool], None]] = {
    ".csv": _write_text,
    ".tsv": _write_text,
    ".csv.gz": _write_text,
    ".tsv.gz": _write_text,
    ".parquet": _write_parquet,
    ".zarr": _write_zarr,
}


def _writer(location: Location) -> Callable[[Location, Iterable[Batch], bool], None]:
    for suffix, writer in WRITERS.items():
        if str(location).lower().rstrip("/").endswith(suffix):
            return writer
    raise DpolyError(f"The name {location} gives no format. End it in one of {', '.join(WRITERS)}.")

"""pandas, polars and Arrow frames: the schema of their columns, and those columns as Arrow arrays."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dpoly.encoding.alignment import lacking
from dpoly.encoding.categories import MAX_CATEGORIES, categorical, holds_dates, untidy_spellings
from dpoly.encoding.encoder import different_texts, is_date, is_numeric
from dpoly.encoding.numerals import MISSING, holds_numbers
from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names

_OF_NO_ARROW_TYPE = ("mixed", "mixed-integer", "integer")  # Python's integers may have any size.
COUNTED_VALUES = 4 * MAX_CATEGORIES + 1  # These are enough to know that a column has too many.


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes") or isinstance(value, pa.Table)


def column_names(frame: Any) -> list[str] | None:
    """None where none of them is text, and for anything but a frame."""
    names = frame.column_names if isinstance(frame, pa.Table) else list(getattr(frame, "columns", []))
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def is_all_numbers(frame: Any) -> bool:
    """Whether NumPy can take the frame as it is."""
    return not isinstance(frame, pa.Table) and all(
        kind.kind in "biufc"
        if isinstance(kind, np.dtype | pd.SparseDtype)
        else hasattr(kind, "is_float") and kind.is_float()
        for kind in frame.dtypes
    )


def arrow_columns(frame: Any, places: Sequence[int] | None = None) -> list[pa.Array]:
    """The columns at `places` of a frame in memory, or else all."""
    places = range(len(frame.columns)) if places is None else places
    if isinstance(frame, pd.DataFrame):
        columns = [_from_pandas(frame.iloc[:, i]) for i in places]
    else:
        columns = [
            frame.column(i) if isinstance(frame, pa.Table) else _from_polars(frame.to_series(i))
            for i in places
        ]
    return [each.combine_chunks() if isinstance(each, pa.ChunkedArray) else each for each in columns]


def _from_polars(series: Any) -> Any:
    """Arrow has no integers of 128 bits."""
    return (series.cast(float) if str(series.dtype).endswith("Int128") else series).to_arrow()


def _from_pandas(series: pd.Series) -> Any:
    series = series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series
    series = series.sparse.to_dense() if isinstance(series.dtype, pd.SparseDtype) else series
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype.kind == "O":
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    if series.dtype == object and pd.api.types.infer_dtype(series) in _OF_NO_ARROW_TYPE:
        if any(isinstance(value, dict | list | tuple | set | np.ndarray) for value in series):
            raise DpolyError(f"The column {series.name!r} has cells with several values. Convert or drop it.")
        series = series.map(str, na_action="ignore")
    return pa.array(series, from_pandas=True)


@dataclass(frozen=True)
class Tally:
    """What some rows show of a column. `kind` is "number", "date", "text" or "category"."""

    kind: str
    counts: Counter[str]

    def __add__(self, other: "Tally") -> "Tally":
        """Rows that hold only gaps look like numbers, so any other kind comes first."""
        kind = max(self.kind, other.kind, key=("number", "date", "text", "category").index)
        return Tally(
            kind, Counter(dict(itertools.islice((self.counts + other.counts).items(), COUNTED_VALUES)))
        )


def tallies(frame: Any) -> list[Tally]:
    """One for each column of a frame in memory. Those of several parts of the rows add up."""
    found = []
    for name, array in zip(_labels(frame), arrow_columns(frame), strict=True):
        if is_numeric(array.type) or pa.types.is_duration(array.type) or is_date(array.type):
            found.append(Tally("date" if is_date(array.type) else "number", Counter()))
            continue
        values, index = different_texts(array, name, trim=False)
        rows, counts = np.bincount(index, minlength=len(values)), Counter[str]()
        for place in np.flatnonzero(rows)[:COUNTED_VALUES].tolist():
            if (value := values[place].as_py()).strip():
                counts[value] += int(rows[place])
        found.append(Tally("category" if pa.types.is_dictionary(array.type) else "text", counts))
    return found


def frame_schema(frame: Any, found: Sequence[Tally], targets: tuple[str, ...] | None) -> Schema:
    """Text that holds numbers or dates counts as those, as it does in a file. A categorical type never does."""
    names, columns = _labels(frame), []
    refuse_repeated(names, names)
    for name, tally in zip(names, found, strict=True):
        present = Counter[str]()
        for value, count in tally.counts.items():
            present[value.strip()] += count * (value.strip() not in MISSING)
        present = +present
        if tally.kind == "date" or tally.kind == "text" and holds_dates(present):
            columns.append(Column(name, date=True))
        elif tally.kind == "number" or tally.kind == "text" and holds_numbers(present):
            columns.append(Column(name))
        else:
            limit = MAX_CATEGORIES if tally.kind == "category" else None
            columns.append(
                categorical(name, tally.counts, "keep", limit, "Drop it, or pool its rare values.")
            )
    reading = {"frame": True, "header": column_names(frame) is not None}
    texts = (tally.counts for tally, column in zip(found, columns, strict=True) if column.categories)
    return Schema.of(tuple(columns), targets, reading | untidy_spellings(texts))


def refuse_repeated(names: Sequence[str], needed: Sequence[str]) -> None:
    counts = Counter(names)
    for name in (name for name in needed if counts[name] > 1):
        raise DpolyError(f"The frame has {counts[name]} columns named {name!r}. Rename all but one.")


def raw_places(schema: Schema, frame: Any) -> list[int] | None:
    """Where each of the schema's columns is in a frame of raw rows. None if the frame holds encoded features."""
    columns, names = [column for _, column in schema.placed()], column_names(frame)
    if names is None or schema.names is None:
        return list(range(len(columns))) if len(frame.columns) == len(columns) else None
    places = match_names([column.name for column in columns], names)
    found = [place for place in places if place is not None]
    refuse_repeated(names, [names[place] for place in found])
    absent = [column for column, place in zip(columns, places, strict=True) if place is None]
    if not set(names).isdisjoint(name for column in absent for name in column.features(column.name)):
        return None
    if absent:
        raise lacking([column.name for column in absent])
    return found


def _labels(frame: Any) -> list[str]:
    return column_names(frame) or [f"x{i}" for i in range(len(frame.columns))]

"""pandas, polars and Arrow frames: the schema of their columns, and those columns as Arrow arrays."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.encoding.alignment import lacking
from dpoly.encoding.categories import holds_dates
from dpoly.encoding.counting import ValueCounts
from dpoly.encoding.encoder import different_texts, is_date, is_numeric
from dpoly.encoding.numerals import MISSING, holds_numbers
from dpoly.encoding.vocabulary import (
    FEW_CATEGORIES,
    MOST_DENSE,
    SEPARATOR,
    Rules,
    hashed_column,
    is_list,
    schema_with,
    split_tags,
    text_column,
)
from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names

_OF_NO_ARROW_TYPE = ("mixed", "mixed-integer", "integer")  # Python's integers may have any size.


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
        cells = [value for value in series if isinstance(value, dict | list | tuple | set | np.ndarray)]
        if cells and (isinstance(cells[0], dict) or len(cells) < series.notna().sum()):
            raise DpolyError(f"The column {series.name!r} mixes lists with other cells. Convert or drop it.")
        if cells:
            return _lists(series)
        series = series.map(str, na_action="ignore")
    return pa.array(series, from_pandas=True)


def _lists(series: pd.Series) -> pa.Array:
    try:
        return pa.array(series.map(list, na_action="ignore"), from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise DpolyError(f"The lists of column {series.name!r} must hold text alone ({error}).") from error


@dataclass
class Tally:
    """What some rows show of a column. `kind` is "number", "date", "text", "category" or "tags"."""

    kind: str
    counts: ValueCounts

    def __iadd__(self, other: "Tally") -> "Tally":
        """Rows that hold only gaps look like numbers, so any other kind comes first."""
        self.kind = max(self.kind, other.kind, key=("number", "date", "text", "category", "tags").index)
        self.counts += other.counts
        return self


def tallies(frame: Any, uncounted: Collection[str] = ()) -> list[Tally]:
    """One for each column of a frame in memory. Those of several parts of the rows add up."""
    found = []
    for name, array in zip(_labels(frame), arrow_columns(frame), strict=True):
        if is_numeric(array.type) or pa.types.is_duration(array.type) or is_date(array.type):
            found.append(Tally("date" if is_date(array.type) else "number", ValueCounts()))
            continue
        kind = "category" if pa.types.is_dictionary(array.type) else "text"
        if is_list(array.type) and (
            pa.types.is_null(array.type.value_type) or not is_numeric(array.type.value_type)
        ):
            kind, array = "tags", split_tags(array, SEPARATOR)[0]
        values, index = different_texts(array[:0] if name in uncounted else array, name, trim=False)
        rows = np.bincount(index, minlength=len(values))
        rows[pc.equal(pc.utf8_trim_whitespace(values), "").to_numpy(zero_copy_only=False)] = 0
        found.append(Tally(kind, ValueCounts.of(values.filter(rows > 0), rows[rows > 0])))
    return found


def frame_schema(
    frame: Any,
    found: Sequence[Tally],
    targets: tuple[str, ...] | None,
    rules: Rules,
    hashed: Mapping[str, int],
) -> Schema:
    """`hashed` has the buckets of the columns to hash."""
    names, columns = _labels(frame), []
    refuse_repeated(names, names)
    for name in hashed.keys() - names:
        raise DpolyError(f"hashed names the column {name!r}, which the frame lacks.")
    for name, tally in zip(names, found, strict=True):
        separator = SEPARATOR if tally.kind == "tags" else None
        if name in hashed:
            columns.append(hashed_column(name, hashed[name], separator))
        elif (kind := _kind_of_text(name, tally.counts) if tally.kind == "text" else tally.kind) in (
            "number",
            "date",
        ):
            columns.append(Column(name, date=kind == "date"))
        else:
            columns.append(text_column(name, tally.counts, rules, separator, declared=tally.kind != "text"))
    reading = {"frame": True, "header": column_names(frame) is not None}
    return schema_with(columns, dict(enumerate(tally.counts for tally in found)), targets, reading)


def _kind_of_text(name: str, counts: ValueCounts) -> str:
    """Text that holds numbers or dates counts as those, as it does in a file. The most frequent values decide."""
    present = Counter[str]()
    for value, count in counts.most_frequent(MOST_DENSE).items():
        present[value.strip()] += count * (value.strip() not in MISSING)
    if holds_dates(present := +present):
        return "date"
    if not holds_numbers(present):
        return "category"
    if len(present) > FEW_CATEGORIES and all(map(str.isdigit, present)):
        warnings.warn(
            f"The column {name!r} is text that holds whole numbers, and is read as amounts. If they are ids or "
            "codes, give it the type 'category'.",
            stacklevel=1,
        )
    return "number"


def refuse_repeated(names: Sequence[str], needed: Sequence[str]) -> None:
    counts = Counter(names)
    for name in (name for name in needed if counts[name] > 1):
        raise DpolyError(f"The frame has {counts[name]} columns named {name!r}. Rename all but one.")


def raw_places(schema: Schema, frame: Any) -> list[int] | None:
    """Where each of the schema's columns is in a frame of raw rows. None if the frame holds encoded features."""
    columns, names = [column for _, column in schema.placed()], column_names(frame)
    if names is None or not schema.is_named:
        return list(range(len(columns))) if len(frame.columns) == len(columns) else None
    places = match_names([column.name for column in columns], names)
    found = [place for place in places if place is not None]
    refuse_repeated(names, [names[place] for place in found])
    absent = [column for column, place in zip(columns, places, strict=True) if place is None]
    encoded = (
        name for column in absent if not column.has_many_values for name in column.features(column.name)
    )
    if not set(names).isdisjoint(encoded):
        return None
    if absent:
        raise lacking([column.name for column in absent])
    return found


def _labels(frame: Any) -> list[str]:
    return column_names(frame) or [f"x{i}" for i in range(len(frame.columns))]

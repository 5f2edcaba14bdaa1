"""pandas frames: the schema of their columns, and those columns as Arrow arrays."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.encoding.categories import holds_dates
from dpoly.encoding.counting import ValueCounts
from dpoly.encoding.dates import only_order, possible_orders
from dpoly.encoding.encoder import different_texts, is_date, is_numeric
from dpoly.encoding.labels import label_order, label_reading, label_texts, lacking
from dpoly.encoding.numerals import MISSING, holds_numbers
from dpoly.encoding.vectors import (
    SPARK_FIELDS,
    SPARK_VECTOR,
    entry_type,
    is_list,
    is_spark_vector,
    stored_entries,
    vector_column,
    vector_sizes,
)
from dpoly.encoding.vocabulary import (
    FEW_CATEGORIES,
    MOST_DENSE,
    SEPARATOR,
    Rules,
    hashed_column,
    schema_with,
    split_tags,
    text_column,
)
from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names

_OF_NO_ARROW_TYPE = ("mixed", "mixed-integer", "integer")  # Python's integers may have any size.
_NESTED = (dict, list, tuple, set, np.ndarray)
_KINDS = ("number", "date", "text", "category", "tags", "vector")


def is_frame(value: Any) -> bool:
    """Whether this is a frame of pandas or dask."""
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def column_names(frame: Any) -> list[str] | None:
    """None where none of them is text, and for anything but a frame."""
    names = list(frame.columns) if is_frame(frame) else []
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def is_all_numbers(frame: Any) -> bool:
    """Whether NumPy can take the frame as it is."""
    return all(isinstance(kind, np.dtype | pd.SparseDtype) and kind.kind in "biufc" for kind in frame.dtypes)


def arrow_columns(frame: pd.DataFrame, places: Sequence[int] | None = None) -> list[pa.Array]:
    """The columns at `places`, or else all."""
    columns = (
        _from_pandas(frame.iloc[:, i]) for i in (range(len(frame.columns)) if places is None else places)
    )
    return [each.combine_chunks() if isinstance(each, pa.ChunkedArray) else each for each in columns]


def _from_pandas(series: pd.Series) -> Any:
    series = series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series
    series = series.sparse.to_dense() if isinstance(series.dtype, pd.SparseDtype) else series
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype.kind == "O":
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, list(map(str, series.cat.categories)), mask=codes < 0)
    if series.dtype == object and pd.api.types.infer_dtype(series) in _OF_NO_ARROW_TYPE:
        cells = [value for value in series if isinstance(value, _NESTED) or hasattr(value, "toArray")]
        if cells and len(cells) < series.notna().sum():
            raise DpolyError(f"The column {series.name!r} mixes lists with other cells. Convert or drop it.")
        if cells:
            return _nested(series, cells[0])
        series = series.map(str, na_action="ignore")
    return pa.array(series, from_pandas=True)


def _nested(series: pd.Series, first: Any) -> pa.Array:
    """Lists of any kind, and Spark's vectors as pandas reads them from Parquet or gets them from PySpark."""
    if isinstance(first, dict) and first.keys() != SPARK_FIELDS:
        raise DpolyError(
            f"The column {series.name!r} holds records. Give each field a column, as json_normalize does."
        )
    try:
        if isinstance(first, dict):
            return pa.array(series, SPARK_VECTOR, from_pandas=True)
        return pa.array(series.map(_as_list, na_action="ignore"), from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise DpolyError(
            f"The lists of column {series.name!r} must hold text alone, or numbers ({error})."
        ) from error


def _as_list(cell: Any) -> Any:
    cell = cell.toArray() if hasattr(cell, "toArray") else cell
    return cell.ravel() if isinstance(cell, np.ndarray) else list(cell)


@dataclass
class Tally:
    """What some rows show of a column. `kind` is one of `_KINDS`.

    Vectors have the `size` of the first. Spark's also have the count of their `stored` entries, and of their `rows`.
    """

    kind: str
    counts: ValueCounts
    size: int = 0
    stored: int = 0
    rows: int = 0

    def __iadd__(self, other: "Tally") -> "Tally":
        """Rows that hold only gaps look like numbers, so any other kind comes first."""
        self.kind, self.size = max(self.kind, other.kind, key=_KINDS.index), self.size or other.size
        self.stored, self.rows = self.stored + other.stored, self.rows + other.rows
        self.counts += other.counts
        return self


def tallies(frame: Any, uncounted: Collection[str] = ()) -> list[Tally]:
    """One for each column of a frame in memory. Those of several parts of the rows add up."""
    found = []
    for name, array in zip(_labels(frame), arrow_columns(frame), strict=True):
        if is_numeric(array.type) or pa.types.is_duration(array.type) or is_date(array.type):
            found.append(Tally("date" if is_date(array.type) else "number", ValueCounts()))
            continue
        if entry_type(array.type) is not None and name not in uncounted:
            sizes, spark = vector_sizes(array), is_spark_vector(array.type)
            size = int(sizes[np.argmax(sizes > 0)]) if len(sizes) else 0
            found.append(Tally("vector", ValueCounts(), size, stored_entries(array), len(array) * spark))
            continue
        kind = "category" if pa.types.is_dictionary(array.type) else "text"
        if is_list(array.type):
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
    texts = (
        value for tally in found if tally.kind == "text" for value in tally.counts.most_frequent(MOST_DENSE)
    )
    order = only_order(possible_orders(list(texts)))
    for name, tally in zip(names, found, strict=True):
        separator = SEPARATOR if tally.kind == "tags" else None
        if name in hashed:
            columns.append(hashed_column(name, hashed[name], separator))
        elif tally.kind == "vector":
            if not tally.size:
                raise DpolyError(f"The column {name!r} holds no vector at all. Drop it.")
            columns.append(vector_column(name, tally.size, tally.stored / tally.rows if tally.rows else None))
        elif (kind := _kind_of_text(name, tally.counts, order) if tally.kind == "text" else tally.kind) in (
            "number",
            "date",
        ):
            columns.append(Column(name, date=kind == "date"))
        else:
            columns.append(text_column(name, tally.counts, rules, separator, declared=tally.kind != "text"))
    reading: dict[str, Any] = {"frame": True, "header": column_names(frame) is not None}
    reading |= {} if reading["header"] else label_reading(list(frame.columns))
    reading |= {"date_order": order} if order else {}
    return schema_with(columns, dict(enumerate(tally.counts for tally in found)), targets, reading)


def _kind_of_text(name: str, counts: ValueCounts, order: str | None) -> str:
    """Text that holds numbers or dates counts as those, as it does in a file. The most frequent values decide."""
    present = Counter[str]()
    for value, count in counts.most_frequent(MOST_DENSE).items():
        present[value.strip()] += count * (value.strip() not in MISSING)
    if holds_dates(present := +present, order):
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
        if order := label_order(schema, label_texts(list(frame.columns)), names is not None):
            return order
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

"""The one encoder: raw columns, as Arrow arrays of any type, to the features of a schema."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.encoding.categories import Lookup
from dpoly.encoding.dates import HOW_TO_WRITE, date_parts, parsed_seconds, typed_seconds
from dpoly.encoding.entries import Entries
from dpoly.encoding.numerals import MISSING, parse
from dpoly.encoding.vectors import vector_rows
from dpoly.encoding.vocabulary import feature_codes, split_tags
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Column, Schema

Where = Callable[[int], str]  # It tells the user where a row is.


@dataclass(frozen=True)
class Encoded:
    """A missing number or date is NaN in X. By column, `unseen` counts the values that have no feature, and
    `missing_text` the gaps among categories. X is a CSR matrix where some column has many values."""

    X: Any
    unseen: Counter[str]
    missing_text: Counter[str]


class Encoder:
    """Missing text is refused, unless `gaps` is true or its column has a fill. `missing` and `letter_case`
    replace what the schema's files were read with."""

    def __init__(
        self, schema: Schema, gaps: bool, missing: Sequence[str] = (), letter_case: str | None = None
    ) -> None:
        self._width, self._placed, self._gaps = schema.width, schema.placed(), gaps
        self.missing = {"", *(missing or schema.reading.get("missing") or MISSING)}
        self._case, self._sparse = letter_case or schema.reading.get("letter_case"), schema.is_sparse
        self._date_order = schema.reading.get("date_order")
        self._lookups = {
            start: Lookup(c.categories, self._case)
            for start, c in self._placed
            if c.categories is not None and not c.has_many_values
        }

    def __call__(self, arrays: Sequence[pa.Array], where: Where) -> Encoded:
        """`arrays` has one array for each of the schema's columns."""
        placed, unseen, missing_text = (
            list(zip(self._placed, arrays, strict=True)),
            Counter[str](),
            Counter[str](),
        )
        numbers = {start: self.numbers(array, c.name, where) for (start, c), array in placed if c.is_number}
        plain = np.empty((len(arrays[0]), len(numbers)))
        if plain.size:
            batch = pa.record_batch(list(numbers.values()), list(map(str, numbers)))
            plain = self.blanked(batch.to_tensor(null_to_nan=True).to_numpy())
        if len(numbers) == len(placed):
            return Encoded(plain, unseen, missing_text)
        vectors = {start: self._vectors(array, c, where) for (start, c), array in placed if c.size}
        if (
            len(vectors) == len(placed)
            and all(isinstance(rows, np.ndarray) for rows in vectors.values())
            and not self._sparse
        ):
            first, *others = vectors.values()  # A single column of vectors is not copied.
            return Encoded(np.hstack([first, *others]) if others else first, unseen, missing_text)
        entries = Entries(len(plain), self._width, self._sparse)
        entries.add_numbers(list(numbers), plain)
        for (start, column), array in placed:
            if column.date:
                parts = date_parts(self._seconds(array, column.name, where))
                entries.add_numbers(range(start, start + column.width), parts)
            elif column.size:
                entries.add_vectors(start, vectors[start])
            elif not column.is_number:
                array, rows = split_tags(array, column.separator) if column.separator else (array, None)
                codes, absent = self._codes(array, start, column, where)
                unknown = (codes < 0) & ~absent
                entries.add_ones(
                    start, np.where(unknown, column.width - 1, codes) if column.pooled else codes, rows
                )
                unseen[column.name] = int(unknown.sum())
                missing_text[column.name] = 0 if column.has_many_values else int(absent.sum())
        return Encoded(entries.matrix(), +unseen, +missing_text)

    def blanked(self, values: Floats) -> Floats:
        """A marker such as -999 is missing however the number is written or stored."""
        markers = [number for marker in self.missing if (number := parse(marker, None)) is not None]
        return np.where(np.isin(values, markers), np.nan, values) if markers else values

    def numbers(self, array: pa.Array, name: str, where: Where) -> pa.Array:
        """The array as float64. A duration counts in seconds."""
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if pa.types.is_duration(array.type):
            return pa.array(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
        if is_numeric(array.type):
            return array.cast(pa.float64(), safe=False)
        values, index = different_texts(array, name)
        parsed = np.array([parse(value, None) for value in values.to_pylist()], float)
        remedy = "Correct it, leave it empty, or train with the column as categories"
        self._refuse_unread(values, index, parsed, name, where, f"is not a number. {remedy}.")
        return pa.array(parsed[index])

    def _vectors(self, array: pa.Array, column: Column, where: Where) -> Any:
        rows = vector_rows(array, column, where)
        if isinstance(rows, np.ndarray):
            return self.blanked(rows)
        rows.data = self.blanked(rows.data)
        return rows

    def _seconds(self, array: pa.Array, name: str, where: Where) -> Floats:
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if is_date(array.type):
            return typed_seconds(array)
        values, index = different_texts(array, name)
        seconds = parsed_seconds(values, self._date_order)
        self._refuse_unread(values, index, seconds, name, where, f"is not a date. {HOW_TO_WRITE}")
        return seconds[index]

    def _refuse_unread(
        self, values: pa.Array, index: Any, read: Floats, name: str, where: Where, problem: str
    ) -> None:
        unread = np.isnan(read) & ~self._marks_gap(values)
        for row in np.flatnonzero(unread[index])[:1].tolist():
            raise DpolyError(f"{where(row)}, column {name!r}: {values[index[row]].as_py()[:60]!r} {problem}")

    def _codes(self, array: pa.Array, start: int, column: Column, where: Where) -> tuple[Any, Any]:
        """Each row's category or -1, and whether its value is missing. A known category is never a gap."""
        values, index = different_texts(array, column.name)
        if column.has_many_values:
            codes = feature_codes(column, values, self._case)
            codes[self._marks_gap(values) & bool(column.buckets)] = -1
        else:
            codes = np.array(list(map(self._lookups[start], values.to_pylist())), np.intp)
        absent = ((codes < 0) & self._marks_gap(values))[index]
        if absent.any() and not self._gaps and column.fill is None:
            row = int(absent.argmax())
            remedy = "Fill it in, or train with curves or impute (--curves, --impute)"
            raise missing_value(f"{where(row)}, column {column.name!r}", values[index[row]].as_py(), remedy)
        return codes[index], absent

    def _marks_gap(self, values: pa.Array) -> Any:
        return pc.is_in(values, pa.array(list(self.missing), values.type)).to_numpy(zero_copy_only=False)


def is_numeric(kind: pa.DataType) -> bool:
    tests = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_null,
    )
    return any(test(kind) for test in tests)


def is_date(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def different_texts(array: pa.Array, name: str, trim: bool = True) -> tuple[pa.Array, Any]:
    """The different values of a column as text, with "" for a gap, and each row's index among them."""
    try:
        array = as_text(array) if pa.types.is_null(array.type) or array.type == pa.uuid() else array
        if pa.types.is_dictionary(array.type) and len(array.dictionary) > len(array):
            array = array.dictionary_decode()
        encoded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
        texts = as_text(encoded.dictionary).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DpolyError(
            f"The column {name!r} has the type {array.type}, which is no number, vector, text or date. "
            "Convert or drop it."
        ) from error
    texts = pc.utf8_trim_whitespace(texts) if trim else texts
    index = encoded.indices.cast(pa.int64()).fill_null(len(texts)).to_numpy()
    return pa.concat_arrays([texts, pa.array([""], texts.type)]), index


def as_text(values: pa.Array) -> pa.Array:
    """A whole number has no exponent, NaN is null, and a UUID has its usual form."""
    if getattr(values.type, "extension_name", None) == "arrow.uuid":
        return pa.array([value and str(value) for value in values.to_pylist()], pa.large_string())
    texts = values.cast(pa.large_string())
    if not pa.types.is_floating(values.type):
        return texts
    numbers = values.cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2.0**53))
    digits = pc.if_else(whole, numbers, 0.0).cast(pa.int64()).cast(texts.type)
    return pc.if_else(whole, digits, pc.if_else(pc.is_nan(numbers), None, texts))


def missing_value(place: str, value: str, remedy: str) -> DpolyError:
    real = f" If {value!r} is a real value, list what does mean missing in --missing, or give --missing ''."
    return DpolyError(f"{place}: the value is missing. {remedy}.{real * bool(value)}")


def warn_of_unseen(unseen: Mapping[str, int] | None) -> None:
    if unseen:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in Counter(unseen).most_common(5))
        counts += " and more" * (len(unseen) > 5)
        warnings.warn(
            f"Values that training never saw, or saw too rarely, have no feature of their own: {counts}.",
            stacklevel=2,
        )

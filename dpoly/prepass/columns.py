"""From the columns of a data set to those of a model: which numbers are gaps or codes, and which values are pooled."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.columns.base import FIT_HINTS, Column, Hints
from dpoly.columns.categorical import MIN_COUNT, Categorical
from dpoly.columns.number import Number
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.plan import ALIKE_COLUMNS, DRIVER_BYTES, FIRST_SAMPLE_ROWS, knot_count
from dpoly.models.model import Model
from dpoly.models.schema import MAX_WIDTH, Schema
from dpoly.prepass.codes import holds_codes
from dpoly.prepass.markers import sentinels
from dpoly.prepass.sample import Sample, take_sample
from dpoly.sources.hashes import uniform
from dpoly.sources.joined import converted, counted_values
from dpoly.sources.pieces import Pieces
from dpoly.sources.rows import column_range, fetch, numeric
from dpoly.sources.source import Source

# Pixels and embeddings have more numbers than a table, or else at least `MANY_NUMBERS` that have one range.
MOST_NUMBERS, MOST_UNNAMED_NUMBERS, MANY_NUMBERS = 1024, 256, 3 * ALIKE_COLUMNS
FIRST_ROWS = 2000  # This many rows tell a table from pixels and embeddings.
# Codes are told from amounts on this many rows, beside this many columns.
CODE_ROWS, CODE_RESPONSES = 30_000, 32


def is_table(backend: Backend, source: Source, pieces: Pieces) -> bool:
    """Whether the numbers are measurements of different things. Only their first rows may be read.

    Columns of 0 and 1 beside a few others are a table's categories, which the user has encoded.
    """
    schema = source.schema
    is_image = bool({"window", "image_features"} & schema.reading.keys())
    if schema.has_vectors or schema.n_numbers > MOST_NUMBERS or is_image:
        return False
    if schema.n_numbers < MANY_NUMBERS:
        return True
    ((extent, measured),) = backend.map(_extents, [(schema.outline(), pieces[0].X)])
    if 0 < measured < MANY_NUMBERS:
        return True
    typical = np.median(extent) if len(extent) else 0
    are_alike = np.sum((extent > typical / 2) & (extent < 2 * typical)) >= 0.9 * len(extent)
    return not are_alike and (schema.is_named or schema.n_numbers <= MOST_UNNAMED_NUMBERS)


def _extents(schema: Schema, handle: Any) -> tuple[Any, int]:
    """The widths of the numbers that vary in the first rows, and how many of those have other values than 0 and 1."""
    X = schema.separated(numeric(fetch(handle))[:FIRST_ROWS])[0]
    X = X.toarray() if scipy.sparse.issparse(X) else X
    low, high = column_range(X, gaps=True)
    is_measured = ((X != 0) & (X != 1) & (X == X)).any(axis=0)
    return (high - low)[high > low], int(np.sum(is_measured & (high > low)))


def sample_of(backend: Backend, source: Source, rows: int, pieces: Pieces | None = None) -> Sample:
    """Of as many of the source's `rows` with positive weight as the driver has room for."""
    wanted = DRIVER_BYTES / 16 / max(source.X.cells, 32)
    fraction = min(max(wanted, min(FIRST_SAMPLE_ROWS, 16 * wanted), 1) / rows, 1.0)
    return take_sample(backend, source.schema, pieces or source.pieces(backend), fraction)


def fitted_columns(
    backend: Backend,
    source: Source,
    pieces: Pieces,
    rows: int,
    seek_sentinels: bool,
    seek_codes: bool,
    time: Any = None,
    known: Model | None = None,
    shaped: Collection[Any] = (),
) -> tuple[Source, Sample]:
    """The source with the columns that a model of it has, and its sample.

    The column `time` stays a number, and so does every value of the `shaped` columns, which are monotone or banded. The
    first columns are those of any `known` model, and keep their kinds and their categories.
    """
    sample, earlier = sample_of(backend, source, rows, pieces), known.schema.all_columns if known else ()
    settled = [column.name for column in earlier if not getattr(column, "empty", False)]
    if seek_sentinels and (
        changed := _reinterpreted(backend, source, sample, rows, seek_codes, time, shaped, settled)
    ):
        source = converted(source, changed)
        sample = sample_of(backend, source, rows)
    given, counts, columns, first = source.schema, iter(sample.counts), [], 0
    choices: Any = {key: given.reading.get(key) for key in FIT_HINTS}
    column: Any
    for j, column in enumerate(given.columns or ()):
        if column.is_coded:
            own, hints = next(counts).toarray().ravel(), Hints(**choices)
            columns.append(
                _refitted(column, earlier[j], own, hints) if j < len(earlier) else column.fitted(own, hints)
            )
            continue
        is_empty = (
            column.name not in settled and not sample.low[first] <= sample.high[first]
            if column.width
            else False
        )
        columns.append(replace(column, empty=is_empty) if isinstance(column, Number) else column)
        first += column.width
    schema = given.with_columns(columns) if columns else given
    if not schema.n_features:
        raise DpolyError("Every column is an identifier, or has only gaps, so there is nothing to train on.")
    if schema.many_values and schema.n_features > MAX_WIDTH:
        raise DpolyError(
            f"The columns give {schema.n_features:,} features, and dpoly takes up to {MAX_WIDTH:,}. Raise the least "
            "count of a value, or lower the most categories or the buckets."
        )
    # An identifier no longer has codes.
    coded = [new.is_coded for old, new in zip(given.columns or (), columns, strict=True) if old.is_coded]
    sample = replace(sample, counts=list(compress(sample.counts, coded)))
    return converted(source, schema), sample.converted(schema, given)


def _refitted(column: Any, earlier: Any, counts: Any, hints: Hints) -> Column:
    """The column of a model that keeps every feature of the `earlier` one, and its pool."""
    old, new = (getattr(each, "tag", each) for each in (earlier, column))
    kept = old.recoding(new)[: old.size, 0].astype(np.intp)
    counts[kept] = np.maximum(counts[kept], hints.min_count or MIN_COUNT)
    counts[-2] += old.pooled
    counts[-1] += any(marker in getattr(old, "categories", ()) for marker in old.markers)
    case = "keep" if getattr(old, "keep_case", False) else "merge"
    if isinstance(column, Categorical):
        return column.with_vocabulary(
            counts, replace(hints, letter_case=case), many=old.pooled, may_identify=False
        )
    return column.fitted(counts, replace(hints, letter_case=case))


def with_known_ranges(sample: Sample, known: Model | None) -> Sample:
    """The sample, with ranges that include those of a model whose columns are its first."""
    if known is None or known.ranges is None:
        return sample
    low, high, count = sample.low.copy(), sample.high.copy(), known.ranges.shape[1]
    numbers = [each for each in known.schema.all_columns if not each.is_coded]
    is_empty = np.repeat(
        [getattr(each, "empty", False) for each in numbers], [each.width for each in numbers]
    )
    ranges = np.where(is_empty, np.nan, known.ranges)
    low[:count], high[:count] = np.fmin(low[:count], ranges[0]), np.fmax(high[:count], ranges[1])
    return replace(sample, low=low, high=high)


def _reinterpreted(
    backend: Backend,
    source: Source,
    sample: Sample,
    rows: int,
    seek_codes: bool,
    time: Any,
    shaped: Collection[Any],
    settled: list[str],
) -> Schema | None:
    """The schema with the sentinels and the codes that its numbers prove to have, or None if they have none."""
    schema, columns = source.schema, list(source.schema.all_columns)
    parts, firsts = (
        schema.split(sample.arrays["X"]),
        np.cumsum([0, *(c.width * (not c.is_coded) for c in columns)]),
    )
    some, codes = slice(None, None, -(-len(sample.arrays["weight"]) // CODE_ROWS) or 1), []
    numbers = (parts[j][some, 0] for j, column in enumerate(columns) if isinstance(column, Number))
    seek_codes = seek_codes and not all((values > np.floor(values)).any() for values in numbers)
    responses = _responses(schema, parts, sample.arrays.get("y"), some) if seek_codes else {}
    for j, column in enumerate(columns):
        if not isinstance(column, Number) or column.name in settled or not column.width:
            continue
        values = parts[j][:, 0].astype(np.float64)
        found = sentinels(values, sample.low[firsts[j]], sample.high[firsts[j]])
        if column.name in shaped:
            # As a gap, such a value would leave its band, and break the order of a monotone curve.
            for value in found:
                warnings.warn(
                    f"The value {value:g} of {column.name!r} lies far from the others. It counts as a number, because "
                    "the column is monotone or banded. If it stands for a gap, give it to --missing, or make it NaN.",
                    stacklevel=1,
                )
        elif found:
            columns[j] = replace(column, sentinels=(*column.sentinels, *found))
        elif column.name != time and (others := [ranks for i, ranks in responses.items() if i != j]):
            codes += [j] * holds_codes(
                column.name, values[some], np.array(others), knot_count(rows, schema.n_numbers)
            )
    for j, profile in zip(codes, counted_values(backend, source, codes) if codes else (), strict=True):
        columns[j] = Categorical(columns[j].name, columns[j].missing, numbered=True).following(
            profile, Hints()
        )
    return None if tuple(columns) == schema.all_columns else schema.with_columns(columns)


def _responses(schema: Schema, parts: list[Any], y: Any, some: slice) -> dict[int, Any]:
    """The ranks of the target, under the key -1, and of the first columns."""
    found = {} if y is None else {-1: _ranks(y.reshape(len(y), -1)[some, 0], ordered=y.dtype.kind != "U")}
    for j, (column, values) in enumerate(zip(schema.all_columns[:CODE_RESPONSES], parts, strict=False)):
        if not column.is_sparse:
            found[j] = _ranks(values[some, 0], ordered=not column.is_coded)
    return found


def _ranks(values: Any, ordered: bool) -> Any:
    """Values without an order get a random one. It follows from their first rows, and not from their codes."""
    _, firsts, index, counts = np.unique(values, return_index=True, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2 if ordered else uniform(firsts.astype(np.uint64), 0))[index]

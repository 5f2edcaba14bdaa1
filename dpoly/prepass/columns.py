"""Derive a model's columns from those of its training data.

This decides whether the data is a table, which numbers are sentinels (such as -999 for a missing value),
which numeric columns hold codes (such as user ids), and which rare categories are pooled into one feature.
"""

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

# These counts of numeric columns distinguish tables from pixels and embeddings. A table has at most
# `MOST_NUMBERS`, or `MOST_UNNAMED_NUMBERS` if they have no names. Data with at least `MANY_NUMBERS` is not a
# table if nearly all of them have similar ranges.
MOST_NUMBERS, MOST_UNNAMED_NUMBERS, MANY_NUMBERS = 1024, 256, 3 * ALIKE_COLUMNS
# The number of leading rows that are examined to distinguish a table from pixels or embeddings.
FIRST_ROWS = 2000
# The test of whether a numeric column holds codes uses at most `CODE_ROWS` rows. It compares the column with
# the target and with the first `CODE_RESPONSES` columns.
CODE_ROWS, CODE_RESPONSES = 30_000, 32


def is_table(backend: Backend, source: Source, pieces: Pieces) -> bool:
    """Return whether the numeric columns measure different things, unlike pixels or embeddings.

    At most the first piece of rows is read. Many 0/1 columns beside a few other columns count as a table
    whose categories the user has one-hot encoded.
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
    """Return the range (maximum - minimum) of each numeric column that varies in the first rows.

    Also return how many of those columns have values other than 0 and 1.
    """
    X = schema.separated(numeric(fetch(handle))[:FIRST_ROWS])[0]
    X = X.toarray() if scipy.sparse.issparse(X) else X
    low, high = column_range(X, gaps=True)
    is_measured = ((X != 0) & (X != 1) & (X == X)).any(axis=0)
    return (high - low)[high > low], int(np.sum(is_measured & (high > low)))


def sample_of(backend: Backend, source: Source, rows: int, pieces: Pieces | None = None) -> Sample:
    """Return a random sample of the source, as large as the driver's memory budget allows, with column statistics.

    `rows` is the number of the source's rows that have a positive weight.
    """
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
    """Return the source converted to the columns that its model will have, and a sample of its rows.

    `seek_sentinels` looks for numbers that stand for a missing value, and `seek_codes` then also looks for
    numeric columns that should be categorical. The column `time` never becomes categorical. In the `shaped`
    columns, which are monotone or banded, every value stays a number.

    In a warm start, the first columns are those of the `known` model, and keep their kinds and their
    categories.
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
    # A categorical column that turned out to be an identifier has no codes, so its category counts are
    # dropped.
    coded = [new.is_coded for old, new in zip(given.columns or (), columns, strict=True) if old.is_coded]
    sample = replace(sample, counts=list(compress(sample.counts, coded)))
    return converted(source, schema), sample.converted(schema, given)


def _refitted(column: Any, earlier: Any, counts: Any, hints: Hints) -> Column:
    """Fit a column of categories or tags in a warm start, keeping every feature that the `earlier` column has.

    That includes its pooled feature for rare values. `counts` has the frequency of each category, then of
    unknown values, then of missing values. It is raised in place, so that the earlier features pass the
    minimum count.
    """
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
    """Return the sample with each numeric range widened to include the training range of the `known` model.

    The model's columns must be the first columns of the sample.
    """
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
    """Return the schema updated for the sentinels and columns of codes found in the sample, or None if none are found.

    A sentinel is a number such as -999 that stands for a missing value. The columns named in `settled` are
    not examined.
    """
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
            # Treating this value as missing would take it out of its band, or break the order of a monotone
            # curve. It therefore stays a number, with a warning.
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
    """Return the ranks of the variables with which `holds_codes` compares a column, for the rows `some`.

    The key -1 holds the target's ranks, and the key j those of column j, for the first dense columns.
    """
    found = {} if y is None else {-1: _ranks(y.reshape(len(y), -1)[some, 0], ordered=y.dtype.kind != "U")}
    for j, (column, values) in enumerate(zip(schema.all_columns[:CODE_RESPONSES], parts, strict=False)):
        if not column.is_sparse:
            found[j] = _ranks(values[some, 0], ordered=not column.is_coded)
    return found


def _ranks(values: Any, ordered: bool) -> Any:
    """Return the rank of each value. Values that are not `ordered`, such as categories, get pseudo-random ranks.

    Such a rank is a hash of the row in which the value first occurs, so it does not depend on how categories
    are numbered.
    """
    _, firsts, index, counts = np.unique(values, return_index=True, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2 if ordered else uniform(firsts.astype(np.uint64), 0))[index]

"""One pass over the features, which collects what their encoding needs: ranges, means, counts and a sample of rows.

A hash of each row's position decides whether it is sampled, so the sample depends on neither chunks nor
workers.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dpoly.engine.protocol import Backend
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema
from dpoly.sources.arrays import InMemory
from dpoly.sources.hashes import content_numbers, uniform
from dpoly.sources.matching import conversion
from dpoly.sources.pieces import Piece, Pieces
from dpoly.sources.rows import column_range, fetch, labels, numeric, present_sums, refuse_infinity, stacked
from dpoly.sources.source import Source


@dataclass(frozen=True)
class Sample:
    """A random sample of the rows with positive weight, with column statistics over all rows of positive weight.

    - `parts` holds the sampled rows, as one dictionary of arrays for each piece of the data. `arrays` joins
      them.
    - `low` and `high` are each numeric feature's minimum and maximum, or NaN if all its values are missing.
    - `sums`, with shape (3, numeric features), holds each feature's weighted sum, the total weight of the
      rows in which it is present, and its number of missing values.
    - `counts` holds the frequency of each category, for each column of categories or tags.
    """

    parts: list[dict[str, Any]]
    low: Floats
    high: Floats
    sums: Floats
    counts: list[Any]

    def __add__(self, other: "Sample") -> "Sample":
        counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        ranges = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Sample(self.parts + other.parts, *ranges, self.sums + other.sums, counts)

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """The sampled rows as the arrays "X", "weight" and "position", and "y" and "group" if the data has them."""
        return {name: stacked([part[name] for part in self.parts]) for name in self.parts[0]}

    @property
    def means(self) -> Floats:
        """The weighted mean of each numeric feature, or 0 for a feature whose values are all missing."""
        return np.divide(self.sums[0], self.sums[1], out=np.zeros(len(self.low)), where=self.low <= self.high)

    @property
    def has_gaps(self) -> bool:
        return bool(self.sums[2].any())

    def converted(self, wanted: Schema, given: Schema) -> "Sample":
        """Return the sample with its rows converted from the schema `given` to the schema `wanted`.

        The statistics are not converted, so both schemas must have the same numeric features.
        """
        convert = conversion(wanted, given)
        return replace(self, parts=[self.arrays | {"X": convert(self.arrays["X"], 0)}]) if convert else self

    def thinned(self, rows: int) -> "Sample":
        """Return the sample reduced to roughly `rows` evenly spaced rows, with its statistics unchanged."""
        step = max(len(self.arrays["weight"]) // rows, 1)
        return replace(self, parts=[{name: array[::step] for name, array in self.arrays.items()}])

    def source(self, schema: Schema) -> Source:
        """Return the sampled rows as an in-memory data source."""
        arrays: dict[str, Any] = {
            name: InMemory(array) for name, array in self.arrays.items() if name != "position"
        }
        return Source(schema, **arrays)

    def without_repeats(self) -> "Sample":
        """Return the sample with identical rows merged into one row that has their summed weight.

        The rows are ordered by their content, so the result does not depend on their original order.
        """
        X, y, weight = (self.arrays[name] for name in ("X", "y", "weight"))
        targets = np.unique(y, axis=0, return_inverse=True)[1].ravel().astype(np.uint64)
        _, first, index = np.unique(np.column_stack([targets, content_numbers(X)]), True, True, axis=0)
        weight, position = np.bincount(index.ravel(), weight), np.arange(len(first))
        return replace(self, parts=[{"X": X[first], "y": y[first], "weight": weight, "position": position}])


def take_sample(backend: Backend, schema: Schema, pieces: Pieces, fraction: float) -> Sample:
    return pieces.reduce(backend, partial(sample_piece, schema.outline(), fraction))


def sample_piece(schema: Schema, fraction: float, piece: Piece) -> Sample:
    """Return the statistics of one piece of the rows, with a random `fraction` of those rows."""
    X, y, weight, group = numeric(fetch(piece.X)), *map(fetch, (piece.y, piece.weight, piece.group))
    refuse_infinity(X, piece.start, schema)
    # This call is made only for its check: it raises an error if a row's offset is missing.
    schema.offsets(X, piece.start)
    weight = np.ones(piece.rows) if weight is None else np.asarray(weight, np.float64).ravel()
    counted = weight > 0
    position = np.arange(piece.start, piece.start + piece.rows, dtype=np.uint64)
    chosen = counted & (uniform(position, 0) < fraction)
    beside = {
        name: labels(each).reshape(np.shape(each))
        for name, each in (("y", y), ("group", group))
        if each is not None
    }
    part = {
        name: array[chosen]
        for name, array in {"X": X, "weight": weight, "position": position, **beside}.items()
    }
    numbers, coded = schema.separated(X if counted.all() else X[counted])
    columns: list[Any] = [column for column in schema.columns or () if column.is_coded]
    counts = [column.counts(values) for column, values in zip(columns, coded, strict=True)]
    return Sample([part], *column_range(numbers, gaps=True), present_sums(numbers, weight[counted]), counts)

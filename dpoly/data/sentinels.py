"""A warning for values such as -999, which stand for a missing number and would be trained on as numbers."""

import warnings
from collections import Counter

import numpy as np

from dpoly.blocks.block import Array, Block, Rows
from dpoly.engine.protocol import Engine
from dpoly.linalg.krylov import Floats
from dpoly.models.schema import Schema

# These decide only what is warned of. They change no fit.
SCREENED_ROWS, CONFIRMED_ROWS = 1000, 200_000
SCREENED_VALUES = 4096
DEVIATIONS = 10
NAMED = 5


def warn_of_sentinels(engine: Engine, low: Floats, high: Floats, rows: int, schema: Schema) -> None:
    """Warn of a column's lowest or highest value if it looks like a code, and stands far from all the others.

    A code is negative or at least 99, and either occurs more than once or is written in nines. It stands far
    if its distance from the other values exceeds both their range and `DEVIATIONS` of their deviations.
    """
    columns, values = np.tile(np.arange(len(low)), 2), np.concatenate([low, high])
    extent = (high - low)[columns]
    suspects = np.flatnonzero((extent > 0) & ((values < 0) | (values >= 99)))
    suspects = suspects[np.argsort(-np.abs(values[suspects]), kind="stable")[:SCREENED_VALUES]]
    # Measured from the other end of the column, in units of its range, the suspect lies at 1.
    origins = np.concatenate([high, low])
    for sample in (SCREENED_ROWS, CONFIRMED_ROWS):
        if not len(suspects):
            return
        selection = Rows(fraction=min(sample / rows, 1.0))
        arguments = columns[suspects], origins[suspects], values[suspects]
        (hits, others, total, squares), reach = engine.reduce(
            positions, *arguments, rows=selection, combine=lambda a, b: (a[0] + b[0], np.maximum(a[1], b[1]))
        )
        deviation = np.sqrt(
            np.maximum(squares / np.maximum(others, 1) - (total / np.maximum(others, 1)) ** 2, 0)
        )
        # A column of two values has no sentinel, unless one is so large that it rounds the others together.
        varied = (reach > 1e-6) | (np.abs(values[suspects]) > 1e6 * np.abs(origins[suspects])) & (
            extent[suspects] > 1e6
        )
        far = varied & (1 - reach > np.maximum(reach, DEVIATIONS * deviation))
        suspects, hits = suspects[far], hits[far]
        if selection.fraction == 1:
            break
    occurrences: Counter[float] = Counter()
    for value, count in zip(values[suspects], hits, strict=True):
        occurrences[value] += count
    codes = [i for i in suspects if occurrences[values[i]] > 1 or set(f"{abs(values[i]):g}") == {"9"}]
    if codes:
        names = schema.labels()
        found = ", ".join(f"{values[i]:g} in column {names[columns[i]]!r}" for i in codes[:NAMED])
        more = f" and {len(codes) - NAMED} more" if codes[NAMED:] else ""
        warnings.warn(
            f"These values lie far from all others of their column: {found}{more}. If they stand for missing "
            "numbers, fill those in, for example by importing with --missing VALUE --impute. They are being "
            "trained on as numbers, which can spoil the model.",
            stacklevel=1,
        )


def positions(block: Block, columns: Array, origins: Floats, values: Floats) -> tuple[Array, Array]:
    """With each suspect value at 1 and its origin at 0: the rows at 1, and the count, sum and sum of squares
    of the other positions, as (4, suspects); and the highest of those other positions."""
    xp = block.xp
    columns, origins, values = map(xp.asarray, (columns, origins, values))
    sums, reach = xp.zeros((4, len(columns))), xp.zeros(len(columns))
    step = max(2**18 // len(columns), 1)
    for start in range(0, len(block), step):
        part = xp.arange(start, min(start + step, len(block)))
        X = block.X[part if block.index is None else block.index[part]]
        X = block.features(X)[:, columns].toarray() if block.sparse else X[:, columns]
        if not block.sparse and block.center is not None and block.scale is not None:
            X = X * block.scale[columns] + block.center[columns]
        position = (X - origins) / (values - origins)
        hit = position > 1 - 1e-5
        position[hit] = 0
        sums += xp.stack(
            [hit.sum(axis=0), (~hit).sum(axis=0), position.sum(axis=0), (position**2).sum(axis=0)]
        )
        reach = np.maximum(reach, position.max(axis=0))
    return sums, reach

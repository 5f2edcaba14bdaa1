"""Counts the distinct values of a text column in bounded memory."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The largest number of categories that a model keeps for one column by default. Counting is exact up to twice
# this number of distinct values.
MAX_VALUES = 2_000_000
_NOTHING = pa.table({"value": pa.array([], pa.large_string()), "count": pa.array([], pa.int64())})


class ValueCounts:
    """The number of rows with each distinct text.

    The counts are exact up to 2 * `MAX_VALUES` distinct values. Whenever there are more, only the
    `MAX_VALUES` most frequent are kept, and the rows of the discarded values are added to `forgotten`.
    """

    def __init__(self) -> None:
        self._tables = [_NOTHING]
        self._waiting = self.forgotten = 0

    @classmethod
    def of(cls, values: pa.Array, counts: Any) -> "ValueCounts":
        result = cls()
        result.add(values, counts)
        return result

    def add(self, values: pa.Array, counts: Any) -> None:
        self._tables.append(pa.table({"value": values.cast(pa.large_string()), "count": counts}))
        self._waiting += len(values)
        if self._waiting > np.clip(2 * len(self._tables[0]), 2**12, MAX_VALUES):
            self._merge()

    def __iadd__(self, other: "ValueCounts") -> "ValueCounts":
        if not other.is_empty:
            self.add(*other.arrays())
        self.forgotten += other.forgotten
        return self

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or len(self._tables[0]))

    def arrays(self) -> tuple[pa.Array, Any]:
        """The distinct values and their counts, in no particular order."""
        self._merge()
        return self._tables[0]["value"].combine_chunks(), self._tables[0]["count"].to_numpy()

    def most_frequent(self, limit: int) -> tuple[pa.Array, Any]:
        """The `limit` most frequent values and their counts, by descending count and then by ascending value."""
        self._merge()
        top = _most_frequent(self._tables[0], limit)
        return top["value"].combine_chunks(), top["count"].to_numpy()

    def _merge(self) -> None:
        """Combines the pending tables of counts into one, and discards rare values if there are too many."""
        if not self._waiting:
            return
        table = (
            pa.concat_tables(self._tables).group_by("value", use_threads=False).aggregate([("count", "sum")])
        )
        table = table.select(["value", "count_sum"]).rename_columns(["value", "count"])
        if len(table) > 2 * MAX_VALUES:
            rows, table = pc.sum(table["count"]).as_py(), _most_frequent(table, MAX_VALUES)
            self.forgotten += rows - pc.sum(table["count"]).as_py()
        self._tables, self._waiting = [table], 0


def _most_frequent(table: pa.Table, limit: int) -> pa.Table:
    if not len(table):
        return table
    order = [("count", "descending"), ("value", "ascending")]
    if 0 < 4 * limit < len(table):
        table = table.take(pc.select_k_unstable(table, limit, order))
    return table.sort_by(order).slice(0, limit)

"""Splits rows between a training store and a test store, one batch at a time."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.readers.stream import Rows
from dpoly.sources.hashes import content_numbers, group_numbers, uniform
from dpoly.sources.rows import labels
from dpoly.sources.timeline import Latest

# Only this many groups are numbered in order of appearance. Later groups are assigned to a store by a hash,
# so that memory stays bounded.
MAX_NUMBERED_GROUPS = 100_000
_GOLDEN = (5**0.5 - 1) / 2


class Splitter:
    """Decides which rows are test rows.

    By default row i is a test row if (i * g + offset) mod 1 < `fraction`, where g = 0.618... is the inverse
    of the golden ratio and the offset comes from `seed`. This low-discrepancy sequence keeps the test share
    close to `fraction` in every stretch of the input, even if the file is sorted. If the rows have groups, i
    is the number of the row's group in order of first appearance.

    With `by_content`, a hash of the row's features decides instead, so that duplicate rows stay on one side.
    With `latest`, the test rows are the most recent ones.
    """

    def __init__(
        self, fraction: float, seed: int, by_content: bool = False, latest: Latest | None = None
    ) -> None:
        self._by_content, self._latest = by_content, latest
        self._fraction, self._seed, self._rows = fraction, seed, 0
        self._offset = np.random.default_rng(seed).random()
        self.groups: dict[Any, int] = {}

    @property
    def reads_values(self) -> bool:
        """Whether the split depends on the rows' feature values, and not only on their positions and groups."""
        return self._by_content or self._latest is not None

    def from_row(self, row: int) -> "Splitter":
        """A copy for a task whose first row has the number `row` in the whole input.

        The copy assigns groups just as this splitter does, provided that all groups were numbered beforehand.
        """
        splitter = copy.copy(self)
        splitter._rows = row
        return splitter

    def number_groups(self, groups: Iterable[Any]) -> None:
        """Gives each new group the next number, until `MAX_NUMBERED_GROUPS` groups have one."""
        for name in groups:
            if len(self.groups) < MAX_NUMBERED_GROUPS:
                self.groups.setdefault(name, len(self.groups))

    def test_rows(self, rows: Rows) -> NDArray[np.bool_]:
        if self._latest is not None:
            return self._latest.holds(rows.X, rows.values.get("group"))
        if self._by_content:
            return uniform(content_numbers(rows.X), self._seed) < self._fraction
        return self.is_test(rows.X.shape[0], rows.values.get("group"))

    def is_test(self, count: int, group: Any) -> NDArray[np.bool_]:
        """A mask of the test rows among the next `count` rows, by position or, if `group` is given, by group."""
        if group is None:
            self._rows += count
            return self._golden_sequence(np.arange(self._rows - count, self._rows)) < self._fraction
        names, first, inverse = np.unique(labels(group), return_index=True, return_inverse=True)
        self.number_groups(names[np.argsort(first)].tolist())
        places = np.array([self.groups.get(name, -1) for name in names.tolist()])
        points = self._golden_sequence(places)
        points[places < 0] = uniform(group_numbers(names[places < 0]), self._seed)
        return (points < self._fraction)[inverse]

    def _golden_sequence(self, places: NDArray[Any]) -> NDArray[np.float64]:
        return (places * _GOLDEN + self._offset) % 1

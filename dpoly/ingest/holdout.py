"""Dealing rows to a training and a test store, as they stream by."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.readers.stream import Rows
from dpoly.sources.hashes import content_numbers, group_numbers, uniform
from dpoly.sources.rows import labels
from dpoly.sources.timeline import Latest

DEALT_GROUPS = 100_000  # Groups after this many are assigned by a hash, so that memory stays bounded.
_GOLDEN = (5**0.5 - 1) / 2


class Dealer:
    """Rows, or groups as they first appear, step round a circle by the golden ratio, and an arc of it
    is the test set. So its share is close to `fraction` in every stretch of a sorted file. Rows that are dealt
    `by_content` go by a hash of their features instead, so that copies stay on one side. Where the `latest` rows are
    given, those are the test set."""

    def __init__(
        self, fraction: float, seed: int, by_content: bool = False, latest: Latest | None = None
    ) -> None:
        self._by_content, self._latest = by_content, latest
        self._fraction, self._seed, self._rows = fraction, seed, 0
        self._offset = np.random.default_rng(seed).random()
        self.groups: dict[Any, int] = {}

    @property
    def reads_values(self) -> bool:
        """Whether a row's side depends on more than its position and its group."""
        return self._by_content or self._latest is not None

    def from_row(self, row: int) -> "Dealer":
        """A dealer for the rows from this one on. It deals groups as this one does, once this has met them all."""
        dealer = copy.copy(self)
        dealer._rows = row
        return dealer

    def meet(self, groups: Iterable[Any]) -> None:
        for name in groups:
            if len(self.groups) < DEALT_GROUPS:
                self.groups.setdefault(name, len(self.groups))

    def test_rows(self, rows: Rows) -> NDArray[np.bool_]:
        if self._latest is not None:
            return self._latest.holds(rows.X, rows.values.get("group"))
        if self._by_content:
            return uniform(content_numbers(rows.X), self._seed) < self._fraction
        return self.is_test(rows.X.shape[0], rows.values.get("group"))

    def is_test(self, count: int, group: Any) -> NDArray[np.bool_]:
        if group is None:
            self._rows += count
            return self._turn(np.arange(self._rows - count, self._rows)) < self._fraction
        names, first, inverse = np.unique(labels(group), return_index=True, return_inverse=True)
        self.meet(names[np.argsort(first)].tolist())
        places = np.array([self.groups.get(name, -1) for name in names.tolist()])
        turns = self._turn(places)
        turns[places < 0] = uniform(group_numbers(names[places < 0]), self._seed)
        return (turns < self._fraction)[inverse]

    def _turn(self, places: NDArray[Any]) -> NDArray[np.float64]:
        return (places * _GOLDEN + self._offset) % 1

"""A matrix of features in the making, dense or sparse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.linalg.krylov import Floats


class Entries:
    def __init__(self, rows: int, width: int, sparse: bool) -> None:
        self._shape, self._sparse, self._has_numbers = (rows, width), sparse, False
        # A slot has one entry in every row: its feature, and its value, which may be 0.
        self._slots: list[tuple[Any, Any]] = []
        self._blocks: list[tuple[int, Any]] = []  # Each has its first feature, and a dense or sparse matrix.

    def add_numbers(self, features: Sequence[int], values: Floats) -> None:
        self._slots += zip(features, values.T, strict=True)
        self._has_numbers |= len(features) > 0

    def add_vectors(self, start: int, rows: Any) -> None:
        self._blocks.append((start, rows))
        self._has_numbers = True

    def add_ones(self, start: int, codes: Any, rows: Any = None) -> None:
        """A 1 at `start` plus each code that is not -1, in each row or else in `rows`. Repeats add up."""
        if rows is None:
            self._slots.append((start + np.maximum(codes, 0), codes >= 0))
        else:
            places = rows[codes >= 0].astype(np.int32), (start + codes[codes >= 0]).astype(np.int32)
            ones = np.ones(len(places[0]), np.float32)
            self._blocks.append((0, scipy.sparse.csr_array((ones, places), self._shape)))

    def matrix(self) -> Any:
        """It is float64, unless it is sparse and has only counts."""
        rows, slots = self._shape[0], len(self._slots)
        dtype = np.float32 if self._sparse and not self._has_numbers else np.float64
        features, values = np.empty((slots, rows), np.int32), np.empty((slots, rows), dtype)
        for i, slot in enumerate(self._slots):
            features[i], values[i] = slot
        if not self._sparse:
            X = np.zeros(self._shape)
            X[np.arange(rows), features] = values
            for start, block in self._blocks:
                X[:, start : start + block.shape[1]] = (
                    block.toarray() if scipy.sparse.issparse(block) else block
                )
            return X
        starts = slots * np.arange(rows + 1, dtype=np.int32)
        matrix = scipy.sparse.csr_array((values.T.ravel(), features.T.ravel(), starts), self._shape)
        matrix.eliminate_zeros()
        matrix.sort_indices()
        for start, block in self._blocks:
            block = scipy.sparse.csr_array(block)
            matrix += scipy.sparse.csr_array((block.data, block.indices + start, block.indptr), self._shape)
        return matrix

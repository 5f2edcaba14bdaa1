"""Hashes of rows, which give rows their sampling keys and validation folds, and give a data set its checksum."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from dpoly.blocks.block import KEY_BITS, Array


def uniform(values: NDArray[np.uint64], seed: int) -> NDArray[np.float64]:
    """Hash each value to a pseudo-random number in [0, 1) with SplitMix64. The result has `KEY_BITS` bits."""
    x = values * np.uint64(0x9E3779B97F4A7C15) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(multiplier)
    return (x >> np.uint64(64 - KEY_BITS)).view(np.int64) / 2.0**KEY_BITS


def group_numbers(group: NDArray[Any]) -> NDArray[np.uint64]:
    """Map each row's group label to an integer that is the same in every block and every process."""
    if group.dtype.kind in "biu":
        return group.astype(np.uint64)
    names, inverse = np.unique(group, return_inverse=True)
    return np.array([zlib.crc32(str(name).encode()) for name in names], dtype=np.uint64)[inverse]


def content_numbers(X: Array) -> NDArray[np.uint64]:
    """A hash of each row's features, which is the same whether they are stored dense or sparse."""

    def mixed(values: NDArray[Any]) -> NDArray[np.uint64]:
        # Equal values must have equal bits. Adding 0 turns -0 into 0, which hashes to 0 like an unstored
        # sparse entry. `fmin` turns NaN, which has many bit patterns, into infinity, which has one.
        bits = np.fmin(np.add(values, 0.0, dtype=np.float64), np.inf).view(np.uint64)
        bits ^= bits >> np.uint64(32)
        bits *= np.uint64(0xBF58476D1CE4E5B9)
        bits ^= bits >> np.uint64(29)
        return bits

    multipliers = np.random.SeedSequence(0).generate_state(X.shape[1], np.uint64) | np.uint64(1)
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array((mixed(X.data), X.indices, X.indptr), X.shape) @ multipliers
    parts = np.array_split(X, X.size // 30_000 + 1)
    return np.concatenate([np.einsum("ij,j->i", mixed(part), multipliers) for part in parts])


def rows_checksum(position: NDArray[np.uint64], X: Array, others: Sequence[Array]) -> int:
    """Return the sum over the rows of a hash of each row's position, its features and the columns `others`."""
    if scipy.sparse.issparse(X):
        features = content_numbers(X)
    else:
        # Summing a row's bit patterns is fast but cannot detect reordered columns, so every 256th row is also
        # hashed in full.
        features, some = _bit_sums(X).astype(np.uint64), position & np.uint64(255) == 0
        features[some] += content_numbers(X[some])
    return int(2**24 * uniform(features + content_numbers(np.vstack([*others, position]).T), 0).sum())


def _bit_sums(X: Array) -> Array:
    bits = X.view(f"u{X.itemsize}") if X.itemsize <= 8 else X.astype(np.float64).view("u8")
    return np.einsum("ij->i", bits)

"""Polynomials that vanish on data, kept as VCA builds them: each degree from products of lower ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial

Multiply = Callable[[Floats, Floats], Floats]
TILE_CELLS = 2**19
SMALLEST_SIZE = 1e-6  # above float32's rounding, since generators have unit gradients on rows of unit length


@dataclass(frozen=True)
class Degree:
    """Each row combines the lower non-vanishing polynomials, the constant first, and then the candidates.

    Non-vanishing polynomials have mean square 1 on the data. Generators have gradients of mean square
    1 there, so their `distances`, the root mean square of their values, are about the data's from
    their zero sets.
    """

    nonvanishing: Floats
    generators: Floats
    distances: Floats


@dataclass(frozen=True)
class Basis:
    """The polynomials of one set of points, from degree 1."""

    degrees: tuple[Degree, ...] = ()

    @property
    def counts(self) -> list[int]:
        return [len(degree.nonvanishing) for degree in self.degrees]

    @property
    def n_generators(self) -> int:
        return sum(len(degree.generators) for degree in self.degrees)

    def next_candidates(self) -> int:
        """Of the degree after the last, which must be 2 or more."""
        first, last = self.counts[0], self.counts[-1]
        return first * (first + 1) // 2 if len(self.degrees) == 1 else first * last

    def terms(self, one: Floats, coordinates: Floats, multiply: Multiply = np.multiply) -> Iterator[Floats]:
        """For each degree, and one more: the lower non-vanishing polynomials and then the candidates.

        Polynomials are along axis 0, in any form that `multiply` knows: values, values with
        derivatives, or coefficients. Its first argument has degree 1.
        """
        lower, candidates = one[None], coordinates
        for t, degree in enumerate(self.degrees):
            yield (terms := np.concatenate([lower, candidates]))
            latest = np.tensordot(degree.nonvanishing, terms, 1)
            if t == 0:
                first = latest
            i, j = np.indices((len(first), len(latest))).reshape(2, -1) if t else np.triu_indices(len(first))
            lower, candidates = np.concatenate([lower, latest]), multiply(first[i], latest[j])
        yield np.concatenate([lower, candidates])

    def generators(self, one: Floats, coordinates: Floats, multiply: Multiply = np.multiply) -> list[Floats]:
        """By degree, in the form of `terms`."""
        terms = self.terms(one, coordinates, multiply)
        return [np.tensordot(d.generators, each, 1) for d, each in zip(self.degrees, terms, strict=False)]


@dataclass(frozen=True)
class Vanishing:
    """Bases on z = projection (x - center). A classifier has one a class, and `linear` on their sizes."""

    center: Floats
    projection: Floats
    bases: tuple[Basis, ...] = ()
    linear: Polynomial | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Vanishing":
        bases = tuple(
            Basis(tuple(Degree(**degree) for degree in basis["degrees"])) for basis in data["bases"]
        )
        return cls(
            data["center"], data["projection"], bases, data["linear"] and Polynomial.from_json(data["linear"])
        )

    @property
    def n_generators(self) -> int:
        return sum(basis.n_generators for basis in self.bases)

    def coordinates(self, X: Array) -> Floats:
        """z, as (components, rows)."""
        return self.projection @ ((X.toarray() if hasattr(X, "indptr") else X) - self.center).T

    def values(self, X: Array) -> Floats:
        """Every generator's, as (rows, generators)."""
        return self._by_tile(X, lambda values: values)

    def sizes(self, X: Array) -> Floats:
        """The features of a classifier: the absolute values, without their rounding."""
        return self._by_tile(X, _sizes)

    def transform(self, X: Array) -> Floats:
        return self.values(X) if self.linear is None else self.sizes(X)

    def raw(self, X: Array) -> Floats:
        linear = self.linear
        return (
            self.values(X) if linear is None else self._by_tile(X, lambda values: linear.raw(_sizes(values)))
        )

    def _by_tile(self, X: Array, finish: Callable[[Floats], Floats]) -> Floats:
        widest = max(
            (degree.generators.shape[1] for basis in self.bases for degree in basis.degrees), default=1
        )
        step, tiles = max(TILE_CELLS // max(widest, X.shape[1]), 64), []
        for start in range(0, max(X.shape[0], 1), step):
            z = self.coordinates(X[start : start + step])
            found = [values for basis in self.bases for values in basis.generators(np.ones(z.shape[1]), z)]
            tiles.append(finish(np.vstack([z[:0], *found]).T))
        return np.vstack(tiles)


def _sizes(values: Floats) -> Floats:
    """What vanishes on every class, as one-hot columns make happen, would be standardised into a feature."""
    sizes = np.abs(values)
    return np.where(sizes < SMALLEST_SIZE, 0.0, sizes)

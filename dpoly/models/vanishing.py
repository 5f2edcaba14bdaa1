"""The fitted function of Vanishing Component Analysis (VCA): polynomials that are zero on the training rows.

Those polynomials are called *generators*. They are stored as VCA builds them, as linear combinations of
*candidates*, which are products of non-vanishing polynomials of lower degree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial

Multiply = Callable[[Floats, Floats], Floats]
# Polynomials are evaluated in batches of about this many values (rows times terms).
TILE_CELLS = 2**19
# A classifier treats a generator's absolute value below this as 0. It exceeds the rounding error of float32
# data, because the generators have gradients of norm about 1, on rows scaled to a length of about 1.
SMALLEST_SIZE = 1e-6


@dataclass(frozen=True)
class Degree:
    """The polynomials of one degree. Each row of `nonvanishing` and of `generators` is one polynomial's coefficients.

    The coefficients apply to the constant 1, then the non-vanishing polynomials of lower degree, and then this degree's
    candidates.

    Non-vanishing polynomials are scaled to mean square 1 on the data. Generators are scaled so that their gradients
    have mean square 1 there. `distances` holds the root mean square of each generator's values, which is therefore
    about the distance of the data from that generator's zero set.
    """

    nonvanishing: Floats
    generators: Floats
    distances: Floats


@dataclass(frozen=True)
class Basis:
    """The polynomials that VCA found for one set of points, such as one class. `degrees[0]` has those of degree 1."""

    degrees: tuple[Degree, ...] = ()

    @property
    def counts(self) -> list[int]:
        """The number of non-vanishing polynomials of each degree."""
        return [len(degree.nonvanishing) for degree in self.degrees]

    @property
    def n_generators(self) -> int:
        return sum(len(degree.generators) for degree in self.degrees)

    def next_candidates(self) -> int:
        """Return the number of candidate polynomials of the next degree. The basis must already have degree 1."""
        first, last = self.counts[0], self.counts[-1]
        return first * (first + 1) // 2 if len(self.degrees) == 1 else first * last

    def terms(self, one: Floats, coordinates: Floats, multiply: Multiply = np.multiply) -> Iterator[Floats]:
        """Yield the terms that each degree's polynomials combine, and finally those of the next degree.

        A degree's terms are the non-vanishing polynomials of lower degree, followed by its candidates. They
        lie along axis 0, in any representation that `multiply` can multiply: values, values with derivatives,
        or coefficients. `one` and `coordinates` are the constant 1 and the variables in that representation.
        The first argument of `multiply` always has degree 1.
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
        """Return the generators as one array for each degree, in the same representation as `terms` uses."""
        terms = self.terms(one, coordinates, multiply)
        return [np.tensordot(d.generators, each, 1) for d, each in zip(self.degrees, terms, strict=False)]


@dataclass(frozen=True)
class Vanishing:
    """A fitted VCA model, whose polynomials are written in the coordinates z = projection @ (x - center).

    Plain VCA has one basis. A classifier has one for each class, and `linear` is its logistic regression on
    the generators' absolute values.
    """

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
        """Return z = projection @ (x - center) for each row of X, of shape (components, rows)."""
        return self.projection @ ((X.toarray() if hasattr(X, "indptr") else X) - self.center).T

    def values(self, X: Array) -> Floats:
        """Return the value of every generator on each row of X, of shape (rows, generators)."""
        return self._by_tile(X, lambda values: values)

    def sizes(self, X: Array) -> Floats:
        """Return a classifier's features: the generators' absolute values, with those below SMALLEST_SIZE set to 0."""
        return self._by_tile(X, _sizes)

    def transform(self, X: Array) -> Floats:
        return self.values(X) if self.linear is None else self.sizes(X)

    def raw(self, X: Array) -> Floats:
        linear = self.linear
        return (
            self.values(X) if linear is None else self._by_tile(X, lambda values: linear.raw(_sizes(values)))
        )

    def _by_tile(self, X: Array, finish: Callable[[Floats], Floats]) -> Floats:
        """Evaluate the generators on batches of rows, apply `finish` to each batch, and stack the results."""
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
    """Return the absolute values, with those below SMALLEST_SIZE set to 0.

    A polynomial can vanish on every class, for example because one-hot columns sum to 1. Its values are then
    only rounding errors, which standardisation would otherwise amplify into a feature.
    """
    sizes = np.abs(values)
    return np.where(sizes < SMALLEST_SIZE, 0.0, sizes)

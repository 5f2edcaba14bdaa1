"""Generators as sums of monomials in the columns' names."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.vanishing import Basis, Vanishing

MAX_MONOMIALS = 2000
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Monomials:
    """Those up to a degree, highest first, each a sorted tuple of variables. Polynomials are coefficients."""

    def __init__(self, width: int, degree: int) -> None:
        if (count := math.comb(width + degree, degree)) > MAX_MONOMIALS:
            raise DpolyError(
                f"Polynomials of degree {degree} in {width} columns have {count:,} terms, and up to "
                f"{MAX_MONOMIALS:,} are written out. Use fewer columns or a lower degree."
            )
        self.all = [
            m for t in range(degree, -1, -1) for m in itertools.combinations_with_replacement(range(width), t)
        ]
        place = {monomial: i for i, monomial in enumerate(self.all)}
        self._below = math.comb(width + degree - 1, degree)  # where the monomials below the top degree start
        self._raised = [
            [place[tuple(sorted((*m, v)))] for m in self.all[self._below :]] for v in range(width)
        ]

    def times_variables(self, polynomials: Floats) -> Floats:
        """(variables, polynomials, monomials)."""
        result = np.zeros((len(self._raised), *polynomials.shape))
        for product, places in zip(result, self._raised, strict=True):
            product[:, places] = polynomials[:, self._below :]
        return result

    def generators(self, basis: Basis, affine: Floats) -> list[Floats]:
        """By degree, where the basis's coordinates are `affine` times (variables, 1)."""
        width = len(self._raised)

        def multiply(linear: Floats, other: Floats) -> Floats:
            return linear[:, -1:] * other + np.einsum(
                "pv,vpm->pm", linear[:, -width - 1 : -1], self.times_variables(other)
            )

        coordinates = np.pad(affine, ((0, 0), (len(self.all) - width - 1, 0)))
        return basis.generators(np.eye(1, len(self.all), len(self.all) - 1)[0], coordinates, multiply)


def readable(
    function: Vanishing, basis: Basis, names: Sequence[str], minimal: bool, digits: int
) -> list[str]:
    """With `minimal`, none follows from those of lower degree, and each degree is in echelon form."""
    while basis.degrees and not len(basis.degrees[-1].generators):
        basis = Basis(basis.degrees[:-1])
    if not basis.degrees:
        return []
    monomials = Monomials(len(names), len(basis.degrees))
    reach = np.linalg.norm(function.projection, axis=0)
    sizes = np.abs(function.center) + np.divide(
        1, reach, out=np.ones_like(reach), where=reach > 1e-9 * reach.max()
    )
    affine = np.column_stack([function.projection * sizes, -function.projection @ function.center])
    by_degree = monomials.generators(basis, affine)  # in x / sizes, where terms can be compared
    noise = [max(float(degree.distances.max(initial=0)), 1e-11) for degree in basis.degrees]
    if minimal:
        mixings = _beyond_multiples(basis, len(function.projection), noise)
        by_degree = [_echelon(mixing @ found) for mixing, found in zip(mixings, by_degree, strict=True)]
    units = np.array([np.prod(sizes[list(monomial)]) for monomial in monomials.all])
    return [
        _text(np.where(np.abs(row) > 1e-9 * np.abs(row).max(), row / units, 0), monomials, names, digits)
        for row in np.vstack(by_degree)
    ]


def _beyond_multiples(basis: Basis, width: int, noise: list[float]) -> list[Floats]:
    """By degree, the combinations of its generators that multiples of lower ones do not give."""
    monomials, mixings = Monomials(width, len(basis.degrees)), []
    ideal = np.zeros((0, len(monomials.all)))
    for found, error in zip(
        monomials.generators(basis, np.eye(width, width + 1)), itertools.accumulate(noise, max), strict=True
    ):
        floor = min(max(30 * error, 1e-6), 0.3)
        _, sizes, rows = np.linalg.svd(
            np.vstack([ideal, *monomials.times_variables(ideal)]), full_matrices=False
        )
        ideal = rows[sizes > floor]
        left, sizes, rows = np.linalg.svd(found, full_matrices=False)
        mixing, parts, fresh = np.linalg.svd(rows - rows @ ideal.T @ ideal, full_matrices=False)
        mixings.append((left / sizes @ mixing).T[parts > floor])
        ideal = np.vstack([ideal, fresh[parts > floor]])
    return mixings


def _echelon(rows: Floats) -> Floats:
    """Reduced row echelon form, passing over columns that hold little but noise."""
    rows = np.linalg.qr(rows.T)[0].T
    for k in range(len(rows)):
        strength = np.abs(rows[k:]).max(axis=0)
        column = int(np.argmax(strength > 0.05 * strength.max()))
        pivot = k + int(np.abs(rows[k:, column]).argmax())
        rows[[k, pivot]] = rows[[pivot, k]]
        rows -= np.outer(rows[:, column] / rows[k, column] * (np.arange(len(rows)) != k), rows[k])
    return rows


def _text(coefficients: Floats, monomials: Monomials, names: Sequence[str], digits: int) -> str:
    """Scaled so that the largest coefficient of the highest degree is 1."""
    terms = [(c, monomial) for c, monomial in zip(coefficients, monomials.all, strict=True) if c]
    top = [c for c, monomial in terms if len(monomial) == len(terms[0][1])]
    scale, text = next(c for c in top if abs(c) > 0.999 * max(map(abs, top))), ""
    for coefficient, monomial in terms:
        powers = [
            names[v] + (str(p).translate(_SUPERSCRIPTS) if p > 1 else "")
            for v, p in Counter(monomial).items()
        ]
        size = f"{abs(coefficient / scale):.{digits}g}"
        factors = powers if size == "1" and powers else [size, *powers]
        text += f" {'+' if coefficient / scale > 0 else '−'} {'·'.join(factors)}"
    return text[3:] if text[1] == "+" else f"−{text[3:]}"

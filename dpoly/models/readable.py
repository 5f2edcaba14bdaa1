"""Writes VCA's generators (its vanishing polynomials) as text: sums of monomials in the columns' names."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.vanishing import Basis, Vanishing

# Polynomials are written out only if their degree and number of variables allow at most this many terms.
MAX_MONOMIALS = 2000
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


class Monomials:
    """All monomials in `width` variables up to `degree`, with the highest degree first.

    A monomial is a sorted tuple of variable indices, so (0, 0, 1) is x0²·x1. A polynomial is represented by
    its vector of coefficients, in the order of `all`.
    """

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
        # `_below` is the index of the first monomial whose degree is below the highest.
        self._below = math.comb(width + degree - 1, degree)
        self._raised = [
            [place[tuple(sorted((*m, v)))] for m in self.all[self._below :]] for v in range(width)
        ]

    def times_variables(self, polynomials: Floats) -> Floats:
        """Multiply each polynomial by each variable, and return coefficients as (variables, polynomials, monomials)."""
        result = np.zeros((len(self._raised), *polynomials.shape))
        for product, places in zip(result, self._raised, strict=True):
            product[:, places] = polynomials[:, self._below :]
        return result

    def generators(self, basis: Basis, affine: Floats) -> list[Floats]:
        """Return the coefficients of the basis's generators, as one array for each degree.

        `affine` maps the vector (variables, 1) to the coordinates in which the basis is written.
        """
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
    """Return the basis's generators as text in the variables `names`, with about `digits` significant digits.

    With `minimal`, generators that follow from those of lower degree are left out, and the generators of each
    degree are combined into reduced echelon form.
    """
    while basis.degrees and not len(basis.degrees[-1].generators):
        basis = Basis(basis.degrees[:-1])
    if not basis.degrees:
        return []
    monomials = Monomials(len(names), len(basis.degrees))
    reach = np.linalg.norm(function.projection, axis=0)
    sizes = np.divide(1, reach, out=np.ones_like(reach), where=reach > 1e-9 * reach.max())
    # The generators are expanded in the scaled variables x / sizes, so that their coefficients are
    # comparable. `centred` is the expansion about the data's centre, and `found` the expansion about 0.
    centred, found = (
        monomials.generators(
            basis, np.column_stack([function.projection * sizes, -function.projection @ origin])
        )
        for origin in (0 * function.center, function.center)
    )
    if minimal:
        noise = [float(degree.distances.max(initial=0)) for degree in basis.degrees]
        mixings = _beyond_multiples(basis, len(function.projection), noise)
        found = [
            _echelon(m @ about_centre, m @ rows)
            for m, about_centre, rows in zip(mixings, centred, found, strict=True)
        ]
    units = np.array([np.prod(sizes[list(monomial)]) for monomial in monomials.all])
    # If the data lies far from the origin, the coefficients of each lower degree are about `far` times
    # larger, and cancel that much more. They are therefore printed with more digits.
    far = 1 + np.abs(function.center / sizes).max()
    degrees, texts = np.array([len(monomial) for monomial in monomials.all]), []
    for row in np.vstack(found):
        kept = np.abs(row) * far**degrees > 1e-9 * np.abs(row * far**degrees).max()
        places = np.minimum(digits + (degrees[kept].max() - degrees) * int(np.log10(far)), 15)
        terms = [(row[i] / units[i], monomials.all[i], places[i]) for i in np.flatnonzero(kept)]
        texts.append(_text(terms, names))
    return texts


def _beyond_multiples(basis: Basis, width: int, noise: list[float]) -> list[Floats]:
    """For each degree, return a matrix that combines its generators into those that are new at that degree.

    A polynomial is not new if it is a sum of multiples of generators of lower degree. `noise` has each
    degree's largest distance from the data, which sets the tolerance of that test.
    """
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


def _echelon(guide: Floats, others: Floats) -> Floats:
    """Find the row operations that put `guide` in reduced echelon form, and return `others` after those operations.

    A column whose entries are small enough to be noise is not used as a pivot.
    """
    width, factor = guide.shape[1], np.linalg.qr(guide.T)[1]
    rows = np.linalg.solve(factor.T, np.hstack([guide, others]))
    for k in range(len(rows)):
        strength = np.abs(rows[k:, :width]).max(axis=0)
        column = int(np.argmax(strength > 0.05 * strength.max()))
        pivot = k + int(np.abs(rows[k:, column]).argmax())
        rows[[k, pivot]] = rows[[pivot, k]]
        rows -= np.outer(rows[:, column] / rows[k, column] * (np.arange(len(rows)) != k), rows[k])
    return rows[:, width:]


def _text(terms: list[tuple[float, tuple[int, ...], int]], names: Sequence[str]) -> str:
    """Format (coefficient, monomial, digits) terms as a polynomial.

    The polynomial is scaled so that the largest coefficient of its highest degree is 1.
    """
    top = [c for c, monomial, _ in terms if len(monomial) == len(terms[0][1])]
    scale, text = next(c for c in top if abs(c) > 0.999 * max(map(abs, top))), ""
    for coefficient, monomial, digits in terms:
        powers = [
            names[v] + (str(p).translate(_SUPERSCRIPTS) if p > 1 else "")
            for v, p in Counter(monomial).items()
        ]
        size = f"{abs(coefficient / scale):.{digits}g}"
        factors = powers if size == "1" and powers else [size, *powers]
        text += f" {'+' if coefficient / scale > 0 else '−'} {'·'.join(factors)}"
    return text[3:] if text[1] == "+" else f"−{text[3:]}"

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
    sizes = np.divide(1, reach, out=np.ones_like(reach), where=reach > 1e-9 * reach.max())
    # Polynomials in x / sizes, where terms can be compared: about the data's centre, and about 0.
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
    # The terms of each lower degree are larger by this factor, and lose that much more to cancellation.
    far = 1 + np.abs(function.center / sizes).max()
    degrees, texts = np.array([len(monomial) for monomial in monomials.all]), []
    for row in np.vstack(found):
        kept = np.abs(row) * far**degrees > 1e-9 * np.abs(row * far**degrees).max()
        places = np.minimum(digits + (degrees[kept].max() - degrees) * int(np.log10(far)), 15)
        terms = [(row[i] / units[i], monomials.all[i], places[i]) for i in np.flatnonzero(kept)]
        texts.append(_text(terms, names))
    return texts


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


def _echelon(guide: Floats, others: Floats) -> Floats:
    """`others`, combined so as to put `guide` in reduced echelon form. Columns of noise are passed over."""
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
    """From (coefficient, monomial, digits), scaled so that the largest of the highest degree is 1."""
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

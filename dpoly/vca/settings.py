"""The options of Vanishing Component Analysis, and the checks that refuse a problem too large for memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpoly.errors import DpolyError
from dpoly.options import Number, OneOf, Options, option, seed_option

if TYPE_CHECKING:
    from dpoly.models.vanishing import Basis

# The largest number of features that VCA accepts.
MAX_WIDTH = 4096
# A kernel evaluates the polynomial terms and their derivatives on a batch of rows at a time. The array for
# one batch holds at most about this many values.
LARGEST_TILE = 2**23
# The most entries that the triangular factors of one degree may have, summed over all classes.
MAX_CELLS = 3500**2
# With max_degree="auto": the highest degree, and the most candidates that a degree above 2 may have.
AUTO_DEGREE, AUTO_CANDIDATES = 5, 200
# The default tolerance of plain VCA, which has no classes with which to choose one by validation.
TOL = 1e-6


@dataclass(frozen=True)
class Settings(Options):
    """The options of a VCA fit, from which the estimators' parameters and the command's flags are generated."""

    max_degree: int | str = option(
        "auto",
        Number(1, 50, whole=True, words=("auto",)),
        f"The highest degree of the polynomials. With auto it is {AUTO_DEGREE}, but the fit stops before any degree "
        f"above 2 that would have over {AUTO_CANDIDATES} candidate polynomials.",
    )
    tol: float | str = option(
        "auto",
        Number(0, 1, words=("auto",)),
        "A polynomial counts as vanishing if the rows' root mean square distance from its zero set is at most this "
        "fraction of their distance from their mean. With auto, a classifier chooses it by validation, and plain "
        f"VCA uses {TOL:g}.",
        defaults={"transform": TOL},
    )
    n_components: int | None = option(
        None,
        Number(1, MAX_WIDTH, whole=True, words=(None,)),
        "Project the features on this many principal components first. With k features or components, degree 2 "
        "has k (k + 1) / 2 candidate polynomials.",
        flag="--components",
    )
    standardize: bool | None = option(
        None,
        OneOf(True, False, None),
        "Scale each column to variance 1, which suits columns in different units. By default the classifier does, "
        "and plain VCA does not.",
        defaults={"transform": False, "classify": True},
    )
    alpha: float | str = option(
        "auto",
        Number(0, 1e12, words=("auto",)),
        "The strength of the logistic regression's ridge penalty. With auto it is the number of rows to the power "
        "-1.5, and at most 0.001.",
        tasks=("classify",),
    )
    seed: int = seed_option(tasks=("classify",))

    def check_size(self, width: int, rows: Sequence[int]) -> None:
        """Refuse data whose degree 2 could have too many candidates, before any features are read.

        `width` is the number of features, and `rows` has the number of rows of each class.
        """
        if width > MAX_WIDTH:
            raise DpolyError(
                f"VCA takes up to {MAX_WIDTH:,} features, and the data has {width:,}. Reduce them first."
            )
        ranks = [min(width, self.n_components or width, count) for count in rows]
        if self.max_degree != 1:
            _check_fits(2, [rank * (rank + 1) // 2 for rank in ranks], f"{max(ranks)} features give")

    def goes_on(self, growing: Sequence["Basis"]) -> bool:
        """Whether the fit should go on to the next degree. Raises an error if a requested degree is too large."""
        degree, candidates = len(growing[0].degrees) + 1, [basis.next_candidates() for basis in growing]
        if self.max_degree == "auto":
            return degree == 2 or degree <= AUTO_DEGREE and max(candidates) <= AUTO_CANDIDATES
        if degree <= int(self.max_degree):
            _check_fits(degree, candidates, "The lower degrees give")
        return degree <= int(self.max_degree)

    def workspace(self, width: int, n_sets: int) -> int:
        """Estimate the bytes that a kernel needs in addition to its block of rows, for `n_sets` classes.

        It assumes the worst case, in which no polynomial vanishes before the last degree.
        """
        rank, size, top = min(width, self.n_components or width), width, 1
        for degree in range(1, (2 if self.max_degree == "auto" else int(self.max_degree)) + 1):
            size, top = max(size, rank * top), top * (rank + degree - 1) // degree
        # Five float64 arrays of `tile` values exist at once, which makes 40 bytes for each value.
        tile = min(size**2 * (1 + rank), LARGEST_TILE)
        return 60_000_000 + 40 * tile + 80 * min(n_sets * size**2, max(MAX_CELLS, width**2))


def _check_fits(degree: int, candidates: Sequence[int], source: str) -> None:
    """Refuse a degree whose factors would exceed `MAX_CELLS`. `candidates` has a count for each class."""
    if (cells := sum(count**2 for count in candidates)) > MAX_CELLS:
        each = f" for each of {len(candidates)} classes" if len(candidates) > 1 else ""
        raise DpolyError(
            f"{source} up to {max(candidates):,} candidates at degree {degree}{each}, whose factors would take "
            f"{16 * cells / 1e9:,.2f} GB. The limit is {int((MAX_CELLS / len(candidates)) ** 0.5):,} candidates. "
            "Reduce the dimension with n_components (--components), or lower max_degree."
        )

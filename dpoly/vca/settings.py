"""What a user can ask of VCA, and what would not fit."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from dpoly.errors import DpolyError, check_number
from dpoly.models.vanishing import Basis

MAX_WIDTH = 4096
MAX_CELLS = 3500**2  # of a degree's factors, over all classes
AUTO_DEGREE, AUTO_CANDIDATES = 5, 200


@dataclass(frozen=True)
class Settings:
    """See `VCA` and `VCAClassifier` for the meaning of each."""

    max_degree: int | str = "auto"
    tol: float | str = "auto"
    n_components: int | None = None
    standardize: bool | None = None  # to classify
    alpha: float | str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        check_number("max_degree", self.max_degree, numbers.Integral, 1, 50, ("auto",))
        check_number("tol", self.tol, numbers.Real, 0, 1, ("auto",))
        check_number("n_components", self.n_components, numbers.Integral, 1, MAX_WIDTH, (None,))
        check_number("alpha", self.alpha, numbers.Real, 0, 1e12, ("auto",))
        check_number("seed", self.seed, numbers.Integral, 0, 2**63 - 1)
        if self.standardize not in (True, False, None):
            raise DpolyError(f"standardize must be True or False, not {self.standardize!r}.")

    def check_size(self, width: int, rows: Sequence[int]) -> None:
        """Refuse, before any row is read, a second degree that sets of so many rows could make too large."""
        if width > MAX_WIDTH:
            raise DpolyError(
                f"VCA takes up to {MAX_WIDTH:,} features, and the data has {width:,}. Reduce them first."
            )
        ranks = [min(width, self.n_components or width, count) for count in rows]
        if self.max_degree != 1:
            _check_fits(2, [rank * (rank + 1) // 2 for rank in ranks], f"{max(ranks)} features give")

    def goes_on(self, growing: Sequence[Basis]) -> bool:
        """Whether to form the next degree."""
        degree, candidates = len(growing[0].degrees) + 1, [basis.next_candidates() for basis in growing]
        if self.max_degree == "auto":
            return degree == 2 or degree <= AUTO_DEGREE and max(candidates) <= AUTO_CANDIDATES
        if degree <= int(self.max_degree):
            _check_fits(degree, candidates, "The lower degrees give")
        return degree <= int(self.max_degree)

    def workspace(self, width: int, n_sets: int) -> int:
        """The bytes that a kernel needs beside its block, if no polynomial vanishes before the last degree."""
        rank, size, top = min(width, self.n_components or width), width, 1
        for degree in range(1, (2 if self.max_degree == "auto" else int(self.max_degree)) + 1):
            size, top = max(size, rank * top), top * (rank + degree - 1) // degree
        return 60_000_000 + 80 * min(n_sets * size**2, max(MAX_CELLS, width**2))


def _check_fits(degree: int, candidates: Sequence[int], source: str) -> None:
    if (cells := sum(count**2 for count in candidates)) > MAX_CELLS:
        each = f" for each of {len(candidates)} classes" if len(candidates) > 1 else ""
        raise DpolyError(
            f"{source} up to {max(candidates):,} candidates at degree {degree}{each}, whose factors would take "
            f"{16 * cells / 1e9:,.2f} GB. The limit is {int((MAX_CELLS / len(candidates)) ** 0.5):,} candidates. "
            "Reduce the dimension with n_components (--components), or lower max_degree."
        )

"""What the solver knows of sparse counts, such as categories and words, beyond their variances.

In the whitened coordinates, all rare features cost alike. That suits linear weights. Neurons often do better where a
feature costs more the more frequent it is, which at the power 1 is the weighted trace norm.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Counts:
    """`costs` is each coordinate's cost at the power 1, which is 1 for one that is no count. No count costs less
    than one whose variance is `floor`. `square_slopes` is each feature's coefficient in the regression of its centred
    square on it, and 0 for one that is no count."""

    costs: Floats
    floor: float
    square_slopes: Floats

    @classmethod
    def of(
        cls, counted: NDArray[np.bool_], variances: Floats, square_slopes: Floats, shrinkage: float
    ) -> "Counts":
        """For the coordinates that the mask marks. The floor is `shrinkage` times their mean variance."""
        floor = shrinkage * variances[counted].sum() / max(np.count_nonzero(variances[counted]), 1) or 1.0
        return cls(np.where(counted, (variances + floor) / (1 + floor), 1.0), floor, square_slopes * counted)

    def scales(self, power: float) -> Floats:
        """The factor on each coordinate after which its cost is that of its squared weight."""
        return self.costs ** (-power / 2)

"""What the solver knows of sparse counts, such as categories and words, beyond their variances.

In the whitened coordinates, all rare features cost alike. That suits linear weights. Neurons often do better where a
feature costs more the more frequent it is, which at the power 1 is the weighted trace norm.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Counts:
    """`variances` is that of each coordinate that is a count, and 1 for any other. `mean` is the counts' mean.

    `square_slopes` is each feature's coefficient in the regression of its centred square on it, and 0 for one that is
    no count. `typical_variance` is that of the counts that a fit is likely to use, in the `unit` of the power 0.
    `counted` marks the counts. For each feature, `frequencies` is the share of the rows that store it, and
    `feature_variances` its variance before whitening. `whole` is set where these are only some of the features.
    """

    variances: Floats
    mean: float
    typical_variance: float
    square_slopes: Floats
    counted: NDArray[np.bool_]
    frequencies: Floats
    feature_variances: Floats
    whole: "Counts | None" = None
    _units: dict[float, float] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        counted: NDArray[np.bool_],
        variances: Floats,
        square_slopes: Floats,
        frequencies: Floats,
        feature_variances: Floats,
        shrinkage: float,
    ) -> "Counts":
        """For the coordinates that the mask marks. The typical variance is `shrinkage` times the mean."""
        mean = variances[counted].sum() / max(np.count_nonzero(variances[counted]), 1) or 1.0
        typical = shrinkage * mean / 2.0 ** round(math.log2(mean))
        return cls(
            np.where(counted, variances, 1.0),
            mean,
            typical,
            square_slopes * counted,
            counted,
            frequencies,
            feature_variances,
        )

    def of_columns(self, columns: NDArray[np.integer]) -> "Counts":
        """Those of some features, whose penalties are to keep their `unit`."""
        arrays = {name: each[columns] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **arrays, whole=self)

    def costs(self, power: float) -> Floats:
        """What each coordinate's squared weight costs in a unit. The floor rises as the power falls, so that one
        number leads from equal costs to the weighted trace norm."""
        floor = self.mean / max(power, 1e-9) ** 2
        return ((self.variances + floor) / (1 + floor)) ** power

    def unit(self, power: float) -> float:
        """About the mean variance of a count at this power. Penalties are given as if that were 1, as it is for dense
        data, so that an alpha means much the same on both. It is a power of 2, which leaves no rounding."""
        if self.whole:
            return self.whole.unit(power)
        if power not in self._units:
            variances = (self.variances / self.costs(power))[(self.variances > 0) & (self.variances < 1)]
            self._units[power] = 2.0 ** round(math.log2(variances.mean())) if variances.any() else 1.0
        return self._units[power]

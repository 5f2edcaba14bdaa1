"""Statistics of sparse count features, such as categories and words, and the penalty weights that follow from them.

In the whitened coordinates, the weights of all rare features are penalised equally, which suits linear
weights. Hidden units often do better if a feature's penalty grows with its frequency raised to some power. At
the power 1, that penalty is the weighted trace norm.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Counts:
    """Statistics of the sparse count features. Each array has one entry for each feature, count or not.

    variances: the variance after whitening for a count, and 1 for any other feature.
    mean: the mean of the counts' non-zero `variances`.
    typical_variance: the variance of the counts that a fit is likely to use, in multiples of about `unit(0)`.
    square_slopes: for a count, the regression slope of (x - mean)² on x, and 0 for any other feature.
    counted: a mask of the features that are counts.
    frequencies: the fraction of the rows in which the feature is non-zero.
    feature_variances: the variance before whitening.
    whole: if these are only some of the features, the statistics of all of them.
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
        """Builds the statistics for the counts that `counted` marks. Their typical variance is `shrinkage`
        times their mean.
        """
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
        """The statistics of a subset of the features. `unit` still refers to all features, so penalties keep
        their scale.
        """
        arrays = {name: each[columns] for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        return replace(self, **arrays, whole=self)

    def costs(self, power: float) -> Floats:
        """The factor on each coordinate's squared weight in the penalty on units: about (variance + floor) ** power.

        The floor rises as the power falls, so that `power` alone interpolates from equal penalties at 0 to
        the weighted trace norm at 1.
        """
        floor = self.mean / max(power, 1e-9) ** 2
        return ((self.variances + floor) / (1 + floor)) ** power

    def unit(self, power: float) -> float:
        """The approximate mean variance of a count, in the coordinates that `costs(power)` defines.

        Users give penalties as if that variance were 1, as it is for dense data, so that an alpha means much
        the same for both. The result is a power of 2, so multiplying by it adds no rounding error.
        """
        if self.whole:
            return self.whole.unit(power)
        if power not in self._units:
            variances = (self.variances / self.costs(power))[(self.variances > 0) & (self.variances < 1)]
            self._units[power] = 2.0 ** round(math.log2(variances.mean())) if variances.any() else 1.0
        return self._units[power]

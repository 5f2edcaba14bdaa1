"""What every loss provides. A loss is convex, smooth, and a function of the raw prediction alone.

`raw` and `y` are (outputs, rows), in NumPy or CuPy. A row's loss is the sum over its outputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dpoly.losses.coding import AmountCoding, ClassCoding, TargetCoding, TargetStatistics, highest_class

Array = Any


@dataclass(frozen=True)
class Loss(ABC):
    # Whether rows that are predicted well add almost nothing to the gradient, so that a step may skip most.
    flat_at_good_rows: ClassVar[bool] = False
    # Whether `inverse_link` gives the probabilities of classes.
    has_probabilities: ClassVar[bool] = False
    # Whether the prediction is exp(raw). Twice the loss is then a deviance, which the scores report.
    has_log_link: ClassVar[bool] = False
    # Whether it is meant for targets of which many are outliers.
    resists_outliers: ClassVar[bool] = False

    @abstractmethod
    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """The loss (rows,), and its derivative in `raw` (outputs, rows)."""

    @abstractmethod
    def curvature(self, raw: Array, y: Array) -> Array:
        """The diagonal of the second derivative, or a positive stand-in where that is 0."""

    @abstractmethod
    def conjugate(self, slope: Array, y: Array) -> Array:
        """sup over f of slope * f - loss(f, y), for one output and slopes between 0 and a derivative."""

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        """By default the targets are amounts, which are centred and scaled if `standardize` is true."""
        mean, deviation = targets.moments()
        if not standardize:
            return AmountCoding(np.zeros_like(mean), np.ones_like(mean))
        return AmountCoding(mean, np.where(deviation > 1e-14 * np.abs(mean), deviation, 1.0))

    def check_targets(self, y: Array) -> tuple[Array, str] | None:
        """Which of the user's targets the loss cannot take, and what they must be. None if it takes any."""
        return None

    def link(self, mean: Array) -> Array:
        """The raw prediction (outputs,) that stands for this mean of the coded targets."""
        return mean

    def constant(self, mean: Array) -> Array:
        """The best constant raw prediction (outputs,) for coded targets with this mean."""
        return self.link(mean)

    def raw_range(self, y: Array) -> Array | None:
        """The lowest and the highest raw prediction that these coded targets call for, (2, outputs), if there are
        such."""
        with np.errstate(divide="ignore"):
            return (
                self.link(np.array([y.min(axis=1), y.max(axis=1)])) if self.mistakes(y, y) is None else None
            )

    def ordered(self, raw: Array) -> Array:
        """Raw predictions (rows, outputs), with each row's in rising order if they are several quantiles."""
        return np.sort(raw, axis=1) if len(self.quantiles) > 1 else raw

    @property
    def quantiles(self) -> tuple[float, ...]:
        """Those of the targets that it predicts, if any."""
        return ()

    @property
    def headline(self) -> str:
        """The score by which a fit of amounts is reported."""
        return "deviance" if self.has_log_link else "pinball" if self.quantiles else "r2"

    def inverse_link(self, raw: Array) -> Array:
        """The prediction for a raw prediction. Here both have the rows first, as users see them."""
        return raw

    def metric(self, raw: Array, y: Array) -> Array:
        """Each row's validation score, by which penalties are chosen. Lower is better, and 0 is perfect."""
        return self.evaluate(raw, y)[0]

    def mistakes(self, raw: Array, y: Array) -> Array | None:
        """Whether each row is given the wrong class, or None if the targets are no classes."""
        return None

    def canonical_intercept(self, intercept: Array) -> Array:
        """One choice among the intercepts that give the same predictions."""
        return intercept


class ClassLoss(Loss):
    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        return ClassCoding(targets.classes())

    def metric(self, raw: Array, y: Array) -> Array:
        """The error rate plus the squared slopes. Without probabilities, the loss alone says little of the errors."""
        slopes = self.evaluate(raw, y)[1]
        return self.mistakes(raw, y) + (slopes * slopes).sum(axis=0)

    def mistakes(self, raw: Array, y: Array) -> Array:
        return highest_class(raw) != highest_class(y)

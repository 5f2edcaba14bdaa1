"""The interface of a loss function.

A loss compares the network's output before any link function, the "raw prediction", with the targets. It must
be convex and continuously differentiable in the raw prediction. The targets it sees are "coded":
`Loss.coding` has standardised numbers, or turned classes into +1 and -1.

Unless a method says otherwise, `raw` and `y` have the shape (outputs, rows), and a row's loss is the sum over
its outputs. They are float32 or float64 arrays of NumPy, or of CuPy on a GPU, and results should keep their
dtype. The caller applies the row weights.

A new loss needs only `evaluate`, `curvature` and `conjugate`:

    class PseudoHuber(Loss):
        def evaluate(self, raw, y):
            root = np.sqrt(1 + (raw - y) ** 2)
            return (root - 1).sum(axis=0), (raw - y) / root

        def curvature(self, raw, y):
            return 1 / np.sqrt(1 + (raw - y) ** 2)

        def conjugate(self, slope, y):
            return slope * y + 1 - np.sqrt(1 - slope**2)

The other methods default to regression on standardised targets, with the identity link. For another link,
override `coding`, `link` and `inverse_link`, as `tweedie.py` does. `losses/__init__.py` says how to
register the loss.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dpoly.losses.coding import AmountCoding, ClassCoding, TargetCoding, TargetStatistics, highest_class

Array = Any


@dataclass(frozen=True)
class Loss(ABC):
    """The base class of all losses. A loss is an immutable value, whose dataclass fields are its parameters."""

    # Whether well-predicted rows add almost nothing to the gradient. If so, a solver step on large data may
    # skip most of them by importance sampling.
    flat_at_good_rows: ClassVar[bool] = False
    # Whether `inverse_link` gives class probabilities. Exports then apply a sigmoid or a softmax.
    has_probabilities: ClassVar[bool] = False
    # Whether the prediction is exp(raw). If so, scores report twice the loss as the deviance.
    has_log_link: ClassVar[bool] = False
    # Whether the loss is meant for targets with many outliers. If so, a fit may leave out more rows with
    # extreme targets, and does not warn of them.
    resists_outliers: ClassVar[bool] = False

    @abstractmethod
    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """Each row's loss, of shape (rows,), and its derivative with respect to `raw`, of shape (outputs, rows).

        The derivative must be a new array, since callers multiply it by the row weights in place.
        """

    @abstractmethod
    def curvature(self, raw: Array, y: Array) -> Array:
        """The second derivative of the loss with respect to each entry of `raw`, of shape (outputs, rows).

        It sets the size of steps, so it must be positive but need not be exact. Where the true value is 0 or
        tiny, return a larger stand-in, as `Huber` does.
        """

    @abstractmethod
    def conjugate(self, slope: Array, y: Array) -> Array:
        """The convex conjugate, sup over f of slope * f - loss(f, y), for each entry of `slope`, of shape (1, rows).

        It is used only for the duality gap, which exists only for one output. Each slope lies between 0 and a
        derivative that `evaluate` returned for that row.
        """

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        """Chooses how the user's targets are converted into the `y` that the other methods receive.

        By default the targets are numbers, which are centred and scaled to variance 1 if `standardize` is
        true. The fitted network is scaled back afterwards. That suits only the identity link.
        """
        mean, deviation = targets.moments()
        if not standardize:
            return AmountCoding(np.zeros_like(mean), np.ones_like(mean))
        return AmountCoding(mean, np.where(deviation > 1e-14 * np.abs(mean), deviation, 1.0))

    def check_targets(self, y: Array) -> tuple[Array, str] | None:
        """Finds invalid values among the user's targets, before they are coded.

        Returns a boolean mask of the invalid values, and a phrase for the error message that says what
        targets must be, such as "0 or more". Returns None if the loss accepts every number.
        """
        return None

    def link(self, mean: Array) -> Array:
        """The link function: the raw prediction (outputs,) that corresponds to this mean of the coded targets."""
        return mean

    def constant(self, mean: Array) -> Array:
        """The constant raw prediction (outputs,) from which a fit starts, for coded targets with this mean."""
        return self.link(mean)

    def raw_range(self, y: Array) -> Array | None:
        """The raw predictions that correspond to the smallest and the largest coded target, of shape (2, outputs).

        Returns None if the loss has no such range, as for classes.
        """
        with np.errstate(divide="ignore"):
            return (
                self.link(np.array([y.min(axis=1), y.max(axis=1)])) if self.mistakes(y, y) is None else None
            )

    def ordered(self, raw: Array) -> Array:
        """Sorts each row of `raw` (rows, outputs) if the outputs are several quantiles, so that they do not cross."""
        return np.sort(raw, axis=1) if len(self.quantiles) > 1 else raw

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The quantile levels that the loss predicts, such as (0.1, 0.9). Empty except for the quantile loss."""
        return ()

    @property
    def headline(self) -> str:
        """The name of the main score with which a regression is reported."""
        return "deviance" if self.has_log_link else "pinball" if self.quantiles else "r2"

    def inverse_link(self, raw: Array) -> Array:
        """Converts raw predictions into what the user sees, such as means or probabilities.

        Unlike in the other methods, the rows are the first axis of both the argument and the result.
        """
        return raw

    def metric(self, raw: Array, y: Array) -> Array:
        """Each row's validation score, (rows,), by which penalties are chosen. Lower is better, and 0 is perfect."""
        return self.evaluate(raw, y)[0]

    def mistakes(self, raw: Array, y: Array) -> Array | None:
        """Whether each row is assigned the wrong class, of shape (rows,), or None if the targets are not classes."""
        return None

    def canonical_intercept(self, intercept: Array) -> Array:
        """A standard choice among intercepts that give the same predictions, for a loss where several do."""
        return intercept


class ClassLoss(Loss):
    """The base class of classification losses. Targets are +1 and -1: one output for two classes, else one
    per class.
    """

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        return ClassCoding(targets.classes())

    def metric(self, raw: Array, y: Array) -> Array:
        """Each row's 0/1 error plus its squared loss derivatives.

        The loss is not used, because a loss without probabilities says little about the error rate.
        """
        slopes = self.evaluate(raw, y)[1]
        return self.mistakes(raw, y) + (slopes * slopes).sum(axis=0)

    def mistakes(self, raw: Array, y: Array) -> Array:
        return highest_class(raw) != highest_class(y)

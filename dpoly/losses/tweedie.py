"""Losses with a log link for counts and positive amounts: half the Poisson, Gamma or Tweedie deviance."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dpoly.errors import DpolyError
from dpoly.losses.base import Array, Loss
from dpoly.losses.coding import RateCoding, TargetCoding, TargetStatistics


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the deviance for targets whose variance is proportional to μ ** tweedie_power, with the mean μ =
    exp(raw).
    """

    tweedie_power: float
    has_log_link: ClassVar[bool] = True

    @property
    def power(self) -> float:
        return float(self.tweedie_power)

    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        p, (rising, falling) = self.power, self._terms(raw, y)
        if p == 1:
            values = rising + y * (np.log(y + (y == 0)) - raw - 1)
        elif p == 2:
            values = falling + raw - np.log(y) - 1
        else:
            values = rising / (2 - p) + falling / (p - 1) - y ** (2 - p) / ((p - 1) * (2 - p))
        return values.sum(axis=0), rising - falling

    def curvature(self, raw: Array, y: Array) -> Array:
        rising, falling = self._terms(raw, y)
        return (2 - self.power) * rising + (self.power - 1) * falling

    def _terms(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """μ^(2 - p) and y μ^(1 - p), for the mean μ and the power p. Their difference is the loss's derivative."""
        return np.exp((2 - self.power) * raw), y if self.power == 1 else y * np.exp((1 - self.power) * raw)

    def conjugate(self, slope: Array, y: Array) -> Array:
        """The convex conjugate, which has no closed form for powers between 1 and 2.

        Bisection finds the raw prediction f at which the loss has the derivative `slope`, where the supremum
        is reached.
        """
        low, high = np.full_like(slope, -60.0), np.full_like(slope, 60.0)
        for _ in range(50):
            middle = (low + high) / 2
            above = np.subtract(*self._terms(middle, y)) > slope
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return slope * low - self.evaluate(low.reshape(1, -1), y.reshape(1, -1))[0].reshape(slope.shape)

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        mean, deviation = targets.moments()
        if ((mean == 0) & (deviation == 0)).any():
            raise DpolyError("Every target is 0, which a loss with a log link cannot fit.")
        return RateCoding(np.log(np.where((mean > 0) & standardize, mean, 1.0)))

    def check_targets(self, y: Array) -> tuple[Array, str]:
        return (y <= 0, "above 0") if self.power == 2 else (y < 0, "0 or more")

    def link(self, mean: Array) -> Array:
        return np.log(mean)

    def inverse_link(self, raw: Array) -> Array:
        return np.exp(raw)


@dataclass(frozen=True)
class Poisson(Tweedie):
    power = 1.0


@dataclass(frozen=True)
class Gamma(Tweedie):
    power = 2.0

"""Losses for rows with several labels. Each label is an output with its own two-class loss, and all share the units."""

import numpy as np
from scipy.special import expit, logit

from dpoly.losses.base import Array, Loss
from dpoly.losses.coding import LabelCoding, TargetCoding, TargetStatistics
from dpoly.losses.hinge import SquaredHinge
from dpoly.losses.logistic import Logistic
from dpoly.losses.squared import SquaredMargin


class EachLabel(Loss):
    """A mixin that applies a two-class loss to each column of 0/1 targets separately."""

    def coding(self, targets: TargetStatistics, standardize: bool) -> TargetCoding:
        return LabelCoding(len(targets.moments()[0]))

    def check_targets(self, y: Array) -> tuple[Array, str]:
        return (y != 0) & (y != 1), "0 or 1"

    def mistakes(self, raw: Array, y: Array) -> Array:
        """The fraction of each row's labels that are predicted wrongly."""
        return ((raw > 0) != (y > 0)).mean(axis=0)


class LogisticLabels(EachLabel, Logistic):
    def evaluate(self, raw: Array, y: Array) -> tuple[Array, Array]:
        values, slopes = super().evaluate(raw.reshape(1, -1), y.reshape(1, -1))
        return values.reshape(raw.shape).sum(axis=0), slopes.reshape(raw.shape)

    def link(self, mean: Array) -> Array:
        return logit(np.clip((1 + mean) / 2, 1e-9, 1 - 1e-9))

    def inverse_link(self, raw: Array) -> Array:
        """The probability of each label, (rows, labels)."""
        return expit(raw)

    def canonical_intercept(self, intercept: Array) -> Array:
        return intercept


class SquaredHingeLabels(EachLabel, SquaredHinge):
    pass


class SquaredLabels(EachLabel, SquaredMargin):
    pass

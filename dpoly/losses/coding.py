"""Codings: how a user's targets become the numbers with which a loss compares raw predictions.

Every coding has `encode`, `decode` and `n_outputs`. After a fit, the network's outputs are multiplied by the
coding's `scale` and shifted by its `offset`, so that the saved model needs no coding.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError


class TargetStatistics(Protocol):
    """The statistics of the targets from which a loss chooses its coding. They are gathered before features
    are read.
    """

    def classes(self) -> NDArray[Any]:
        """The sorted class labels. Raises an error if the targets cannot be classes."""

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the standard deviation of each target column. Raises an error if the targets are text."""

    def some_rows(self) -> NDArray[np.float64]:
        """A sample of numeric targets, of shape (rows, target columns)."""


@dataclass(frozen=True)
class AmountCoding:
    """Codes numeric targets as (y - offset) / scale. The fitted network is scaled back by the same two arrays.

    If `floor` is set, it is a lower bound on the model's predictions, in the user's units.
    """

    offset: NDArray[np.float64]
    scale: NDArray[np.float64]
    floor: NDArray[np.float64] | None = None
    classes = None

    @property
    def n_outputs(self) -> int:
        return len(self.offset)

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The coded targets (outputs, rows) and the rows' weights. `y` holds the user's targets row by row,
        and may be flat.
        """
        y = np.asarray(y, np.float64).reshape(len(weight), self.n_outputs)
        return ((y - self.offset) / self.scale).T, weight

    def decode(self, targets: NDArray[Any]) -> NDArray[Any]:
        """Converts coded targets (outputs, rows) back into the user's units, of shape (rows, outputs)."""
        return targets.T * self.scale + self.offset


class QuantileCoding(AmountCoding):
    """An `AmountCoding` that can repeat a single target column, once for each of several quantiles."""

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        y = np.asarray(y, np.float64).reshape(len(weight), -1)
        return ((y - self.offset) / self.scale).T, weight


@dataclass(frozen=True)
class ClassCoding:
    """Codes class labels as +1 and -1. Two classes have one output, and more classes have one output each.

    If `class_weight` is set, each row's weight is multiplied by the entry for its class.
    """

    classes: NDArray[Any]
    class_weight: NDArray[np.float64] | None = None
    offset, scale, floor = 0.0, 1.0, None

    @property
    def n_outputs(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        codes = class_codes(self.classes, y)
        if (unknown := (codes < 0) & (weight > 0)).any():
            raise DpolyError(
                f"The validation set has the label {y[unknown][0].item()!r}, which no training row has."
            )
        if self.class_weight is not None:
            weight = weight * self.class_weight[codes]
        is_class = np.arange(len(self.classes))[:, None] == codes
        return np.where(is_class[-self.n_outputs :], 1.0, -1.0), weight

    def decode(self, targets: NDArray[Any]) -> NDArray[Any]:
        """The index of each row's class."""
        return highest_class(targets)


@dataclass(frozen=True)
class RateCoding:
    """Codes targets as y / exp(offset), for a log link. Adding `offset` to the fitted intercept undoes the scaling."""

    offset: NDArray[np.float64]
    classes, scale, floor = None, 1.0, None

    @property
    def n_outputs(self) -> int:
        return len(self.offset)

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        return (np.reshape(y, (len(weight), self.n_outputs)) / np.exp(self.offset)).T, weight

    def decode(self, targets: NDArray[Any]) -> NDArray[Any]:
        return targets.T * np.exp(self.offset)


@dataclass(frozen=True)
class LabelCoding:
    """Codes multilabel targets, which are columns of 1 and 0, as +1 and -1."""

    n_outputs: int
    classes, offset, scale, floor = None, 0.0, 1.0, None

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        return 2.0 * np.reshape(y, (len(weight), self.n_outputs)).T - 1, weight

    def decode(self, targets: NDArray[Any]) -> NDArray[Any]:
        return targets.T > 0


TargetCoding = AmountCoding | ClassCoding | RateCoding | LabelCoding


def highest_class(values: Any) -> Any:
    """For coded targets or raw predictions (outputs, rows), the index of each row's class."""
    return (values[0] > 0).astype(np.intp) if len(values) == 1 else values.argmax(axis=0)


def class_codes(classes: NDArray[Any], y: NDArray[Any]) -> NDArray[np.intp]:
    """The index of each label of `y` among the sorted `classes`, or -1 for a label that is not among them."""
    if (classes.dtype.kind == "U") != (y.dtype.kind == "U"):
        return np.full(len(y), -1)
    codes = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
    return np.where(classes[codes] == y, codes, -1)

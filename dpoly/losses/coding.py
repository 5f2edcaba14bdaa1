"""How a user's targets become the numbers that a loss compares raw predictions with."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError


class TargetStatistics(Protocol):
    """What is known of the targets before any feature is read."""

    def classes(self) -> NDArray[Any]:
        """The sorted labels. Refuses targets that are no classes."""

    def moments(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the standard deviation of each column. Refuses text."""

    def some_rows(self) -> NDArray[np.float64]:
        """A sample of the rows of targets that are numbers."""


@dataclass(frozen=True)
class AmountCoding:
    """Numbers as (y - offset) / scale. The fitted network is scaled back by the same two arrays.

    No prediction is below `floor`, which is in the user's units.
    """

    offset: NDArray[np.float64]
    scale: NDArray[np.float64]
    floor: NDArray[np.float64] | None = None
    classes = None

    @property
    def n_outputs(self) -> int:
        return len(self.offset)

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The targets (outputs, rows) and the rows' weights, from the targets of all rows in one column."""
        y = np.asarray(y, np.float64).reshape(len(weight), self.n_outputs)
        return ((y - self.offset) / self.scale).T, weight

    def decode(self, targets: NDArray[Any]) -> NDArray[Any]:
        """The user's numbers, (rows, outputs)."""
        return targets.T * self.scale + self.offset


class QuantileCoding(AmountCoding):
    """The same, where one target may have an output for each of several quantiles."""

    def encode(self, y: NDArray[Any], weight: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
        y = np.asarray(y, np.float64).reshape(len(weight), -1)
        return ((y - self.offset) / self.scale).T, weight


@dataclass(frozen=True)
class ClassCoding:
    """Labels as +1 and -1: one output for two classes, and one output for each class of more."""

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
    """Amounts as y / exp(offset), for a log link. Adding `offset` to the fitted network's intercept undoes that."""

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
    """Columns of 1 and 0 as +1 and -1."""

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
    """The index of each label among the sorted classes, or -1."""
    if (classes.dtype.kind == "U") != (y.dtype.kind == "U"):
        return np.full(len(y), -1)
    codes = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
    return np.where(classes[codes] == y, codes, -1)

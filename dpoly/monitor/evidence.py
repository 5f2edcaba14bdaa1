"""The rows from which a report's counts, errors and comparisons are computed."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import TargetCoding, highest_class
from dpoly.models.model import Model
from dpoly.models.network import Array


@dataclass(frozen=True)
class Drawn:
    """Rows in a random order, drawn from `total` rows. They have the user's values, targets and weights."""

    X: Array
    y: Any
    weight: Floats
    total: int

    def __len__(self) -> int:
        return len(self.weight)

    def take(self, index: Any) -> "Drawn":
        return Drawn(self.X[index], self.y[index], self.weight[index], self.total)


@dataclass(frozen=True)
class Evidence:
    """`checked` are the rows on which predictions are compared with targets, and `kind` tells which rows those are.

    `raw` has their raw predictions, (rows, outputs). On validation rows these come from a model that was not trained
    on them, and if that has product layers, `raw_without_layers` has those of its network alone.
    """

    targets: TargetCoding
    training: Drawn
    is_weighted: bool
    checked: Drawn
    kind: Literal["validation", "training"]
    raw: Floats
    raw_without_layers: Floats | None = None

    def coded(self, rows: Drawn, raw: Floats) -> tuple[Floats, Floats, Floats]:
        """The raw predictions and the targets, (outputs, rows), and the weights, all as the fit's loss took them."""
        y, weight = self.targets.encode(rows.y, rows.weight)
        return ((raw - self.targets.offset) / self.targets.scale).T, y, weight

    def outcomes(self, model: Model) -> Floats:
        """(checked rows, outputs): each amount, or 1 where a row has the class or the label and otherwise 0."""
        if model.task == "regress":
            return np.broadcast_to(self.checked.y.reshape(len(self.raw), -1), self.raw.shape).astype(float)
        return (self.targets.encode(self.checked.y, self.checked.weight)[0].T > 0).astype(float)

    def actual_and_expected(self, model: Model, raw: Floats) -> tuple[Floats, Floats]:
        """Two arrays (checked rows, outputs) whose means over any group of rows should agree.

        For a quantile, they are whether the target is at most its prediction, and the quantile itself. A classifier
        without probabilities expects 1 for the class that it predicts.
        """
        actual, loss = self.outcomes(model), model.loss_function
        assert loss is not None
        if loss.quantiles:
            return (actual <= raw).astype(float), np.zeros_like(raw) + np.resize(loss.quantiles, raw.shape[1])
        if model.task == "regress" or loss.has_probabilities:
            return actual, loss.inverse_link(model.decision_of(raw)).reshape(len(raw), -1)[:, -raw.shape[1] :]
        if model.task == "multilabel" or raw.shape[1] == 1:
            return actual, (raw > 0).astype(float)
        return actual, np.eye(raw.shape[1])[highest_class(raw.T)]

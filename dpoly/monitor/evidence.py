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
    """A sample of rows in a random order, drawn from `total` rows.

    The values, targets and weights are as the user gave them, before the fit's encoding.
    """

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
    """The sampled rows and the predictions from which a report is computed.

    - training: a sample of the training rows.
    - checked: the rows on which predictions are compared with targets. `kind` tells whether they are
      validation rows or training rows.
    - raw: the raw predictions for `checked`, as (rows, outputs). For validation rows, they come from a model
      that was not trained on those rows.
    - raw_without_layers: if that model has product layers, the raw predictions of its GECO network alone.
    """

    targets: TargetCoding
    training: Drawn
    is_weighted: bool
    checked: Drawn
    kind: Literal["validation", "training"]
    raw: Floats
    raw_without_layers: Floats | None = None

    def coded(self, rows: Drawn, raw: Floats) -> tuple[Floats, Floats, Floats]:
        """The raw predictions, targets and weights of `rows`, in the coding that the fit's loss works in.

        The predictions and the targets are (outputs, rows).
        """
        y, weight = self.targets.encode(rows.y, rows.weight)
        return ((raw - self.targets.offset) / self.targets.scale).T, y, weight

    def outcomes(self, model: Model) -> Floats:
        """The targets of the `checked` rows as numbers, with the shape (rows, outputs).

        In a regression they are the target's values. Otherwise they are 1 where a row has the class or label,
        and 0 elsewhere.
        """
        if model.task == "regress":
            return np.broadcast_to(self.checked.y.reshape(len(self.raw), -1), self.raw.shape).astype(float)
        return (self.targets.encode(self.checked.y, self.checked.weight)[0].T > 0).astype(float)

    def actual_and_expected(self, model: Model, raw: Floats) -> tuple[Floats, Floats]:
        """Two arrays (checked rows, outputs) whose means over any group of rows agree for a calibrated model.

        Usually they are the outcomes and the predicted means or probabilities. For a quantile model, they are
        whether the target is at most its prediction, and the quantile's level. A classifier without
        probabilities expects 1 for the class that it predicts.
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

"""The scores that `dpoly evaluate` prints, for classification, multilabel classification and regression.

Each class holds totals over some rows. `of` computes them, `+` combines them, and `summary` gives the scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class
from dpoly.losses.quantile import Quantile
from dpoly.scores.ranking import Ranking

# The score histograms (`Ranking`) of all classes together keep at most this many distinct scores.
RANKING_SIZE = 2**18


@dataclass(frozen=True)
class ClassScores:
    """The totals from which a classifier's scores are computed.

    `confusion[true, predicted]` is a sum of row weights, and `log_loss` is a weighted sum too. `unknown`
    counts the rows whose label is none of the model's classes. They count as mistakes in the accuracy.
    """

    rows: int
    weight: float
    unknown: int
    confusion: Floats
    log_loss: float | None
    rankings: tuple[Ranking, ...]

    @classmethod
    def of(
        cls,
        raw: Floats,
        codes: NDArray[np.intp],
        weight: Floats,
        logistic: bool,
        cut: float = 0.0,
        limit: int = RANKING_SIZE,
    ) -> "ClassScores":
        """The totals for the raw predictions (rows, outputs) and the true class `codes`, negative if unknown.

        `logistic` tells whether the raw predictions are logits. With two classes, the second is predicted
        where the raw prediction exceeds `cut`.
        """
        binary, known = raw.shape[1] == 1, codes >= 0
        logits = np.column_stack([np.zeros(len(raw)), raw]) if binary else raw
        logs, count = log_softmax(logits, axis=1) if len(raw) else logits, logits.shape[1]
        confusion = np.zeros((count, count))
        np.add.at(confusion, (codes[known], highest_class(raw[known].T - cut)), weight[known])
        ranked = logs if logistic and not binary else logits
        rankings = tuple(
            Ranking.of(ranked[:, k], np.stack([codes != k, codes == k]) * weight, limit // raw.shape[1])
            for k in range(int(binary), count)
        )
        loss = -float(weight[known] @ logs[known, codes[known]]) if logistic else None
        return cls(len(raw), float(weight.sum()), int((~known).sum()), confusion, loss, rankings)

    def __add__(self, other: Any) -> "ClassScores":
        return ClassScores(
            self.rows + other.rows,
            self.weight + other.weight,
            self.unknown + other.unknown,
            self.confusion + other.confusion,
            None if self.log_loss is None else self.log_loss + other.log_loss,
            tuple(a + b for a, b in zip(self.rankings, other.rankings, strict=True)),
        )

    def precisions_and_recalls(self) -> Floats:
        """Each class's precision and recall, as (2, classes).

        The precision is NaN for a class that is never predicted, and the recall for a class without rows.
        """
        with np.errstate(invalid="ignore"):
            return np.diag(self.confusion) / np.array(
                [self.confusion.sum(axis=0), self.confusion.sum(axis=1)]
            )

    def summary(self) -> dict[str, Any]:
        """The scores by name.

        With two classes, the second is the positive class. With more, AUC, precision, recall and average
        precision are means over the classes, each taken against the rest.
        """
        shares = self.precisions_and_recalls()
        counted = [1] if len(self.confusion) == 2 else np.flatnonzero(~np.isnan(shares).all(axis=0))
        precisions, recalls = np.nan_to_num(shares[:, counted]).tolist()
        return {
            "rows": self.rows,
            "accuracy": float(np.trace(self.confusion) / self.weight),
            "auc": _mean([ranking.area() for ranking in self.rankings]),
            "precision": _mean(precisions),
            "recall": _mean(recalls),
            "average_precision": _mean([ranking.average_precision() for ranking in self.rankings]),
            "log_loss": None if self.log_loss is None else float(self.log_loss / self.confusion.sum()),
            "unknown_labels": self.unknown,
        }


@dataclass(frozen=True)
class LabelScores:
    """The totals of a multilabel task, in which each label is scored as a binary classification.

    `exact` is the total weight of the rows whose labels are all predicted correctly.
    """

    labels: tuple[ClassScores, ...]
    exact: float

    @classmethod
    def of(
        cls, raw: Floats, y: NDArray[Any], weight: Floats, logistic: bool, cut: float = 0.0
    ) -> "LabelScores":
        limit = max(RANKING_SIZE // raw.shape[1], 1000)
        labels = (
            ClassScores.of(scores[:, None], true.astype(np.intp), weight, logistic, cut, limit)
            for scores, true in zip(raw.T, y.T, strict=True)
        )
        return cls(tuple(labels), float(weight @ ((raw > cut) == y).all(axis=1)))

    @property
    def weight(self) -> float:
        return self.labels[0].weight

    def __add__(self, other: Any) -> "LabelScores":
        return LabelScores(
            tuple(a + b for a, b in zip(self.labels, other.labels, strict=True)), self.exact + other.exact
        )

    def summary(self) -> dict[str, Any]:
        """The scores by name.

        `accuracy` counts a row as right only if all its labels are, as scikit-learn does. The other scores
        are means over the labels.
        """
        each = [label.summary() for label in self.labels]
        keys = "auc", "precision", "recall", "average_precision", "log_loss"
        return {
            "rows": self.labels[0].rows,
            "accuracy": self.exact / self.weight,
            "label_accuracy": _mean([scores["accuracy"] for scores in each]),
            **{key: _mean([scores[key] for scores in each]) for key in keys},
        }


@dataclass(frozen=True)
class RegressionScores:
    """The totals from which a regression's scores are computed.

    For each target, `mean` is its weighted mean, `scatter` its weighted sum of squared deviations from that
    mean, and `error` the weighted sum of squared errors. `sums` has further scores by name, each as a
    weighted sum over the rows.
    """

    rows: int
    weight: float
    mean: Floats
    scatter: Floats
    error: Floats
    sums: dict[str, float]

    @classmethod
    def of(cls, raw: Floats, y: Floats, weight: Floats, loss: Loss | None) -> "RegressionScores":
        """The totals for the raw predictions and the targets, both (rows, outputs).

        If the model predicts several quantiles, the squared error is that of their mean.
        """
        sums, counted = {}, weight > 0
        if loss is not None and loss.headline != "r2":
            arguments = raw[counted].T, y[counted].T.astype(float)
            each = (
                loss.pinball(*arguments) if isinstance(loss, Quantile) else 2 * loss.evaluate(*arguments)[0]
            )
            sums[loss.headline] = float(weight[counted] @ each) / raw.shape[1]
        raw = raw if loss is None else loss.inverse_link(raw)
        if loss is not None and loss.has_log_link and raw.shape[1] == 1:
            sums |= {
                name: float(weight[counted] @ each[counted, 0])
                for name, each in (("actual", y), ("expected", raw))
            }
        if loss is not None and len(loss.quantiles) > 1:
            raw, y = raw.mean(axis=1, keepdims=True), y[:, :1]
        mean = weight @ y / (weight.sum() or 1.0)
        return cls(
            len(raw),
            float(weight.sum()),
            mean,
            weight @ (y - mean) ** 2,
            weight @ (y - raw) ** 2,
            sums,
        )

    def with_intervals(self, ends: Floats, y: Floats, weight: Floats, coverage: float) -> "RegressionScores":
        """These totals, with the coverage, width and pinball loss of prediction intervals added.

        `ends` is (rows, targets, 2), and has the intervals' lower and upper ends. `coverage` is their nominal
        coverage. A quantile model keeps the pinball loss that it already has.
        """
        lower, upper, tail = ends[..., 0], ends[..., 1], (1 - coverage) / 2
        missed = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
        each = {
            "pinball": (tail * (upper - lower) + missed) / 2,
            "coverage": missed == 0,
            "width": upper - lower,
        }
        return replace(
            self, sums={name: float(weight @ own.mean(axis=1)) for name, own in each.items()} | self.sums
        )

    def __add__(self, other: Any) -> "RegressionScores":
        weight, step = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1.0)
        scatter = self.scatter + other.scatter + step**2 * self.weight * share
        return RegressionScores(
            self.rows + other.rows,
            weight,
            self.mean + step * share,
            scatter,
            self.error + other.error,
            {name: total + other.sums[name] for name, total in self.sums.items()},
        )

    def r2s(self) -> Floats:
        """Each target's R². For a constant target it is 1 if the predictions are exact, and otherwise 0."""
        return 1 - np.divide(self.error, self.scatter, out=(self.error > 0) * 1.0, where=self.scatter > 0)

    def summary(self) -> dict[str, Any]:
        """The scores by name. With several targets, `r2` is the mean of their R² values, as in scikit-learn."""
        rmse = np.sqrt(self.error.mean() / self.weight)
        scores = {"rows": self.rows, "r2": float(self.r2s().mean()), "rmse": float(rmse)}
        return scores | {name: total / self.weight for name, total in self.sums.items()}


Scores = ClassScores | LabelScores | RegressionScores


def _mean(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are no such values."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None

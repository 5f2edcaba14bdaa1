"""The scores that `dpoly evaluate` prints, for classes, labels and amounts."""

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

RANKING_SIZE = 2**18  # The rankings of all classes together keep at most this many different scores.


@dataclass(frozen=True)
class ClassScores:
    """`confusion[true, predicted]` is a weight. Rows whose label is no class count as mistakes."""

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
        """The second of two classes is predicted above the raw prediction `cut`."""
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
        """(2, classes), with NaN where no row is predicted to be of a class, or is of it."""
        with np.errstate(invalid="ignore"):
            return np.diag(self.confusion) / np.array(
                [self.confusion.sum(axis=0), self.confusion.sum(axis=1)]
            )

    def summary(self) -> dict[str, Any]:
        """With two classes, the second is the positive one. With more, scores are means of one against the rest."""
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
    """Each of several labels as two classes. `exact` is the weight of the rows whose labels are all right."""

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
        """`accuracy` counts whole rows, as scikit-learn does. The other scores are means over the labels."""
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
    """By target: their mean and scatter, and the squared error. `sums` has further scores, each summed over the
    rows."""

    rows: int
    weight: float
    mean: Floats
    scatter: Floats
    error: Floats
    sums: dict[str, float]

    @classmethod
    def of(cls, raw: Floats, y: Floats, weight: Floats, loss: Loss | None) -> "RegressionScores":
        """Several quantiles count as their mean in the squared error."""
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
        """`ends` is (rows, targets, 2). A model of no quantiles gets the pinball loss of those ends."""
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
        return 1 - np.divide(self.error, self.scatter, out=(self.error > 0) * 1.0, where=self.scatter > 0)

    def summary(self) -> dict[str, Any]:
        """With several outputs, `r2` is the mean of theirs, as in scikit-learn."""
        rmse = np.sqrt(self.error.mean() / self.weight)
        scores = {"rows": self.rows, "r2": float(self.r2s().mean()), "rmse": float(rmse)}
        return scores | {name: total / self.weight for name, total in self.sums.items()}


Scores = ClassScores | LabelScores | RegressionScores


def _mean(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are known."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None

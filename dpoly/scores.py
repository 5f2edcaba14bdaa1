"""Scores of predictions, as small values that add up over pieces of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class

RANKING_SIZE = 2**18  # The rankings of all classes together keep at most this many different scores.
SAMPLE = 1500


@dataclass(frozen=True)
class Ranking:
    """The weight of negatives and positives (2, m) at each of m rising scores.

    Exact up to `limit` different scores. Beyond that, neighbours merge into bins of equal weight.
    """

    scores: Floats
    weights: Floats
    limit: int

    @classmethod
    def of(cls, scores: Floats, weights: Floats, limit: int) -> "Ranking":
        scores, bins = np.unique(scores, return_inverse=True)
        weights = np.array([np.bincount(bins, w, len(scores)) for w in weights], dtype=float)
        if len(scores) > limit:
            total = np.cumsum(weights.sum(axis=0))
            starts = np.unique(np.floor(total * (limit // 2) / (total[-1] or 1)), return_index=True)[1]
            middle = (starts + np.append(starts[1:], len(scores)) - 1) // 2
            scores, weights = scores[middle], np.add.reduceat(weights, starts, axis=1)
        return cls(scores, weights, limit)

    def __add__(self, other: "Ranking") -> "Ranking":
        return Ranking.of(
            np.append(self.scores, other.scores), np.hstack([self.weights, other.weights]), self.limit
        )

    def roc(self) -> Floats | None:
        """False and true positive rates (2, m + 1), or None if one side has no rows."""
        totals = self.weights.sum(axis=1, keepdims=True)
        return (
            np.hstack([np.zeros((2, 1)), np.cumsum(self.weights[:, ::-1], axis=1) / totals])
            if totals.all()
            else None
        )

    def average_precision(self) -> float | None:
        """The mean of the precision at each positive row's score, or None if there is no such row."""
        negatives, positives = self.weights[:, ::-1]
        if not positives.any():
            return None
        precision = np.cumsum(positives) / np.maximum(np.cumsum(positives + negatives), 1e-300)
        return float(positives @ precision / positives.sum())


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

    def summary(self) -> dict[str, Any]:
        """With two classes, the second is the positive one. With more, scores are means of one against the rest."""
        hits, predicted, true = (
            np.diag(self.confusion),
            self.confusion.sum(axis=0),
            self.confusion.sum(axis=1),
        )
        counted = [1] if len(hits) == 2 else np.flatnonzero(predicted + true)
        areas = [np.trapezoid(roc[1], roc[0]) for roc in (r.roc() for r in self.rankings) if roc is not None]
        return {
            "rows": self.rows,
            "accuracy": float(np.trace(self.confusion) / self.weight),
            "auc": _mean(areas),
            "precision": _mean((hits / np.where(predicted > 0, predicted, 1))[counted].tolist()),
            "recall": _mean((hits / np.where(true > 0, true, 1))[counted].tolist()),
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
    """By output: the targets' mean and scatter, and the squared error. `deviance` is a sum, where the loss has one.

    `sample` has rows of (random key, prediction, residual) for the first output, with the lowest keys.
    """

    rows: int
    weight: float
    mean: Floats
    scatter: Floats
    error: Floats
    sample: Floats
    deviance: float | None

    @classmethod
    def of(cls, raw: Floats, y: Floats, weight: Floats, loss: Loss | None) -> "RegressionScores":
        deviance, counted = None, weight > 0
        if loss is not None and loss.has_log_link:
            deviance = 2 * float(
                weight[counted] @ loss.evaluate(raw[counted].T, y[counted].T.astype(float))[0]
            )
        raw = raw if loss is None else loss.inverse_link(raw)
        mean = weight @ y / (weight.sum() or 1.0)
        keys = np.random.default_rng(len(raw)).random(len(raw))
        sample = _lowest(np.column_stack([keys, raw[:, 0], y[:, 0] - raw[:, 0]]))
        return cls(
            len(raw),
            float(weight.sum()),
            mean,
            weight @ (y - mean) ** 2,
            weight @ (y - raw) ** 2,
            sample,
            deviance,
        )

    def __add__(self, other: Any) -> "RegressionScores":
        weight, step = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight or 1.0)
        scatter = self.scatter + other.scatter + step**2 * self.weight * share
        sample = _lowest(np.vstack([self.sample, other.sample]))
        return RegressionScores(
            self.rows + other.rows,
            weight,
            self.mean + step * share,
            scatter,
            self.error + other.error,
            sample,
            None if self.deviance is None else self.deviance + other.deviance,
        )

    def summary(self) -> dict[str, Any]:
        """With several outputs, `r2` is the mean of theirs, as in scikit-learn."""
        unexplained = np.divide(self.error, self.scatter, out=(self.error > 0) * 1.0, where=self.scatter > 0)
        rmse = np.sqrt(self.error.mean() / self.weight)
        scores = {"rows": self.rows, "r2": float(1 - unexplained.mean()), "rmse": float(rmse)}
        if self.deviance is not None:
            scores["deviance"] = self.deviance / self.weight / len(self.mean)
        return scores


Scores = ClassScores | LabelScores | RegressionScores


def _mean(values: Sequence[float | None]) -> float | None:
    """The mean of the values that are known."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _lowest(sample: Floats) -> Floats:
    return sample[np.argsort(sample[:, 0], kind="stable")[:SAMPLE]]

"""How well scores rank positive rows above negative ones."""

from dataclasses import dataclass

import numpy as np

from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Ranking:
    """A histogram of scores by outcome, from which ROC and precision-recall curves are computed.

    `scores` has m increasing values. `weights` is (2, m), and has the weight of the negative and of the
    positive rows at each. The histogram is exact up to `limit` distinct scores. Beyond that, neighbouring
    scores are merged into bins.
    """

    scores: Floats
    weights: Floats
    limit: int

    @classmethod
    def of(cls, scores: Floats, weights: Floats, limit: int) -> "Ranking":
        scores, bins = np.unique(scores, return_inverse=True)
        weights = np.array([np.bincount(bins, w, len(scores)) for w in weights], dtype=float)
        if len(scores) > limit:
            starts = np.unique(np.floor(_positions(weights) * (limit // 2)), return_index=True)[1]
            middle = (starts + np.append(starts[1:], len(scores)) - 1) // 2
            scores, weights = scores[middle], np.add.reduceat(weights, starts, axis=1)
        return cls(scores, weights, limit)

    def __add__(self, other: "Ranking") -> "Ranking":
        return Ranking.of(
            np.append(self.scores, other.scores), np.hstack([self.weights, other.weights]), self.limit
        )

    def roc(self) -> Floats | None:
        """The false and true positive rates, (2, m + 1), or None if positives or negatives are absent."""
        totals = self.weights.sum(axis=1, keepdims=True)
        return (
            np.hstack([np.zeros((2, 1)), np.cumsum(self.weights[:, ::-1], axis=1) / totals])
            if totals.all()
            else None
        )

    def average_precision(self) -> float | None:
        """The mean of the precision at each positive row's score, or None if there is no such row."""
        curve = self.precision_recall()
        return None if curve is None else float(np.diff(curve[0], prepend=0) @ curve[1])

    def area(self) -> float | None:
        """The area under the ROC curve."""
        return None if (roc := self.roc()) is None else float(np.trapezoid(roc[1], roc[0]))

    def precision_recall(self) -> Floats | None:
        """Recall and precision (2, m) at each score from the highest down, or None if there is no positive row."""
        negatives, positives = np.cumsum(self.weights[:, ::-1], axis=1)
        if not positives.any():
            return None
        return np.array([positives / positives[-1], positives / np.maximum(positives + negatives, 1e-300)])

    def reversed(self) -> "Ranking":
        """The same ranking with the positive and negative classes swapped, and the scores negated."""
        return Ranking(-self.scores[::-1], self.weights[::-1, ::-1], self.limit)


def _positions(weights: Floats) -> Floats:
    """A position from 0 to 1 for each score. Scores whose positions are close are merged into one bin.

    Half of the position is the cumulative fraction of negatives and of positives, so that no bin holds much
    of either. The other half follows the logarithm of the rank from the top, which gives finer bins among the
    highest scores, where the precision of a rare class is decided.
    """
    shares = np.cumsum(weights, axis=1) / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    above, highest = (
        np.cumsum(weights.sum(axis=0)[::-1])[::-1],
        weights[:, -10:].sum() / 10 or weights.mean() or 1.0,
    )
    ranks = np.log1p(above / highest)
    return (shares.sum(axis=0) + 2 * (1 - ranks / (ranks[0] or 1))) / 4

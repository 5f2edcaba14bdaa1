"""What a report shows beside the scores: counts of rows, calibration, and a sample of predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import expit, logit, softmax

from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class
from dpoly.scores.totals import ClassScores, LabelScores, RegressionScores, Scores

SAMPLE_VALUES, SAMPLE_ROWS = 6000, (200, 1000)
_EDGES = np.linspace(-12, 12, 97)  # Bins of the log odds resolve the small probabilities of a rare class too.


@dataclass(frozen=True)
class Breakdown:
    """`counts` has rows, whatever they weigh: by true and predicted class, or each label's in one column.

    `calibration` has, for each bin of probabilities, its rows, their weight, and the weighted sums of the probability
    and of the outcome. `sample` has the rows with the lowest keys, as (key, predictions, targets).
    """

    scores: Scores
    counts: Any = None
    calibration: Floats | None = None
    sample: Any = None

    @classmethod
    def of_classes(cls, raw: Floats, codes: Any, weight: Floats, loss: Loss) -> "Breakdown":
        """Calibration is that of the second of two classes, and with more that of the predicted one."""
        predicted, count = highest_class(raw.T), max(raw.shape[1], 2)
        counts = scipy.sparse.csr_array((np.ones(len(raw), int), (codes, predicted)), (count, count))
        scores = ClassScores.of(raw, codes, weight, loss.has_probabilities)
        if not loss.has_probabilities:
            return cls(scores, counts)
        if raw.shape[1] == 1:
            return cls(scores, counts, _binned(raw[:, 0], codes, weight))
        highest = softmax(raw, axis=1).max(axis=1) if len(raw) else weight
        return cls(scores, counts, _binned(logit(highest), codes == predicted, weight))

    @classmethod
    def of_labels(cls, raw: Floats, y: Any, weight: Floats, loss: Loss) -> "Breakdown":
        bins = (
            _binned(raw.ravel(), y.ravel(), np.repeat(weight, y.shape[1])) if loss.has_probabilities else None
        )
        return cls(LabelScores.of(raw, y, weight, loss.has_probabilities), y.sum(axis=0)[:, None], bins)

    @classmethod
    def of_amounts(cls, raw: Floats, y: Floats, weight: Floats, loss: Loss, keys: Floats) -> "Breakdown":
        shown = (raw.mean(axis=1), y[:, 0]) if len(loss.quantiles) > 1 else (loss.inverse_link(raw), y)
        sample = _lowest(np.column_stack([keys, *shown]))
        return cls(RegressionScores.of(raw, y, weight, loss), sample=sample)

    def __add__(self, other: "Breakdown") -> "Breakdown":
        return Breakdown(
            self.scores + other.scores,
            None if self.counts is None else self.counts + other.counts,
            None if self.calibration is None else self.calibration + other.calibration,  # type: ignore[operator]
            None if self.sample is None else _lowest(np.vstack([self.sample, other.sample])),
        )


def _binned(log_odds: Floats, outcome: Any, weight: Floats) -> Floats:
    bins, sums = np.searchsorted(_EDGES, log_odds), (None, weight, weight * expit(log_odds), weight * outcome)
    return np.array([np.bincount(bins, each, len(_EDGES) + 1) for each in sums], float)


def _lowest(sample: Floats) -> Floats:
    rows = np.clip(SAMPLE_VALUES // (sample.shape[1] // 2), *SAMPLE_ROWS)
    return sample[np.argsort(sample[:, 0], kind="stable")[:rows]]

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

# The sample for the scatter charts has about SAMPLE_VALUES predictions over all targets. SAMPLE_ROWS has the
# lower and the upper limit on its number of rows.
SAMPLE_VALUES, SAMPLE_ROWS = 6000, (200, 1000)
# The edges of the calibration bins, in log odds, so that they also resolve a rare class's small
# probabilities.
_EDGES = np.linspace(-12, 12, 97)


@dataclass(frozen=True)
class Breakdown:
    """The scores of some rows, with the further detail that a report shows. `+` combines two sets of rows.

    - counts: unweighted row counts. For classes it is (true class, predicted class), and for a multilabel
      task it is (labels, 1).
    - calibration: (4, bins). For each bin of predicted probability it has the row count, the total weight,
      and the weighted sums of the probability and of the outcome.
    - sample: in a regression, a random sample of rows, each as (key, predictions, targets). A key is a row's
      pseudo-random hash, and the rows with the lowest keys are kept.
    """

    scores: Scores
    counts: Any = None
    calibration: Floats | None = None
    sample: Any = None

    @classmethod
    def of_classes(cls, raw: Floats, codes: Any, weight: Floats, loss: Loss) -> "Breakdown":
        """The breakdown of a classifier's raw predictions, given the true class `codes`.

        With two classes, calibration is measured for the second class's probability. With more, it is
        measured for the predicted class's probability.
        """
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
    """For each calibration bin: the row count, the weight, and the weighted sums of probability and outcome."""
    bins, sums = np.searchsorted(_EDGES, log_odds), (None, weight, weight * expit(log_odds), weight * outcome)
    return np.array([np.bincount(bins, each, len(_EDGES) + 1) for each in sums], float)


def _lowest(sample: Floats) -> Floats:
    """The rows of `sample` with the lowest keys (its first column), as many as the sample may hold."""
    rows = np.clip(SAMPLE_VALUES // (sample.shape[1] // 2), *SAMPLE_ROWS)
    return sample[np.argsort(sample[:, 0], kind="stable")[:rows]]

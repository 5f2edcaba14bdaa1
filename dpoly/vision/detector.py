"""Finding objects in a photograph with a network that classifies windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from dpoly.errors import DpolyError
from dpoly.models.model import Model
from dpoly.vision.boxes import suppressed
from dpoly.vision.geometry import BLOCK_VALUES, Geometry
from dpoly.vision.pyramid import Level, Scorer, levels

# The default probability threshold, by whether the model's training store was made with hard-negative mining.
# `benchmarks/detection.py` finds suitable values on held-out training photographs.
THRESHOLDS = {True: 0.4, False: 0.75}
# Windows below this probability are dropped before suppression, unless the detector's threshold is even lower.
LOWEST_PROBABILITY = 0.01
# The first scan scores every second window position. Around a window with log odds above this value, the eight
# neighbouring positions are scored too.
REFINED_FROM = -3.0
# At most this fraction of the first scan's windows have their neighbours scored, which bounds a poor model's time.
REFINED_SHARE = 0.05
# The features of neighbouring windows are copied out and scored in batches of this many windows.
_BATCH_WINDOWS = 1024


@dataclass(frozen=True)
class Detector:
    """A sliding-window detector. With `suppress`, overlapping windows are merged into one box for each object."""

    scorer: Scorer
    geometry: Geometry
    threshold: float
    suppress: bool = True

    @classmethod
    def of(cls, model: Model) -> "Detector":
        """The detector for a model. Raises `DpolyError` if the model was not trained on windows of photographs.

        A model that records no window geometry is accepted if its features look like HoG of the paper's 88x40 window.
        """
        window = model.schema.reading.get("window")
        geometry = Geometry(**window) if window else Geometry()
        remedy = "Train on the train.zarr that `dpoly pedestrians` makes"
        if (model.kind == "vanishing" or model.curves) and window:
            raise DpolyError(f"Only a polynomial network can scan photographs. {remedy}, without --curves.")
        if not window and not _looks_trained_on_default_window(model):
            raise DpolyError(
                f"This model was not trained on windows of photographs, so it cannot detect. {remedy}."
            )
        if not model.has_probabilities or model.function.n_outputs != 1:
            raise DpolyError(
                f"A detector must give the probability of one class. {remedy}, with the logistic loss."
            )
        return cls(Scorer(model.function), geometry, THRESHOLDS[bool(model.schema.reading.get("mined"))])

    def windows(self, image: Any, min_height: float | None = None) -> Iterator[tuple[Level, Any, Any, Any]]:
        """Yields each level of the image pyramid, with the rows, columns and log odds of its candidate windows."""
        for level in levels(image, self.geometry, min_height):
            coarse = self.scorer.of_level(level)
            scores = np.full(level.shape, -np.inf, np.float32)
            scores[::2, ::2] = coarse
            most = max(int(REFINED_SHARE * coarse.size), 20)
            best = np.flatnonzero(coarse > REFINED_FROM)
            best = best[np.argsort(-coarse.ravel()[best], kind="stable")[:most]]
            rows, columns = (2 * each[:, None] for each in np.unravel_index(best, coarse.shape))
            near = np.zeros(level.shape, bool)
            down, across = np.indices((3, 3)).reshape(2, -1) - 1
            near[(rows + down).clip(0, len(near) - 1), (columns + across).clip(0, near.shape[1] - 1)] = True
            near[::2, ::2] = False
            places = np.argwhere(near)
            for start in range(0, len(places), _BATCH_WINDOWS):
                rows, columns = places[start : start + _BATCH_WINDOWS].T
                scores[rows, columns] = self.scorer.of_features(level.features(rows, columns))
            rows, columns = np.nonzero(scores > logit(min(LOWEST_PROBABILITY, self.threshold)))
            yield level, rows, columns, scores[rows, columns]

    def detections(self, image: Any, min_height: float | None = None) -> Any:
        """The detections as rows of (xmin, ymin, xmax, ymax, probability), with the most probable first.

        The boxes are clipped to the photograph. Detections below the threshold are included, for the caller to drop.
        """
        found = [
            np.column_stack([level.boxes(*place), scores])
            for level, *place, scores in self.windows(image, min_height)
        ]
        candidates = np.vstack([np.empty((0, 5)), *found])
        boxes, log_odds = candidates[:, :4], candidates[:, 4]
        boxes, log_odds = suppressed(boxes, log_odds) if self.suppress else (boxes, log_odds)
        return np.column_stack([boxes.clip(0, image.size * 2), expit(log_odds)])[
            np.argsort(-log_odds, kind="stable")
        ]


def _looks_trained_on_default_window(model: Model) -> bool:
    """Whether the model looks as if it was trained on the HoG features of the paper's window, with labels 0 and 1.

    A HoG block has length 1 and no negative value. So in the model's mean feature vector, each block must have no
    negative value, and a length that is at most 1 and not far below 1.
    """
    if (
        model.kind == "vanishing"
        or model.curves
        or model.schema.width != Geometry().features
        or model.schema.is_named
    ):
        return False
    center, classes = model.function.center, None if model.classes is None else model.classes.tolist()
    lengths = np.linalg.norm(center.reshape(-1, BLOCK_VALUES), axis=1)
    return classes == [0, 1] and center.min() >= 0 and 0.5 < lengths.min() <= lengths.max() < 1.01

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

# `benchmarks/detection.py` chooses these on held-out training photographs, for models with and without mining.
THRESHOLDS = {True: 0.4, False: 0.75}
LOWEST = 0.01  # Windows of a lower probability are dropped at once, unless the threshold is lower still.
REFINED_FROM = -3.0  # The neighbours of a window with these log odds are scored too.
REFINED_SHARE = 0.05  # This bounds the share of such windows, and so the time that a poor model takes.
_GATHERED = 1024


@dataclass(frozen=True)
class Detector:
    scorer: Scorer
    geometry: Geometry
    threshold: float
    suppress: bool = True

    @classmethod
    def of(cls, model: Model) -> "Detector":
        """Refuses a model that was not trained on windows. One that names no geometry may have the paper's."""
        window = model.schema.reading.get("window")
        geometry = Geometry(**window) if window else Geometry()
        remedy = "Train on the train.zarr that `dpoly pedestrians` makes"
        if (model.kind == "vanishing" or model.curves) and window:
            raise DpolyError(f"Only a polynomial network can scan photographs. {remedy}, without --curves.")
        if not window and not _is_of_the_papers_windows(model):
            raise DpolyError(
                f"This model was not trained on windows of photographs, so it cannot detect. {remedy}."
            )
        if not model.has_probabilities or model.function.n_outputs != 1:
            raise DpolyError(
                f"A detector must give the probability of one class. {remedy}, with the logistic loss."
            )
        return cls(Scorer(model.function), geometry, THRESHOLDS[bool(model.schema.reading.get("mined"))])

    def windows(self, image: Any, min_height: float | None = None) -> Iterator[tuple[Level, Any, Any, Any]]:
        """For each level, the rows, columns and log odds of the windows that may hold an object."""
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
            for start in range(0, len(places), _GATHERED):
                rows, columns = places[start : start + _GATHERED].T
                scores[rows, columns] = self.scorer.of_features(level.features(rows, columns))
            rows, columns = np.nonzero(scores > logit(min(LOWEST, self.threshold)))
            yield level, rows, columns, scores[rows, columns]

    def detections(self, image: Any, min_height: float | None = None) -> Any:
        """(n, 5): boxes within the photograph and their probabilities, the highest first, also below the threshold."""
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


def _is_of_the_papers_windows(model: Model) -> bool:
    """The mean of HoG blocks, which have length 1 and no negative value, is no longer and not much shorter."""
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

"""Scoring detections against true boxes, as the Caltech pedestrian benchmark does (Dollár et al., 2012)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dpoly.vision.boxes import overlaps
from dpoly.vision.geometry import Geometry

# A detection matches a true box if their intersection over union is at least this value.
MATCH = 0.5
# The log-average miss rate is taken over these nine numbers of false alarms per photograph, from 0.01 to 1.
ALARM_RATES = np.logspace(-2, 0, 9)


@dataclass
class Matches:
    """Accumulates the hits and false alarms of many photographs. `outcomes` has a (score, is a hit) per detection.

    Every box is given the aspect ratio of the geometry's box before boxes are compared.
    """

    geometry: Geometry
    photographs: int = 0
    objects: int = 0
    outcomes: list[tuple[float, bool]] = field(default_factory=list)

    def add(self, detections: Any, true: Any, ignored: Any = ()) -> None:
        """Records the detections of one photograph, which are rows of (xmin, ymin, xmax, ymax, score).

        Detections are matched in order of falling score, and each true box is matched at most once. An unmatched
        detection is a false alarm, unless it matches an `ignored` box, in which case it is not counted at all.
        """
        detections = detections[np.argsort(-detections[:, 4], kind="stable")]
        boxes, true, ignored = map(self.geometry.standardized, (detections[:, :4], true, ignored))
        free, excused = np.ones(len(true), bool), (overlaps(boxes, ignored) >= MATCH).any(axis=1)
        for score, own, is_excused in zip(detections[:, 4], overlaps(boxes, true), excused, strict=True):
            if is_hit := bool((own[free] >= MATCH).any()):
                free[np.argmax(own * free)] = False
            if is_hit or not is_excused:
                self.outcomes.append((score, is_hit))
        self.photographs, self.objects = self.photographs + 1, self.objects + len(true)

    def summary(self, threshold: float) -> dict[str, Any]:
        """The scores over all photographs. Only `recall` and `false_alarms` depend on the threshold.

        `miss_rate` is the geometric mean of the miss rates at the false alarm rates in `ALARM_RATES`.
        """
        # Among equal scores the false alarms come first, so that the result does not depend on the photographs' order.
        scores, hits = np.reshape(sorted(self.outcomes, key=lambda each: (-each[0], each[1])), (-1, 2)).T
        found, alarms = (np.append(0, np.cumsum(each)) for each in (hits, 1 - hits))
        missed = (
            1 - found[np.searchsorted(alarms, ALARM_RATES * self.photographs, "right") - 1] / self.objects
        )
        above = int(np.sum(scores >= threshold))
        return {
            "true_boxes": self.objects,
            "miss_rate": float(np.prod(missed) ** (1 / len(missed))),
            "average_precision": float(hits @ (found[1:] / np.arange(1, len(found))) / self.objects),
            "recall": float(found[above] / self.objects),
            "false_alarms": int(alarms[above]),
        }

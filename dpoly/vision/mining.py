"""Choosing hard negatives, which are windows without an object that a classifier scores highly.

They are either picked by number from the sliding windows of all backgrounds, or taken from a detector's false alarms.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpoly.vision import patches
from dpoly.vision.boxes import containments, overlaps
from dpoly.vision.detector import Detector
from dpoly.vision.patches import Window, open_image

# Only a false alarm with log odds above this value is taken as a hard negative.
HARD = -1.0
# A window counts as a false alarm only if its intersection over union with every true box is below this value.
MISPLACED = 0.35
# A window shows a part of an object, or contains one, if their intersection covers this fraction of the smaller box.
PART = 0.6
# If two false alarms have at least this intersection over union, only the one with the higher score is taken.
ALIKE = 0.7
# At most this many hard negatives are taken from one photograph.
MAX_PER_PHOTOGRAPH = 40


def window_count(grid: list[tuple[float, int, int]]) -> int:
    """The number of sliding windows in one background, over all its scales."""
    return sum(rows * columns for _, rows, columns in grid)


def numbered_windows(backgrounds: Sequence[Path], grids: list[Any], numbers: Any) -> list[Window]:
    """The windows with these sorted `numbers`, where windows are numbered consecutively across all backgrounds."""
    starts = np.cumsum([0, *map(window_count, grids)])
    each = np.split(numbers, np.searchsorted(numbers, starts[1:-1]))
    return [
        window
        for path, grid, start, own in zip(backgrounds, grids, starts, each, strict=False)
        for window in patches.sliding_windows(path, grid, own - start)
    ]


def mistakes(detector: Detector, path: Path, objects: Any, ignored: Any) -> Any:
    """The features of the highest-scoring false alarms in one photograph, with one row for each.

    A photograph with labelled `objects` may also show unlabelled ones, which must not become negatives. So in such a
    photograph a window is taken only if it shows just a part of a labelled object, or contains one with much to spare.
    """
    objects, ignored = map(detector.geometry.standardized, (objects, ignored))
    # Each row of `found` is a window: its box (four values), its log odds, and its pyramid level, row and column.
    found, scanned = [np.empty((0, 8))], []
    for number, (level, rows, columns, scores) in enumerate(
        detector.windows(open_image(path), detector.geometry.box_height)
    ):
        scanned.append(level)
        found.append(
            np.column_stack([level.boxes(rows, columns), scores, np.full(len(rows), number), rows, columns])
        )
    windows = np.vstack(found)
    windows = windows[windows[:, 4] > HARD]
    if len(objects):
        apart = (overlaps(windows[:, :4], np.vstack([objects, ignored])) < MISPLACED).all(axis=1)
        windows = windows[apart & (containments(windows[:, :4], objects) >= PART).any(axis=1)]
    windows, features = (
        windows[np.argsort(-windows[:, 4], kind="stable")],
        [np.empty((0, detector.geometry.features), np.float32)],
    )
    while len(windows) and len(features) <= MAX_PER_PHOTOGRAPH:
        number, rows, columns = windows[:1, 5:].astype(int).T
        features.append(scanned[number[0]].features(rows, columns))
        windows = windows[overlaps(windows[:1, :4], windows[:, :4])[0] < ALIKE]
    return np.vstack(features)

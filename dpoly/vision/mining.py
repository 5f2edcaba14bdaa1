"""Picking hard negatives: among the numbered windows of many backgrounds, or by a detector's mistakes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpoly.vision import patches
from dpoly.vision.boxes import containments, overlaps
from dpoly.vision.detector import Detector
from dpoly.vision.patches import Window, open_image

HARD = -1.0  # A window with higher log odds than this is worth learning from.
MISPLACED = 0.35  # A box that overlaps no object by this much does not show one.
PART = 0.6  # A box that shares this much of the smaller of the two is a part of an object, or holds one.
ALIKE = 0.7  # Of two mistakes that overlap by this much, only the worse one is taken.
MOST_A_PHOTOGRAPH = 40


def window_count(grid: list[tuple[float, int, int]]) -> int:
    """The number of sliding windows in one background, over all its scales."""
    return sum(rows * columns for _, rows, columns in grid)


def numbered_windows(backgrounds: Sequence[Path], grids: list[Any], numbers: Any) -> list[Window]:
    """The windows with these sorted numbers, counted through all backgrounds."""
    starts = np.cumsum([0, *map(window_count, grids)])
    each = np.split(numbers, np.searchsorted(numbers, starts[1:-1]))
    return [
        window
        for path, grid, start, own in zip(backgrounds, grids, starts, each, strict=False)
        for window in patches.sliding_windows(path, grid, own - start)
    ]


def mistakes(detector: Detector, path: Path, objects: Any, ignored: Any) -> Any:
    """The features of the worst false alarms in one photograph.

    Where it has objects, some may be unboxed. So there only parts of the boxed ones count, and windows that hold one.
    """
    objects, ignored = map(detector.geometry.standardized, (objects, ignored))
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
    while len(windows) and len(features) <= MOST_A_PHOTOGRAPH:
        number, rows, columns = windows[:1, 5:].astype(int).T
        features.append(scanned[number[0]].features(rows, columns))
        windows = windows[overlaps(windows[:1, :4], windows[:, :4])[0] < ALIKE]
    return np.vstack(features)

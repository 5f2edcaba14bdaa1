"""Numbering the sliding windows of many backgrounds, so that the hardest can be picked by number."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dpoly.vision import patches
from dpoly.vision.patches import Window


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

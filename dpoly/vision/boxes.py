"""Overlaps between boxes, and non-maximum suppression. An array of boxes has rows of (xmin, ymin, xmax, ymax)."""

from typing import Any

import numpy as np

# A box is suppressed if its intersection with a higher-scoring box covers this fraction of the smaller of the two.
SUPPRESSED = 0.65
# The boxes that have at least this intersection over union with the best box are averaged to give its final position.
VOTING_OVERLAP = 0.5
# A detection's log odds are the mean log odds of this many of the highest-scoring boxes that overlap it.
AVERAGED_BOXES = 20
# When the log odds of overlapping boxes are averaged, lower values are raised to this floor (a probability of 1%).
# If there are fewer than AVERAGED_BOXES boxes, each absent box also counts with this value.
LEAST_LOG_ODDS = -4.6


def areas(boxes: Any) -> Any:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def intersections(first: Any, second: Any) -> Any:
    """The area of the intersection of each pair of boxes, with the shape (len(first), len(second))."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(axis=2)


def overlaps(first: Any, second: Any) -> Any:
    """The intersection over union of each pair of boxes, with the shape (len(first), len(second))."""
    shared = intersections(first, second)
    return shared / (areas(first)[:, None] + areas(second) - shared)


def containments(first: Any, second: Any) -> Any:
    """For each pair of boxes, the fraction of the smaller box's area that lies within the other box."""
    return intersections(first, second) / np.minimum(areas(first)[:, None], areas(second))


def suppressed(boxes: Any, log_odds: Any) -> tuple[Any, Any]:
    """Non-maximum suppression: returns one box, and its log odds, for each group of overlapping boxes.

    A true object is found by many neighbouring windows, and a false alarm by few. So the returned box is the group's
    mean box, weighted by the odds, and its log odds are a mean over the group, which is low for a small group.
    """
    order = np.argsort(-log_odds, kind="stable")
    boxes, log_odds, kept = boxes[order], log_odds[order], []
    while len(boxes):
        close = overlaps(boxes[:1], boxes)[0] >= VOTING_OVERLAP
        votes = np.exp(log_odds[close] - log_odds[0])
        support = (
            LEAST_LOG_ODDS
            + (log_odds[close][:AVERAGED_BOXES] - LEAST_LOG_ODDS).clip(0).sum() / AVERAGED_BOXES
        )
        kept.append([*(votes @ boxes[close] / votes.sum()), min(support, log_odds[0])])
        apart = containments(boxes[:1], boxes)[0] < SUPPRESSED
        boxes, log_odds = boxes[apart], log_odds[apart]
    found = np.reshape(kept, (-1, 5))
    return found[:, :4], found[:, 4]

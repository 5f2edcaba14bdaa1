"""Boxes as rows of (xmin, ymin, xmax, ymax): their overlaps, and keeping one for each object."""

from typing import Any

import numpy as np

SUPPRESSED = 0.65  # A box gives way to a better one that shares this much of the smaller of the two.
VOTES = 0.5  # A box that overlaps the best one by this much has a say in where that lies.
SUPPORT = 20  # A detection's log odds are the mean of this many of those boxes.
LEAST_LOG_ODDS = -4.6  # A box counts with at least these, and so does one that is absent.


def areas(boxes: Any) -> Any:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def intersections(first: Any, second: Any) -> Any:
    """(len(first), len(second)) areas."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return sides.clip(0).prod(axis=2)


def overlaps(first: Any, second: Any) -> Any:
    """Intersection over union."""
    shared = intersections(first, second)
    return shared / (areas(first)[:, None] + areas(second) - shared)


def containments(first: Any, second: Any) -> Any:
    """The share of the smaller box that lies within the other."""
    return intersections(first, second) / np.minimum(areas(first)[:, None], areas(second))


def suppressed(boxes: Any, log_odds: Any) -> tuple[Any, Any]:
    """One box for each group that overlaps, with its log odds.

    A true object is found by many neighbouring windows, and a false alarm by few. So both are means over the group.
    """
    order = np.argsort(-log_odds, kind="stable")
    boxes, log_odds, kept = boxes[order], log_odds[order], []
    while len(boxes):
        close = overlaps(boxes[:1], boxes)[0] >= VOTES
        votes = np.exp(log_odds[close] - log_odds[0])
        support = LEAST_LOG_ODDS + (log_odds[close][:SUPPORT] - LEAST_LOG_ODDS).clip(0).sum() / SUPPORT
        kept.append([*(votes @ boxes[close] / votes.sum()), min(support, log_odds[0])])
        apart = containments(boxes[:1], boxes)[0] < SUPPRESSED
        boxes, log_odds = boxes[apart], log_odds[apart]
    found = np.reshape(kept, (-1, 5))
    return found[:, :4], found[:, 4]

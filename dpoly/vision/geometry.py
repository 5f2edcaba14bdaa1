"""The shape of a detector's window, which travels from a store to the models that are trained on it."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dpoly.errors import DpolyError

CELL, BINS = 8, 9
BLOCK_VALUES = 4 * BINS
LARGEST_SIDE = 256


@dataclass(frozen=True)
class Geometry:
    """A window of `height` x `width` pixels, with an object's box in its middle. The default is the paper's.

    `min_height` is about that of the smallest boxes in the training photographs. People label nothing below some size,
    so a detector does not look there unless it is asked to.
    """

    height: int = 88
    width: int = 40
    box_height: float = 72
    box_width: float = 0.41 * 72
    min_height: float = 0.0

    def __post_init__(self) -> None:
        if any(side % CELL or not 3 * CELL <= side <= LARGEST_SIDE for side in (self.height, self.width)):
            raise DpolyError(
                f"A window's sides must be multiples of {CELL} from {3 * CELL} to {LARGEST_SIDE}, and these are "
                f"{self.height}x{self.width}."
            )

    @classmethod
    def around(cls, height: int, width: int, aspect: float) -> "Geometry":
        """The window with the largest box of this ratio of width to height that leaves a margin on every side."""
        margin = min(CELL, min(height, width) / 5)
        box_height = min(height - 2 * margin, (width - margin) / aspect)
        return cls(height, width, box_height, aspect * box_height)

    @property
    def blocks(self) -> tuple[int, int]:
        return self.height // CELL - 1, self.width // CELL - 1

    @property
    def features(self) -> int:
        return self.blocks[0] * self.blocks[1] * BLOCK_VALUES

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def standardized(self, boxes: Any) -> Any:
        """The boxes (n, 4) with this box's proportions, at their own heights and centres."""
        boxes = np.array(boxes, float).reshape(-1, 4)
        middle, half = (
            boxes[:, ::2].mean(axis=1),
            (boxes[:, 3] - boxes[:, 1]) * self.box_width / self.box_height / 2,
        )
        boxes[:, 0], boxes[:, 2] = middle - half, middle + half
        return boxes

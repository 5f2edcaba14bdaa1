"""The shape of a detector's window. A store records it, and a model that is trained on the store inherits it."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dpoly.errors import DpolyError

# A HoG cell is a square of CELL pixels a side, and its histogram has BINS bins of gradient direction.
CELL, BINS = 8, 9
# A HoG block joins the histograms of 2 x 2 cells, so it has this many features.
BLOCK_VALUES = 4 * BINS
# A window's height and width may each be at most this many pixels.
LARGEST_SIDE = 256


@dataclass(frozen=True)
class Geometry:
    """A window of `height` x `width` pixels, with an object's box in its middle. The default is the paper's.

    `min_height` is about the height in pixels of the smallest boxes in the training photographs. Objects below some
    size are usually left unlabelled, so by default a detector does not look for objects smaller than this.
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
        """A window of this size, with the largest box whose width / height is `aspect` and that leaves a margin."""
        margin = min(CELL, min(height, width) / 5)
        box_height = min(height - 2 * margin, (width - margin) / aspect)
        return cls(height, width, box_height, aspect * box_height)

    @property
    def blocks(self) -> tuple[int, int]:
        """The number of HoG blocks in a window, down and across."""
        return self.height // CELL - 1, self.width // CELL - 1

    @property
    def features(self) -> int:
        return self.blocks[0] * self.blocks[1] * BLOCK_VALUES

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def standardized(self, boxes: Any) -> Any:
        """The (n, 4) boxes with each width changed to give this geometry's aspect ratio. Heights and centres stay."""
        boxes = np.array(boxes, float).reshape(-1, 4)
        middle, half = (
            boxes[:, ::2].mean(axis=1),
            (boxes[:, 3] - boxes[:, 1]) * self.box_width / self.box_height / 2,
        )
        boxes[:, 0], boxes[:, 2] = middle - half, middle + half
        return boxes

"""The image pyramid, whose levels are one photograph at many scales, and the scoring of every window of a level."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg.blas import sgemm

from dpoly.errors import require
from dpoly.models.polynomial import Polynomial
from dpoly.vision.geometry import BLOCK_VALUES, CELL, Geometry
from dpoly.vision.hog import blocks_of, histograms

# Each level of the pyramid is smaller than the one before by this factor.
SCALE_STEP = 1.09
# Neighbouring window positions lie this many pixels apart, which is half a HoG cell.
STEP = CELL // 2
# A level is scored in bands of about this many windows, so that their partial sums fit in the CPU's cache.
BAND_WINDOWS = 4096


@dataclass(frozen=True)
class Level:
    """The HoG cells of a photograph that is scaled by `zoom` and padded by repeating its edge pixels.

    `margins` is the padding in pixels, at the top and at the left. `cells` has the shape (rows, columns, BINS), and
    holds a histogram for the cell that starts at every multiple of STEP pixels, so neighbouring cells overlap by half.
    A window's position is the (row, column) in `cells` of its top left cell.
    """

    geometry: Geometry
    zoom: float
    margins: tuple[int, int]
    cells: Any

    @classmethod
    def of(cls, image: Any, geometry: Geometry, zoom: float) -> "Level":
        """Computes the level of a grey image. Its padding lets a box reach a little beyond the photograph's edge."""
        spare = geometry.height - geometry.box_height, geometry.width - geometry.box_width
        rows, columns = (STEP * math.ceil(each / 2 / STEP + 1) for each in spare)
        size = int(image.width * zoom + 1e-6), int(image.height * zoom + 1e-6)
        box = 0, 0, min(size[0] / zoom, image.width), min(size[1] / zoom, image.height)
        scaled = np.asarray(image.resize(size, require("PIL.Image", "images").Resampling.BILINEAR, box))
        # Histograms are computed for squares of half a cell's side, and each 2 x 2 of those add up to one cell.
        halves = histograms(
            np.pad(scaled, ((rows + 1, rows + STEP), (columns + 1, columns + STEP)), "edge"), STEP
        )
        halves = halves[:-1] + halves[1:]
        return cls(geometry, zoom, (rows, columns), halves[:, :-1] + halves[:, 1:])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of window positions, down and across."""
        down, across = self.geometry.blocks
        return len(self.cells) - 2 * down, self.cells.shape[1] - 2 * across

    def features(self, rows: Any, columns: Any) -> Any:
        """The HoG features of the n windows at these positions, with the shape (n, features)."""
        down, across = (2 * np.arange(count + 1) for count in self.geometry.blocks)
        cells = self.cells[rows[:, None, None] + down[:, None], columns[:, None, None] + across]
        return blocks_of(cells).reshape(len(rows), self.geometry.features)

    def boxes(self, rows: Any, columns: Any) -> Any:
        """The object box of each window at these positions, as (xmin, ymin, xmax, ymax) in the photograph's pixels."""
        shape = self.geometry
        x, y = (
            STEP * columns - self.margins[1] + shape.width / 2,
            STEP * rows - self.margins[0] + shape.height / 2,
        )
        half = np.array([-shape.box_width, -shape.box_height, shape.box_width, shape.box_height]) / 2
        return (np.column_stack([x, y, x, y]) + half) / self.zoom


def levels(image: Any, geometry: Geometry, min_height: float | None = None) -> Iterator[Level]:
    """Yields the pyramid's levels, from the one that finds objects `min_height` pixels high to the smallest one.

    At the smallest level, one box fills the photograph's height or width. By default `min_height` is the geometry's
    `min_height` or half the photograph's height, whichever is less, but not so low that the photograph is enlarged.
    """
    usual = max(min(geometry.min_height, image.height / 2), geometry.box_height)
    zoom = geometry.box_height / (min_height or usual)
    if image.height * max(zoom, 1) < geometry.height or image.width * max(zoom, 1) < geometry.width:
        return
    while (
        image.height * zoom >= geometry.box_height - STEP and image.width * zoom >= geometry.box_width - STEP
    ):
        yield Level.of(image, geometry, zoom)
        zoom /= SCALE_STEP


@dataclass(frozen=True)
class Scorer:
    """Computes a network's log odds for windows, in float32."""

    function: Polynomial

    @cached_property
    def _layer(self) -> tuple[Any, Any]:
        """The first layer's weights, and a bias that has the same effect as centring the features."""
        layer = self.function.layer
        return layer.astype(np.float32), (-layer @ self.function.center).astype(np.float32)[:, None]

    def _log_odds(self, projections: Any) -> Any:
        return self.function.of_projections(projections)[:, 0]

    def of_features(self, X: Any) -> Any:
        """The log odds of the windows whose features are the rows of X."""
        layer, offset = self._layer
        return self._log_odds(layer @ X.T + offset)

    def of_level(self, level: Level) -> Any:
        """The log odds of the windows at every second position, which are one cell apart, as (rows, columns).

        When the level's HoG blocks are flattened row by row, block (i, j) of consecutive windows is a contiguous slice.
        So the first layer is a sum over (i, j) of matrix products with such slices, and no window's features are
        copied. This also scores windows that wrap around the right edge, which are dropped at the end.
        """
        (layer, offset), (down, across), cells = self._layer, level.geometry.blocks, level.cells[::2, ::2]
        weights = np.ascontiguousarray(
            layer.reshape(len(layer), down, across, BLOCK_VALUES).transpose(1, 2, 3, 0)
        )
        rows, width = len(cells) - down, cells.shape[1] - 1
        scores, step = np.empty(rows * width, np.float32), max(BAND_WINDOWS // width, 4 * down)
        for first in range(0, rows, step):
            blocks = blocks_of(cells[first : first + step + down]).reshape(-1, BLOCK_VALUES)
            count = len(blocks) - (down - 1) * width - (across - 1)
            sums = np.broadcast_to(offset, (len(layer), count)).copy("F")
            for i, j in np.ndindex(down, across):
                part = blocks[i * width + j :][:count]
                sums = sgemm(1.0, weights[i, j].T, part.T, 1.0, sums, overwrite_c=True)
            scores[first * width :][:count] = self._log_odds(sums)
        return scores.reshape(rows, width)[:, : width - across + 1]

"""A photograph at many scales, and a network's scores for the windows of each."""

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

SCALE_STEP = 1.09
STEP = CELL // 2  # Windows lie this many pixels apart.
BAND_WINDOWS = 4096  # So many windows are scored at a time, which keeps their sums in the cache.


@dataclass(frozen=True)
class Level:
    """A photograph scaled by `zoom`, with its edge repeated for `margins` pixels, (rows, columns).

    `cells` has a histogram for the cell at every multiple of STEP, and windows are placed by those indices.
    """

    geometry: Geometry
    zoom: float
    margins: tuple[int, int]
    cells: Any

    @classmethod
    def of(cls, image: Any, geometry: Geometry, zoom: float) -> "Level":
        """The margins let a box reach a little beyond the photograph."""
        spare = geometry.height - geometry.box_height, geometry.width - geometry.box_width
        rows, columns = (STEP * math.ceil(each / 2 / STEP + 1) for each in spare)
        size = int(image.width * zoom + 1e-6), int(image.height * zoom + 1e-6)
        box = 0, 0, min(size[0] / zoom, image.width), min(size[1] / zoom, image.height)
        scaled = np.asarray(image.resize(size, require("PIL.Image", "images").Resampling.BILINEAR, box))
        halves = histograms(
            np.pad(scaled, ((rows + 1, rows + STEP), (columns + 1, columns + STEP)), "edge"), STEP
        )
        halves = halves[:-1] + halves[1:]
        return cls(geometry, zoom, (rows, columns), halves[:, :-1] + halves[:, 1:])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of places for a window, down and across."""
        down, across = self.geometry.blocks
        return len(self.cells) - 2 * down, self.cells.shape[1] - 2 * across

    def features(self, rows: Any, columns: Any) -> Any:
        """(n, features) for the windows at these places."""
        down, across = (2 * np.arange(count + 1) for count in self.geometry.blocks)
        cells = self.cells[rows[:, None, None] + down[:, None], columns[:, None, None] + across]
        return blocks_of(cells).reshape(len(rows), self.geometry.features)

    def boxes(self, rows: Any, columns: Any) -> Any:
        """(n, 4): xmin, ymin, xmax and ymax of those windows' boxes, in the photograph's pixels."""
        shape = self.geometry
        x, y = (
            STEP * columns - self.margins[1] + shape.width / 2,
            STEP * rows - self.margins[0] + shape.height / 2,
        )
        half = np.array([-shape.box_width, -shape.box_height, shape.box_width, shape.box_height]) / 2
        return (np.column_stack([x, y, x, y]) + half) / self.zoom


def levels(image: Any, geometry: Geometry, min_height: float | None = None) -> Iterator[Level]:
    """From the scale at which a box is `min_height` high to that at which it fills the photograph.

    By default that is the geometry's least height, or half the photograph's if that is less, but nothing is enlarged.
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
    """A network's log odds for windows, in float32."""

    function: Polynomial

    @cached_property
    def _layer(self) -> tuple[Any, Any]:
        layer = self.function.layer
        return layer.astype(np.float32), (-layer @ self.function.center).astype(np.float32)[:, None]

    def _log_odds(self, projections: Any) -> Any:
        return self.function.of_projections(projections)[:, 0]

    def of_features(self, X: Any) -> Any:
        layer, offset = self._layer
        return self._log_odds(layer @ X.T + offset)

    def of_level(self, level: Level) -> Any:
        """(rows, columns) for the windows at every second place, which are a cell apart.

        Laid out row after row, the blocks that take one position in consecutive windows are consecutive. So the layer
        is a sum of matrix products with slices of the map, and no window is copied out. Windows that wrap around the
        edge are dropped.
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

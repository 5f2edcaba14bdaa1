"""Cutting windows out of photographs as patches, and computing their histograms of oriented gradients (HoG).

Patches of people and of backgrounds are resampled and described by the same code. Otherwise a model could tell
them apart by the artefacts of resampling, or by the gradients at a patch's edge.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError, require
from dpoly.vision.geometry import CELL, Geometry
from dpoly.vision.hog import blocks_of, histograms, hog
from dpoly.vision.scenes import Person

# The window of the GECO paper's pedestrian experiment, which is 88 x 40 pixels.
PAPER = Geometry()
# A person's window is shifted at random by up to JITTER_PIXELS of the patch, and scaled by up to ±JITTER_SCALE.
JITTER_PIXELS, JITTER_SCALE = 3.0, 0.08
# The zoom factors at which a background is scanned for negative examples.
PYRAMID = tuple(0.8**level for level in range(5))


@dataclass(frozen=True, slots=True)
class Window:
    """A region of an image that becomes a patch when scaled by `zoom`. `left` and `top` are in the image's pixels."""

    image: Path
    left: float
    top: float
    zoom: float
    mirrored: bool = False


def upright(image: Any) -> Any:
    """The image as a viewer shows it: rotated as its EXIF orientation says, with 8 bits per channel."""
    is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = require("PIL.ImageOps", "images").exif_transpose(image)
    if image.mode in ("I", "F") and not is_16_bits:
        raise DpolyError("its pixels have 32 bits, and 8 or 16 are read")
    if is_16_bits:  # Pillow's conversion to 8 bits would clip 16-bit values.
        return require("PIL.Image", "images").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def open_image(file: Any, mode: str = "L", name: str | None = None) -> Any:
    """Reads an image upright, in a Pillow `mode` ("L" is grey). An error message calls the file `name`, if given."""
    pillow = require("PIL.Image", "images")
    try:
        with pillow.open(file) as image:
            return upright(image).convert(mode)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        cause = (
            "it is damaged, or of an unknown format"
            if isinstance(error, pillow.UnidentifiedImageError)
            else error
        )
        raise DpolyError(f"Cannot read the image {name or file} ({cause}). Convert or remove it.") from error


def person_windows(
    people: Sequence[Person],
    count: int,
    rng: np.random.Generator,
    shape: Geometry = PAPER,
    mirror: bool = True,
) -> list[Window]:
    """`count` randomly jittered windows, spread evenly over the people. With `mirror`, every second one is flipped."""
    windows = []
    for i in range(count):
        person = people[i * len(people) // count]
        xmin, ymin, xmax, ymax = person.box
        zoom = shape.box_height / (ymax - ymin) * (1 + rng.uniform(-JITTER_SCALE, JITTER_SCALE))
        dx, dy = rng.uniform(-JITTER_PIXELS, JITTER_PIXELS, 2)
        left, top = (
            (xmin + xmax) / 2 + (dx - shape.width / 2) / zoom,
            (ymin + ymax) / 2 + (dy - shape.height / 2) / zoom,
        )
        windows.append(Window(person.image, left, top, zoom, mirrored=mirror and i % 2 == 1))
    return windows


def sliding_grid(path: Path, shape: Geometry = PAPER) -> list[tuple[float, int, int]]:
    """The (zoom, rows, columns) of the grid of sliding windows, for each zoom at which the image holds a window."""
    width, height = open_image(path).size
    grid = [
        (z, (int(height * z) - shape.height) // CELL + 1, (int(width * z) - shape.width) // CELL + 1)
        for z in PYRAMID
    ]
    return [level for level in grid if min(level) > 0]


def sliding_windows(path: Path, grid: list[tuple[float, int, int]], numbers: Sequence[int]) -> list[Window]:
    """The windows with these `numbers`. They are numbered by zoom, then row, then column, like `scan`'s scores."""
    starts = np.cumsum([0] + [rows * columns for _, rows, columns in grid])
    windows = []
    for number in numbers:
        level = int(np.searchsorted(starts, number, side="right")) - 1
        zoom, _, columns = grid[level]
        row, column = divmod(int(number - starts[level]), columns)
        windows.append(Window(path, column * CELL / zoom, row * CELL / zoom, zoom))
    return windows


def scan(path: Path, weights: NDArray[np.float64], shape: Geometry = PAPER) -> NDArray[np.float32]:
    """A linear classifier's score, without its intercept, for every sliding window of an image."""
    image, template = open_image(path), weights.reshape(*shape.blocks, -1)
    scores = [np.empty(0)]
    for zoom, rows, columns in sliding_grid(path, shape):
        size = (shape.width + (columns - 1) * CELL, shape.height + (rows - 1) * CELL)
        blocks = hog(_resample(image, 0, 0, zoom, size))
        level = sum(
            blocks[i : i + rows, j : j + columns] @ template[i, j] for i, j in np.ndindex(shape.blocks)
        )
        scores.append(np.ravel(level))
    return np.concatenate(scores, dtype=np.float32)


def features(
    windows: Sequence[Window], shape: Geometry = PAPER, in_context: bool = False
) -> NDArray[np.float32]:
    """The windows' HoG features, with the shape (len(windows), features).

    By default a patch is described in isolation, so it has no gradients across its edge. With `in_context`, it is cut
    with a border of one pixel that gives those gradients, as they are when a detector scans a whole photograph.
    Consecutive windows from the same image share one decoding of it.
    """
    rows, rim = [], int(in_context)
    for path, group in itertools.groupby(windows, key=lambda window: window.image):
        image = open_image(path)
        for window in group:
            left, top = window.left - rim / window.zoom, window.top - rim / window.zoom
            patch = np.asarray(
                _resample(image, left, top, window.zoom, (shape.width + 2 * rim, shape.height + 2 * rim))
            )
            patch = patch[:, ::-1] if window.mirrored else patch
            rows.append((blocks_of(histograms(patch)) if in_context else hog(patch)).ravel())
    return np.array(rows, dtype=np.float32)


def _resample(image: Any, left: float, top: float, zoom: float, size: tuple[int, int]) -> Any:
    """Scales a region to `size`, which is (width, height). Where it extends beyond the image, edge pixels repeat."""
    pil = require("PIL.Image", "images")
    right, bottom = left + size[0] / zoom, top + size[1] / zoom
    margin = int(np.ceil(max(0, -left, -top, right - image.width, bottom - image.height)))
    if margin:
        image = pil.fromarray(np.pad(np.asarray(image), margin, mode="edge"))
    box = (left + margin, top + margin, right + margin, bottom + margin)
    return image.resize(size, pil.Resampling.BILINEAR, box=box)

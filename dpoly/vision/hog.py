"""Histograms of oriented gradients (HoG; Dalal and Triggs, 2005), with the values that scikit-image gives.

An image is divided into cells of CELL x CELL pixels. A cell's histogram adds up the lengths of its pixels' gradients
in BINS bins of direction. A block is 2 x 2 neighbouring cells, normalised together, and the blocks are the features.

The gradients of 8-bit pixels are small integers, so each gradient's bin and length are looked up in a table.
"""

from functools import cache
from typing import Any

import numpy as np

from dpoly.vision.geometry import BINS, CELL

# A difference of two 8-bit pixels takes this many values, from -255 to 255.
_SPAN = 2 * 255 + 1
# An image is processed in bands of about this many pixels, so that the temporary arrays fit in the CPU's cache.
_BAND_PIXELS = 2**17
# L2-Hys normalisation scales a block to length 1, clips its values at _CEILING, and scales it to length 1 again.
# _EPSILON prevents a division by zero in a block without gradients.
_EPSILON, _CEILING = 1e-5, 0.2


def hog(image: Any) -> Any:
    """The HoG blocks of an 8-bit grey image, in float32, with the shape (block rows, block columns, 4 * BINS).

    As in scikit-image, an outermost pixel has no gradient across the image's edge. Padding by reflection gives that,
    because the pixel's two neighbours in that direction are then equal.
    """
    return blocks_of(histograms(np.pad(np.asarray(image), 1, "reflect")))


@cache
def _gradient_tables() -> tuple[Any, Any]:
    """The direction bin and the length of every gradient, at the index (down + 255) * _SPAN + (across + 255).

    The lengths are scaled as in scikit-image, where pixels range from 0 to 1 and a histogram is a mean over its cell.
    """
    down, across = np.indices((_SPAN, _SPAN)).reshape(2, -1) - 255
    bins = np.degrees(np.arctan2(down, across)) % 180 // (180 / BINS)
    return bins.astype(np.uint8), (np.hypot(down, across) / 255 / CELL**2).astype(np.float32)


def histograms(pixels: Any, size: int = CELL) -> Any:
    """The histogram of each square of `size` x `size` pixels, with the shape (rows, columns, BINS).

    `pixels` includes a border of one pixel, which belongs to no square and only serves to compute gradients.
    """
    (bins, lengths), rows, columns = (
        _gradient_tables(),
        (len(pixels) - 2) // size,
        (pixels.shape[1] - 2) // size,
    )
    found, step = (
        np.empty((rows, columns, BINS), np.float32),
        min(max(_BAND_PIXELS // (columns * size**2), 1), rows),
    )
    # For each pixel of a band, this is the index of its square's first bin among the band's flattened histograms.
    places = BINS * (np.arange(step * size)[:, None] // size * columns + np.arange(columns * size) // size)
    for first in range(0, rows, step):
        band = found[first : first + step]
        own = pixels[first * size : (first + len(band)) * size + 2, : columns * size + 2].astype(np.int32)
        keys = (own[2:, 1:-1] - own[:-2, 1:-1]) * _SPAN + (own[1:-1, 2:] - own[1:-1, :-2]) + _SPAN**2 // 2
        keys = keys.astype(np.intp)
        sums = np.bincount(
            (places[: len(keys)] + bins.take(keys)).ravel(), lengths.take(keys).ravel(), band.size
        )
        band[...] = sums.reshape(band.shape)
    return found


def blocks_of(cells: Any) -> Any:
    """Joins every 2 x 2 neighbouring cells into a block, and normalises each block by L2-Hys.

    `cells` has the shape (..., rows, columns, BINS), and the result (..., rows - 1, columns - 1, 4 * BINS).
    """
    sides = (slice(None, -1), slice(1, None))
    blocks = np.concatenate([cells[..., rows, columns, :] for rows in sides for columns in sides], axis=-1)
    return _normalized(np.minimum(_normalized(blocks), _CEILING, out=blocks))


def _normalized(blocks: Any) -> Any:
    """Scales each block to length 1, in place."""
    blocks *= 1 / np.sqrt(np.einsum("...i,...i->...", blocks, blocks) + _EPSILON**2)[..., None]
    return blocks

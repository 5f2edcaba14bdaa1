"""Histograms of oriented gradients (HoG) of whole images, with the values that scikit-image gives.

The gradients of 8-bit pixels are small whole numbers, so each one's direction and length are looked up in a table.
"""

from functools import cache
from typing import Any

import numpy as np

from dpoly.vision.geometry import BINS, CELL

_SPAN = 2 * 255 + 1
_BAND_PIXELS = 2**17  # So many pixels are worked on at a time, which keeps the temporaries in the cache.
_EPSILON, _CEILING = 1e-5, 0.2  # These are the constants of L2-Hys.


@cache
def _tables() -> tuple[Any, Any]:
    down, across = np.indices((_SPAN, _SPAN)).reshape(2, -1) - 255
    bins = np.degrees(np.arctan2(down, across)) % 180 // (180 / BINS)
    return bins.astype(np.uint8), (np.hypot(down, across) / 255 / CELL**2).astype(np.float32)


def histograms(pixels: Any, size: int = CELL) -> Any:
    """(rows, columns, BINS) for squares of `size`. The outermost pixels only give their neighbours' gradients."""
    (bins, lengths), rows, columns = _tables(), (len(pixels) - 2) // size, (pixels.shape[1] - 2) // size
    found, step = (
        np.empty((rows, columns, BINS), np.float32),
        min(max(_BAND_PIXELS // (columns * size**2), 1), rows),
    )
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
    """(..., rows - 1, columns - 1, 4 * BINS): each 2 x 2 cells, normalised by L2-Hys."""
    sides = (slice(None, -1), slice(1, None))
    blocks = np.concatenate([cells[..., rows, columns, :] for rows in sides for columns in sides], axis=-1)
    return _normalized(np.minimum(_normalized(blocks), _CEILING, out=blocks))


def _normalized(blocks: Any) -> Any:
    blocks *= 1 / np.sqrt(np.einsum("...i,...i->...", blocks, blocks) + _EPSILON**2)[..., None]
    return blocks

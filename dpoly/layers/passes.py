"""The compiled forward and backward passes through a stack's product layers (see `models/products.py`).

A few rows at a time go through all the layers, so that they stay in cache. All arrays must come from
`lanes.padded`. With L layers and the padded width k:

- `factors` is (L, k, 2k), and has each layer's matrices A and B side by side.
- `h` is (L + 1, rows, k), and has each layer's input and then the last layer's output.
- `pairs` is (L, rows, 2k), and has each layer's hA and hB side by side.
- `masks` has dropout masks. Layer l multiplies its products by the rows of `masks` from `starts[l]` on.
"""

import numpy as np

from dpoly.blocks.lanes import LANES, at, compiled, fma, load, store, times
from dpoly.models.network import Array

# This many rows at a time go through all the layers, so that their activations stay in cache.
TILE_ROWS = 96


@compiled
def multiply(left: Array, right: Array, result: Array, keeps: bool) -> None:
    """Computes result = left @ right, or result += left @ right if `keeps` is set.

    Six rows are accumulated at once, which fills the registers of common processors. If fewer than six
    remain, the last row is computed repeatedly in place of the missing ones.
    """
    last = len(left) - 1
    for c in range(0, right.shape[1], LANES):
        for i in range(0, len(left), 6):
            j, k, m, n, o = (
                min(i + 1, last),
                min(i + 2, last),
                min(i + 3, last),
                min(i + 4, last),
                min(i + 5, last),
            )
            u = v = w = x = y = z = times(0, 0)
            if keeps:
                u, v, w = load(result, i, c), load(result, j, c), load(result, k, c)
                x, y, z = load(result, m, c), load(result, n, c), load(result, o, c)
            for p in range(len(right)):
                row = load(right, p, c)
                u, v, w = (
                    fma(at(left, i, p), row, u),
                    fma(at(left, j, p), row, v),
                    fma(at(left, k, p), row, w),
                )
                x, y, z = (
                    fma(at(left, m, p), row, x),
                    fma(at(left, n, p), row, y),
                    fma(at(left, o, p), row, z),
                )
            store(result, i, c, u)
            store(result, j, c, v)
            store(result, k, c, w)
            store(result, m, c, x)
            store(result, n, c, y)
            store(result, o, c, z)


@compiled
def forward(first: Array, factors: Array, masks: Array, starts: Array, h: Array, pairs: Array) -> None:
    """The forward pass: fills `h` and `pairs` from `first`, which is the output of the first layer."""
    width = factors.shape[1]
    for start in range(0, len(first), TILE_ROWS):
        end, inputs = min(start + TILE_ROWS, len(first)), h[0]
        for i in range(start, end):
            for c in range(0, width, LANES):
                store(inputs, i, c, load(first, i, c))
        for layer in range(len(factors)):
            inputs, outputs, pair = h[layer], h[layer + 1], pairs[layer]
            multiply(inputs[start:end], factors[layer], pair[start:end], np.bool_(False))
            for i in range(start, end):
                for c in range(0, width, LANES):
                    product = times(load(pair, i, c), load(pair, i, width + c))
                    store(outputs, i, c, fma(product, load(masks, starts[layer] + i, c), load(inputs, i, c)))


@compiled
def backward(
    slopes: Array, transposed: Array, masks: Array, starts: Array, h: Array, pairs: Array, in_factors: Array
) -> None:
    """The backward pass through the product layers, which overwrites `pairs`.

    `slopes` enters as the gradient with respect to the last h, and leaves as the gradient with respect to the
    first h. The gradient with respect to the layers' matrices is written to `in_factors`. `transposed` is (L,
    2k, k), and has the transpose of each layer's `factors`.
    """
    width = transposed.shape[2]
    for start in range(0, len(slopes), TILE_ROWS):
        end = min(start + TILE_ROWS, len(slopes))
        for layer in range(len(transposed) - 1, -1, -1):
            pair = pairs[layer]
            for i in range(start, end):
                for c in range(0, width, LANES):
                    slope = times(load(slopes, i, c), load(masks, starts[layer] + i, c))
                    left, right = load(pair, i, c), load(pair, i, width + c)
                    store(pair, i, c, times(slope, right))
                    store(pair, i, width + c, times(slope, left))
            multiply(h[layer][start:end].T, pair[start:end], in_factors[layer], start > 0)
            multiply(pair[start:end], transposed[layer], slopes[start:end], np.bool_(True))

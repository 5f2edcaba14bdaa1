"""The exact product of two matrices of bytes, by the processor's integer instructions where those are faster.

onnxruntime picks the instructions. On AVX2 without VNNI it adds two products in 16 bits, which saturate unless one
of the matrices has only seven bits. Where onnxruntime is absent or slower, BLAS computes the same integers in
float32, so the choice changes no result.
"""

import importlib
import os
import threading
import timeit
from collections.abc import Callable
from functools import cache, partial
from importlib import resources

import numpy as np
from numpy.typing import NDArray

Product = Callable[[NDArray[np.uint8], NDArray[np.int8], int], NDArray[np.int32]]

LIMIT = 63  # One of the two matrices must lie within this distance of 0.
MAX_TERMS = 2**31 // (255 * LIMIT)  # A longer sum could overflow 32 bits.
_FLOAT_TERMS = 2**24 // (255 * LIMIT)  # A longer sum could be rounded in float32.

_choosing = threading.Lock()


def integer_product(left: NDArray[np.uint8], right: NDArray[np.int8], zero: int = 0) -> NDArray[np.int32]:
    """(left - zero) @ right, with at most MAX_TERMS terms in each sum.

    Either `right` lies within LIMIT of 0, or `zero` is LIMIT + 1 and `left` lies within LIMIT of that.
    """
    with _choosing:
        product = fastest_product()
    return product(left, right, zero)


def widened_product(left: NDArray[np.uint8], right: NDArray[np.int8], zero: int) -> NDArray[np.int32]:
    total = np.zeros((len(left), right.shape[1]), np.int32)
    for start in range(0, len(right), _FLOAT_TERMS):
        terms = slice(start, start + _FLOAT_TERMS)
        factors = left[:, terms].astype(np.float32)
        if zero:
            factors -= zero
        total += (factors @ right[terms].astype(np.float32)).astype(np.int32)
    return total


def native_product() -> Product:
    """The product in onnxruntime, on the calling thread. Its graph is a single MatMulInteger."""
    # onnxruntime's official builds report their use to Microsoft unless they are told not to.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    graph = resources.files("dpoly.blocks").joinpath("integer_product.onnx").read_bytes()
    session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda left, right, zero: session.run(
        ["product"], {"left": left, "right": right, "zero": np.array(zero, np.uint8)}
    )[0]


@cache
def fastest_product() -> Product:
    try:
        products = [native_product(), widened_product]
    except ImportError:
        return widened_product
    operands = np.ones((256, 512), np.uint8), np.ones((512, 32), np.int8), 0
    return min(products, key=lambda each: min(timeit.repeat(partial(each, *operands), number=1, repeat=7)))

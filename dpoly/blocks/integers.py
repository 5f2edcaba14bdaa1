"""The exact product of two matrices of bytes, using the processor's integer instructions where those are faster.

onnxruntime picks the instructions. On AVX2 without VNNI, it adds pairs of products in 16 bits, which saturate
unless one of the matrices uses only seven bits. If onnxruntime is absent or slower, BLAS computes the same
integers in float32, so the choice changes no result.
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

# The entries of one of the two matrices must be at most this in absolute value, which is seven bits with the
# sign.
LIMIT = 63
# The most terms in one dot product. A longer sum could overflow int32.
MAX_TERMS = 2**31 // (255 * LIMIT)
# The most terms that are added at once in float32. A longer sum could pass 2**24 and be rounded.
_FLOAT_TERMS = 2**24 // (255 * LIMIT)

_choosing = threading.Lock()


def integer_product(left: NDArray[np.uint8], right: NDArray[np.int8], zero: int = 0) -> NDArray[np.int32]:
    """The exact product (left - zero) @ right, whose inner dimension must be at most MAX_TERMS.

    Either the entries of `right` lie within ±LIMIT, or `zero` is LIMIT + 1 and the entries of `left - zero`
    do.
    """
    with _choosing:
        product = fastest_product()
    return product(left, right, zero)


def widened_product(left: NDArray[np.uint8], right: NDArray[np.int8], zero: int) -> NDArray[np.int32]:
    """`integer_product` computed by BLAS in float32, in pieces short enough for every sum to be exact."""
    total = np.zeros((len(left), right.shape[1]), np.int32)
    for start in range(0, len(right), _FLOAT_TERMS):
        terms = slice(start, start + _FLOAT_TERMS)
        factors = left[:, terms].astype(np.float32)
        if zero:
            factors -= zero
        total += (factors @ right[terms].astype(np.float32)).astype(np.int32)
    return total


def native_product() -> Product:
    """A function that computes `integer_product` in onnxruntime, by one MatMulInteger node on the calling thread."""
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
    """The faster of the two implementations on this machine, by a short timing that is run once."""
    try:
        products = [native_product(), widened_product]
    except ImportError:
        return widened_product
    operands = np.ones((256, 512), np.uint8), np.ones((512, 32), np.int8), 0
    return min(products, key=lambda each: min(timeit.repeat(partial(each, *operands), number=1, repeat=7)))

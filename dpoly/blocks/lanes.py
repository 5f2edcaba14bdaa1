"""The building blocks of the compiled loops: Numba's options, and explicit SIMD vectors of `LANES` float32 values.

The loops work on rows of a few dozen values. With Numba's automatic vectorisation, entering and leaving such
a short loop takes longer than its arithmetic. So the loops use explicit vector operations, which LLVM maps to
the registers of any processor.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from dpoly.models.network import Array

# The number of float32 values in one SIMD vector. Sixteen of them fill a cache line of 64 bytes.
LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_POINTER = _VECTOR.as_pointer()
# LLVM's fast-math flags, which allow it to reorder sums and fuse multiply-adds. NaN and infinity still behave
# normally.
_FLAGS = ("reassoc", "contract")
_OPTIONS: dict[str, Any] = {
    "fastmath": set(_FLAGS),
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that compiles a function with Numba, and caches the machine code on disk if that is possible."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        # Numba has found no writable folder for its cache, so each process compiles the function anew.
        return numba.njit(**_OPTIONS)(function)


def padded(rows: int, width: int, allocate: Callable[..., Array] = np.zeros) -> Array:
    """A float32 matrix of `rows` rows and at least `width` columns, which the vector loads and stores can use safely.

    The number of columns is rounded up to a multiple of LANES, and each row starts at a cache line.
    """
    columns = -(-width // LANES) * LANES
    memory = allocate(rows * columns + LANES, np.float32)
    start = -memory.ctypes.data // 4 % LANES
    return memory[start : start + rows * columns].reshape(rows, columns)


class _Lanes(types.Type):
    """Numba's type for one SIMD vector of LANES float32 values."""

    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = _Lanes()
# A Numba intrinsic is called at compile time with the types of its arguments, and returns a signature and a
# function that generates LLVM code. Its first parameter is Numba's typing context, which callers do not pass.
_intrinsic: Any = numba.extending.intrinsic


def _address(context: Any, builder: Any, kind: Any, matrix: Any, *indices: Any) -> Any:
    array = context.make_array(kind)(context, builder, matrix)
    return cgutils.get_item_pointer(context, builder, kind, array, indices)


def _as_vector(builder: Any, value: Any) -> Any:
    """Broadcasts a scalar to all lanes of a vector. A vector is returned as it is."""
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


def _operand(kind: Any) -> Any:
    return _LANES if kind == _LANES else types.float32


@_intrinsic
def at(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, without Numba's usual handling of negative indices."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, matrix, *arguments))

    return matrix.dtype(matrix, types.intp, types.intp), generate


@_intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Loads LANES consecutive values, from `matrix[row, column]` on, as a vector. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            builder.bitcast(_address(context, builder, matrix, *arguments), _POINTER), align=4
        )

    return _LANES(matrix, types.intp, types.intp), generate


@_intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Writes a vector to LANES consecutive values, from `matrix[row, column]` on. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _address(context, builder, matrix, *arguments[:3])
        builder.store(arguments[3], builder.bitcast(place, _POINTER), align=4)

    return types.void(matrix, types.intp, types.intp, _LANES), generate


@_intrinsic
def times(_: Any, left: Any, right: Any) -> Any:
    """The entrywise product. Either factor may be a single number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fmul(*(_as_vector(builder, each) for each in arguments), flags=_FLAGS)

    return _LANES(_operand(left), _operand(right)), generate


@_intrinsic
def fma(_: Any, left: Any, right: Any, summand: Any) -> Any:
    """left * right + summand. Any of them may be a single number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second, third = (_as_vector(builder, each) for each in arguments)
        return builder.fadd(builder.fmul(first, second, flags=_FLAGS), third, flags=_FLAGS)

    return _LANES(*map(_operand, (left, right, summand))), generate


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of a vector's values."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        reduction = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduction, [ir.FloatType()(0), *arguments], fastmath=_FLAGS)

    return types.float32(_LANES), generate


@_intrinsic
def count_at_most(_: Any, vector: Any, number: Any) -> Any:
    """How many of the vector's values are at most `number`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        marks = builder.fcmp_ordered("<=", arguments[0], _as_vector(builder, arguments[1]))
        return builder.zext(builder.ctpop(builder.bitcast(marks, ir.IntType(LANES))), ir.IntType(64))

    return types.int64(_LANES, types.float32), generate


@_intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Hints to the processor to load `array[row, column]` into its cache. The position may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = builder.bitcast(
            _address(context, builder, array, *arguments[: 1 + array.ndim]), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        # The arguments (0, 3, 1) of the call mean: for reading, keep in every level of the cache, and data
        # rather than code.
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [place, *map(cgutils.int32_t, (0, 3, 1))])

    return types.void(array, types.intp, types.intp), generate

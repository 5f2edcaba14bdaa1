"""Moves blocks to a GPU. Kernels take their array module (NumPy or CuPy) from the block, so only loading differs."""

import importlib
from dataclasses import replace

from dpoly.blocks.block import GPU_TILE_CELLS, Block

# The GPU memory that a kernel needs for working space: up to ten float64 temporaries of a tile's size.
TILE_BYTES = 10 * 8 * GPU_TILE_CELLS


def missing_gpu() -> str | None:
    """Why this process cannot keep blocks on a GPU, or None if it can."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        return (
            f"cannot import CuPy ({error}), which device 'cuda' needs. Install the build for your CUDA, "
            "such as cupy-cuda13x, or use device 'cpu'."
        )
    try:
        cupy.zeros(1).sum().get()
    except Exception as error:
        # CUDA's driver, runtime and compiler each raise their own exception types, so all are caught.
        return f"has CuPy but no usable GPU ({error}). Check nvidia-smi, or use device 'cpu'."
    return None


def card_memory() -> int:
    """The bytes of GPU memory available to this process: those that are free, plus those in CuPy's memory pool."""
    cupy = importlib.import_module("cupy")
    return cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().total_bytes()


def on_gpu(block: Block) -> Block:
    cupy = importlib.import_module("cupy")
    features = importlib.import_module("cupyx.scipy.sparse").csr_matrix if block.sparse else cupy.asarray
    arrays = {name: getattr(block, name) for name in ("y", "weight", "key", "fold", "center", "scale")}
    return replace(
        block, X=features(block.X), **{name: cupy.asarray(a) for name, a in arrays.items() if a is not None}
    )

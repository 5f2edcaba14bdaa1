"""Leading eigenvectors of symmetric matrices that are known only through their products with vectors.

"Leading" means that the eigenvalue is largest in absolute value. Vectors are stored as rows. Every product is
a pass over the data, perhaps on a cluster, so these methods multiply many vectors at once, and only a few
times.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# A function that multiplies each of m row vectors by a matrix, and so maps (m, d) to (m, d).
Product = Callable[[Floats], Floats]


def unit_rows(vectors: Floats) -> Floats:
    """Each row scaled to length 1. A zero row stays zero."""
    return vectors / np.maximum(row_lengths(vectors), np.sqrt(np.finfo(vectors.dtype).tiny))[..., None]


def row_lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))


def block_krylov(
    product: Product, start: Floats, depth: int, cycles: int = 1, tol: float = 0.0
) -> tuple[Floats, Floats]:
    """Approximate leading eigenvalues and eigenvectors (Ritz pairs) of a matrix M, as many as `start` has rows.

    Each of up to `cycles` cycles finds the best vectors in span(V, MV, ..., M^(depth-1) V), using `depth`
    products. The next cycle starts from M times those vectors. One vector at depth 1 is therefore plain power
    iteration. The cycles end early once the leading pair's residual is at most `tol` times its value. No Ritz
    value exceeds the leading eigenvalue in absolute value.
    """
    count = len(start)
    basis, images = np.empty((2, depth * count, start.shape[1]), start.dtype)
    for _ in range(cycles):
        size = 0
        for _ in range(depth):
            if not len(fresh := extend_basis(basis[:size], start)):
                break
            new = slice(size, size := size + len(fresh))
            basis[new], images[new] = fresh, product(fresh)
            start = images[new]
        values, mixing = leading_pairs(basis[:size] @ images[:size].T, count)
        vectors, start = mixing @ basis[:size], mixing @ images[:size]
        if np.linalg.norm(start[0] - values[0] * vectors[0]) <= tol * abs(values[0]):
            break
    return values, vectors


def leading_pairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """The `count` leading eigenvalues and eigenvectors of a dense symmetric matrix."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    order = np.argsort(-np.abs(values), kind="stable")[:count]
    return values[order], vectors.T[order]


def lanczos_each(product: Product, start: Floats, depth: int) -> tuple[Floats, Floats]:
    """The approximate leading eigenvalue and eigenvector of each of m matrices, by `depth` Lanczos steps on
    all at once.

    `product` multiplies row j of its argument by matrix j, and `start` (m, d) has a starting vector for each
    matrix.
    """
    depth = min(depth, start.shape[1])
    basis = np.zeros((len(start), depth, start.shape[1]), start.dtype)
    projected = np.zeros((len(start), depth, depth))
    basis[:, 0] = unit_rows(start)
    for step in range(depth):
        image = product(basis[:, step])
        projected[:, step] = (basis @ image[:, :, None])[:, :, 0]
        if step + 1 < depth:
            rest = image[:, None, :]
            for _ in range(2):
                rest = rest - (rest @ basis.transpose(0, 2, 1)) @ basis
            alive = np.linalg.norm(rest[:, 0], axis=1) > 1e-6 * np.linalg.norm(image, axis=1)
            basis[:, step + 1] = unit_rows(rest[:, 0]) * alive[:, None]
    # Only the lower triangle of `projected` has been filled, and that is the triangle that `eigh` reads.
    values, vectors = np.linalg.eigh(projected)
    each, best = np.arange(len(start)), np.abs(values).argmax(axis=1)
    return values[each, best], (vectors[each, :, best].astype(basis.dtype)[:, None, :] @ basis)[:, 0]


def extend_basis(basis: Floats, vectors: Floats) -> Floats:
    """New orthonormal rows that, together with the orthonormal rows of `basis`, span `vectors` too."""
    vectors = unit_rows(vectors)
    # Orthogonalising twice removes the rounding error that the first pass leaves.
    for floor in (1e-12, 0.25):
        if len(basis):
            vectors -= (vectors @ basis.T) @ basis
        sizes, mixing = np.linalg.eigh(vectors @ vectors.T)
        vectors = (mixing[:, sizes > floor] / np.sqrt(sizes[sizes > floor])).T @ vectors
    return vectors

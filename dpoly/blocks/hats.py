"""A compact storage format for the features of piecewise-linear curves ("hat" basis functions).

A number between two knots has two non-zero features, which sum to 1. This format stores only one value: the
index of the lower knot's feature (its "level"), and that feature's value. The next level implicitly gets 1
minus the value. The values are held as a CSR matrix, so that rows can be selected and joined. Each input's
most common level is the reference level, and its feature counts as 0.
"""

import numpy as np
import scipy.sparse

from dpoly.models.encoding import Encoding
from dpoly.models.network import Array

# Rows are converted in runs of about this many values, whose levels and weights stay in cache until they are
# packed.
TILE_CELLS = 2**17


def as_hats(encoding: Encoding, X: Array) -> Array:
    """Encodes the column values `X` of some rows as a CSR matrix in the compact format.

    No input may be a list of tags, since the features of such an input do not sum to 1.
    """
    from dpoly.blocks import loops

    curves, rows = encoding.curves, X.shape[0]
    assert curves is not None
    searches = [() if each.knots is None else _search_tables(each.knots) for each in curves.inputs]
    step, parts = max(TILE_CELLS // len(curves.inputs), 2048), []
    for start in range(0, max(rows, 1), step):
        inputs = encoding.inputs(X[start : start + step])
        levels = np.empty((len(inputs), len(inputs[0])), np.uint32)
        values = np.ones(levels.shape, np.float32)
        for j, (each, own) in enumerate(zip(curves.inputs, inputs, strict=True)):
            if each.knots is None:
                levels[j] = own
            elif each.banded:
                levels[j] = each.locate(own)[0]
            else:
                loops.locate(np.array(own, np.float64), *searches[j], levels[j], values[j])
        cells, indices = np.empty(levels.size, np.float32), np.empty(levels.size, np.int32)
        starts = np.zeros(levels.shape[1] + 1, np.int32)
        loops.pack(levels, values, curves.edges, curves.common, (cells, indices, starts))
        parts.append((cells[: starts[-1]], indices[: starts[-1]], np.diff(starts)))
    cells, indices, counts = map(np.concatenate, zip(*parts, strict=True))
    starts = np.concatenate([[0], np.cumsum(counts)], dtype=np.int32)
    return scipy.sparse.csr_array((cells, indices, starts), (rows, curves.width))


@np.errstate(over="ignore")
def _search_tables(knots: Array) -> tuple[Array, ...]:
    """The arrays `knots`, `groups` and `heads` with which `loops.locate` searches these knots. They are
    padded with infinity.
    """
    from dpoly.blocks.lanes import LANES

    def in_vectors(values: Array) -> Array:
        return np.append(values, np.full(-len(values) % LANES, np.inf)).astype(np.float32)

    groups = in_vectors(np.subtract(knots, knots[0])).reshape(-1, LANES)
    return np.append(knots, np.inf), groups, in_vectors(groups[:, 0])[None]


def expanded(hats: Array, common: Array) -> Array:
    """Converts the compact format into an ordinary CSR matrix of features, with 0 for the reference levels `common`."""
    values = np.column_stack([hats.data, 1 - hats.data]).ravel()
    levels = np.column_stack([hats.indices, hats.indices + (hats.data < 1)]).ravel()
    counts = np.ones(hats.shape[1], values.dtype)
    counts[common] = 0
    matrix = scipy.sparse.csr_array((values * counts[levels], levels, 2 * hats.indptr), hats.shape)
    matrix.eliminate_zeros()
    return matrix

"""Numba's loops and the compact form of piecewise-linear features (hats), checked against dense algebra and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from dpoly.blocks.block import Block
from dpoly.blocks.hats import as_hats, expanded
from dpoly.blocks.lanes import padded
from dpoly.geco.kernels import network as kernels
from dpoly.layers.passes import multiply
from dpoly.losses import make_loss
from dpoly.models.curves import Curves, Input
from dpoly.models.encoding import Encoding
from dpoly.models.network import Network
from dpoly.models.schema import Schema


def encoding_and_values(rng, counts, origin=0.0, scale=1.0, rows=300):
    """Returns an encoding with `counts[j]` random knots in column j, and rows of values to encode.

    The values lie on knots, between them and beyond them, and a tenth are missing.
    """
    knots = [np.unique(origin + scale * rng.standard_cauchy(count)) for count in counts]
    curves = Curves(tuple(Input(1, each, int(rng.integers(len(each) + 1))) for each in knots))
    X = np.column_stack([rng.choice(each, rows) for each in knots])
    X += (rng.random(X.shape) < 0.6) * scale * rng.standard_cauchy(X.shape)
    X[rng.random(X.shape) < 0.1] = np.nan
    return Encoding(Schema(len(counts)), curves), X


@given(
    st.lists(st.sampled_from([1, 2, 15, 16, 17, 256, 257, 500]), min_size=1, max_size=4),
    st.sampled_from([(0, 1), (1.7e9, 1e-3), (0, 1e-200), (-1e100, 1e90)]),
    st.integers(0, 100),
)
def test_hats_are_the_features_of_curves_in_at_most_one_cell_for_each_value(counts, place, seed):
    encoding, X = encoding_and_values(np.random.default_rng(seed), counts, *place)
    hats = as_hats(encoding, X)
    assert hats.nnz <= X.size
    assert abs(expanded(hats, encoding.curves.common) - encoding(X)).max() < 1e-6
    assert as_hats(encoding, X[:0]).shape == (0, encoding.width)


@pytest.mark.parametrize("layout", ["hats", "sparse", "view of hats"])
@pytest.mark.parametrize(
    ("outputs", "squares", "cubes"), [(1, 0, 0), (1, 15, 0), (1, 20, 0), (1, 2, 1), (3, 14, 0)]
)
def test_kernels_give_the_sums_of_dense_algebra(monkeypatch, layout, outputs, squares, cubes):
    monkeypatch.setattr("dpoly.blocks.products.LOOP_CELLS", 1)
    monkeypatch.setattr("dpoly.blocks.block.COPIED_CELLS", 0)
    rng = np.random.default_rng(0)
    encoding, X = encoding_and_values(rng, [5, 40, 2])
    y, weight, none = rng.choice([-1.0, 1.0], (outputs, len(X))), rng.random(len(X)), np.zeros(len(X))
    dense = Block(encoding(X).toarray(), y, weight, none, none, none, none, 0)
    block = replace(dense, X=encoding(X, np.float32), y=y.astype("f4"), weight=weight.astype("f4"))
    if layout != "sparse":
        block = replace(block, X=as_hats(encoding, X), common=encoding.curves.common)
    if layout == "view of hats":
        block, dense = (each.take(np.arange(len(X))[::-2]) for each in (block, dense))
    layer = rng.normal(0, 0.3, (outputs + squares + 3 * cubes, encoding.width))
    network = Network(rng.normal(size=outputs), layer, rng.normal(size=(squares + cubes, outputs)), squares)
    point = kernels.Point(network, dense.X.mean(axis=0), make_loss("multilabel", "logistic", {}), "token")
    vectors, aims = rng.normal(size=(4, encoding.width)), rng.normal(size=(4, outputs))
    for kernel, *arguments in (
        (kernels.loss_and_gradient,),
        (kernels.contract, vectors, aims),
        (kernels.contract, vectors, aims[:2]),
        (kernels.linear_gradient,),
        (kernels.curvature, vectors),
    ):
        for ours, expected in zip(*(kernel(each, point, *arguments) for each in (block, dense)), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4 * np.max(np.abs(expected), initial=1))
    assert block.uses_compiled_loops and not scipy.sparse.issparse(dense.X)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 40), st.booleans())
def test_the_compiled_product_is_that_of_numpy(rows, depth, width, keeps):
    rng, right, result = np.random.default_rng(0), padded(depth, width), padded(rows, width)
    left, right[:], result[:] = (
        rng.standard_normal(shape, "f4") for shape in ((rows, depth), right.shape, result.shape)
    )
    expected = left @ right + keeps * result
    multiply(left, right, result, keeps)
    np.testing.assert_allclose(result, expected, atol=1e-5)

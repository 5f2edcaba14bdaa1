"""Matrix products on features that are stored as bytes, checked against exact arithmetic."""

import sys
import time
from dataclasses import replace
from importlib import resources

import numpy as np
import onnx
import pytest
from helpers import problem_of, random_network
from hypothesis import given
from hypothesis import strategies as st

from dpoly.blocks import integers
from dpoly.blocks.block import TILE_CELLS, Rows
from dpoly.blocks.integers import LIMIT, MAX_TERMS, native_product, widened_product
from dpoly.blocks.products import WeightedSum, project
from dpoly.blocks.rounding import Grid, as_bytes
from dpoly.geco.steps.precision import rounding_noise
from dpoly.models.encoding import Encoding
from dpoly.models.schema import Schema
from dpoly.sources.blocks import Coding, build_block
from dpoly.sources.pieces import Piece

PRODUCTS = pytest.mark.parametrize("product", [native_product(), widened_product], ids=["native", "widened"])


def exact(left, right, zero):
    return (left.astype(np.int64) - zero) @ right.astype(np.int64)


def block_of(X, digits):
    """A block that holds X as bytes. Its products round the weights to `digits` 8-bit digits, or not at all for 0."""
    block = build_block(
        Coding(Encoding(Schema(X.shape[1])), np.dtype("f4"), rounded=True), Piece(0, len(X), X)
    )
    return block.select(Rows(digits=digits))


@PRODUCTS
@pytest.mark.parametrize("terms", [1, 2, 1045, MAX_TERMS])
def test_products_are_exact_at_saturating_extremes_and_the_longest_sum(product, terms):
    def rows(values, dtype):
        return np.repeat(np.array(values, dtype)[:, None], terms, axis=1)

    features, weights = rows([255, 254, 0], "u1"), rows([LIMIT, -LIMIT], "i1").T.copy()
    np.testing.assert_array_equal(product(features, weights, 0), exact(features, weights, 0))
    coefficients, features = rows([2 * LIMIT + 1, 1], "u1"), rows([127, -128, -127], "i1").T.copy()
    np.testing.assert_array_equal(
        product(coefficients, features, LIMIT + 1), exact(coefficients, features, LIMIT + 1)
    )


@PRODUCTS
@given(st.integers(1, 50), st.integers(1, 2500), st.integers(1, 50), st.integers(0, 99))
def test_products_are_exact_at_any_shape(product, m, terms, n, seed):
    rng = np.random.default_rng(seed)
    for left, right, zero in (
        ((0, 256), (-LIMIT, LIMIT + 1), 0),
        ((1, 2 * LIMIT + 2), (-128, 128), LIMIT + 1),
    ):
        left, right = rng.integers(*left, (m, terms), "u1"), rng.integers(*right, (terms, n), "i1")
        np.testing.assert_array_equal(product(left, right, zero), exact(left, right, zero))


def test_the_graph_is_one_integer_product():
    model = onnx.load_from_string(
        resources.files("dpoly.blocks").joinpath("integer_product.onnx").read_bytes()
    )
    described = """
        <ir_version: 7, opset_import: ["" : 13]>
        product (uint8[m, k] left, int8[k, n] right, uint8 zero) => (int32[m, n] product) {
            product = MatMulInteger(left, right, zero)
        }
    """
    assert onnx.printer.to_text(model) == onnx.printer.to_text(onnx.parser.parse_model(described))


def test_tiles_are_widened_where_onnxruntime_is_absent_or_slower(monkeypatch):
    with monkeypatch.context() as absent:
        absent.setitem(sys.modules, "onnxruntime", None)
        assert integers.fastest_product.__wrapped__() is widened_product
    monkeypatch.setattr(integers, "native_product", lambda: lambda *_: time.sleep(0.1))
    assert integers.fastest_product.__wrapped__() is widened_product


@pytest.mark.parametrize("width", [2, 300, TILE_CELLS // 128, MAX_TERMS + 1])
def test_a_blocks_largest_tile_does_not_overflow(width):
    """The weights and coefficients are whole numbers at the limit, so they are not rounded, and the only
    error is float32's.
    """
    X = np.full((min(30_000, TILE_CELLS // width + 2), width), 255, np.uint8)
    X[0] = 0
    block, signs = block_of(X, 1), np.array([[1.0], [-1.0]] * 4, "f4")
    total, mean = WeightedSum(block, 8, np.zeros(width)), np.zeros(width)
    for part, tile, projections in project(block, LIMIT * signs * np.ones(width), mean):
        np.testing.assert_allclose(projections, LIMIT * signs * X[part].sum(axis=1), rtol=1e-4)
        total.add(LIMIT * signs * np.ones(len(tile), "f4"), tile)
    np.testing.assert_allclose(total.total(), LIMIT * signs * X.sum(axis=0), rtol=1e-6)


@given(st.sampled_from([0, 1e6]), st.sampled_from([1e-9, 1, 1e9]), st.integers(1, 20), st.integers(0, 99))
def test_rounded_products_are_near_those_of_the_stored_values(offset, size, m, seed):
    """The block's values lie far from the mean of the whole data, as in a sorted file, and one column is constant."""
    rng = np.random.default_rng(seed)
    X = size * (rng.standard_normal((500, 70)) + offset)
    X[:, 3], mean = X[0, 3], size * np.full(70, offset - 30.0)
    weights, coefficients = (
        rng.standard_normal((m, 70)) / size,
        rng.standard_normal((m, 500)).astype("f4") + 1,
    )
    for digits, tolerance in ((0, 1e-3), (1, 0.1), (1.5, 0.1), (2, 2e-3)):
        block = block_of(X, digits)
        centred, total = block.all_features() - mean, WeightedSum(block, m, mean)
        assert np.abs(centred + mean - X).max() <= size * 10 / 255 / 2
        for part, tile, projections in project(block, weights, mean):
            np.testing.assert_allclose(projections, weights @ centred[part].T, atol=tolerance * np.sqrt(70))
            total.add(coefficients[:, part], tile)
        bound = (0.2 if digits else 0.01) * np.sqrt(500) * size
        np.testing.assert_allclose(total.total(), coefficients @ centred, atol=bound)


def test_coefficients_below_half_a_step_still_count():
    X = np.repeat(np.array([[0], [255]], np.uint8), 2000, axis=0)
    coefficients = np.tile(np.where(X[:, 0] > 0, 0.002, 0).astype("f4"), (8, 1))
    coefficients[:, 0] = 1
    total = WeightedSum(block_of(X, 1), 8, np.zeros(1))
    total.add(coefficients, X)
    np.testing.assert_allclose(total.total(), coefficients @ X, rtol=0.02)


@pytest.mark.parametrize("dtype", ["u1", "i1", "?", "i8", "u2"])
def test_bytes_and_small_integers_are_kept_exactly(dtype):
    X = np.random.default_rng(0).integers(0, 256, (300, 5)).astype(dtype)
    stored, grid = as_bytes(X, X.min(axis=0).astype(float), X.max(axis=0).astype(float))
    np.testing.assert_array_equal(grid.values(stored), X)


@given(
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([0, 1, 30, 1e3, 1e6]),
    st.sampled_from([1e-35, 1, 1e30]),
    st.integers(0, 99),
)
def test_each_value_goes_to_its_nearest_level(dtype, offset, size, seed):
    X = (size * (np.random.default_rng(seed).standard_normal((50, 4)) + offset)).astype(dtype)
    grid = Grid.across(X.min(axis=0).astype(float), X.max(axis=0).astype(float))
    assert (np.abs(grid.values(grid.nearest(X)) - X) <= 0.51 * grid.step).all()


def test_the_estimates_of_the_noise_agree_with_what_rounding_does():
    """The targets are the network's own predictions, so its whole loss is due to rounding."""
    rng = np.random.default_rng(0)
    X, network = rng.standard_normal((3000, 200)), random_network(rng, 1, 200, 30, 0)
    options = {"whiten": False, "task": "regress", "dtype": "int8"}
    y = network.raw_prediction(p := network.layer @ X.T, network.activations(p))[0]
    with problem_of(X, y, **options) as problem:
        noise = rounding_noise(problem, network)
        widened, one, two = (
            replace(problem, rows=Rows(digits=n)).loss_and_gradient(network)[0] for n in range(3)
        )
    assert 0.5 < widened / noise.of_features < 2
    assert 0.5 < (one - widened) / noise.of_weights(1) < 2
    assert two == pytest.approx(widened, rel=0.02)

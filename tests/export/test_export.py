"""The layered form of a model, which has only affine maps and squares, and its ONNX export as run by onnxruntime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import dpoly, random_network, refused
from hypothesis import given
from hypothesis import strategies as st

from dpoly import GECOClassifier, GECORegressor
from dpoly.export.layered import layered
from dpoly.models.polynomial import Polynomial


@given(st.integers(1, 3), st.integers(0, 3), st.integers(0, 3), st.integers(0, 99))
def test_the_layered_form_is_the_same_function(outputs, squares, cubes, seed):
    rng = np.random.default_rng(seed)
    function = Polynomial(
        rng.standard_normal(4), random_network(rng, outputs, 4, squares, cubes), rng.random(4)
    )
    X, network = rng.standard_normal((20, 4)), layered(function)
    np.testing.assert_allclose(network(X), function.raw(X), atol=1e-10)
    assert network.depth == (3 if cubes else 2)
    assert network.size == 2 * outputs + squares + (2 * outputs + 6 * cubes if cubes else 0)


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("outputs", [1, 3])
def test_onnxruntime_gives_the_models_outputs(tmp_path, depth, outputs):
    Z = np.random.default_rng(0).standard_normal((400, 4))
    X, y = (Z * [1e3, 1, 1e-3, 1] + [0, 1e4, 0, 0]).astype("f4"), Z[:, 0] * Z[:, 1] * (1 + Z[:, 2]) + Z[:, 3]
    model = (GECOClassifier if outputs > 1 else GECORegressor)(5, depth=depth, alpha=0.01, tol=1e-4)
    model.fit(X, np.digitize(y, [-1, 1]) if outputs > 1 else y).save(tmp_path / "m")
    expected = model.decision_function(X) if outputs > 1 else model.predict(X)[:, None]
    for dtype, tolerance in [("float32", 1e-5), ("float64", 1e-12)]:
        file = tmp_path / f"{dtype}.onnx"
        assert dpoly("export", tmp_path / "m", "-o", file, "--layered", "--dtype", dtype)["depth"] == depth
        onnx.checker.check_model(file, full_check=True)
        nodes = onnx.load(file).graph.node
        assert {node.op_type for node in nodes} == {"Sub", "MatMul", "Add", "Mul"}
        assert all(node.input[0] == node.input[1] for node in nodes if node.op_type == "Mul")
        session = onnxruntime.InferenceSession(file)
        (found,) = session.run(None, {"X": X.astype(dtype)})
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
        np.testing.assert_allclose(model.to_layered()(X), expected, atol=1e-10)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == (
        [0, 1, 2] if outputs > 1 else None
    )
    assert "--overwrite" in refused("export", tmp_path / "m", "-o", file)

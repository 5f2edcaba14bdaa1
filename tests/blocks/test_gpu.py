"""device='cuda' gives a clear error without a GPU, and with a GPU gives the same model as the CPU does."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from helpers import dpoly, plain_store, quadratic, refused, two_classes

from dpoly import DpolyError, GECOClassifier, GECORegressor
from dpoly.blocks.device import missing_gpu

needs_gpu = pytest.mark.skipif(missing_gpu() is not None, reason="needs CuPy and a GPU")


@pytest.mark.skipif(missing_gpu() is None, reason="there is a GPU")
def test_without_a_gpu_it_is_a_clear_error(tmp_path, client):
    X, y = two_classes()
    assert "use device 'cpu'" in refused(
        "train", plain_store(tmp_path / "s", X, y), "-o", tmp_path / "m", "--device", "cuda"
    )
    with pytest.raises(DpolyError, match="Worker tcp://.*CuPy"):
        GECOClassifier(device="cuda").fit(da.from_array(X), y)


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"depth": 3},
        {"solver": "greedy"},
        {"solver": "corrective"},
        {"loss": "squared_hinge"},
        {"alpha": "auto"},
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["dense", "far", "wide", "sparse", "classes"])
def test_the_gpu_gives_the_cpus_model(monkeypatch, options, form):
    # These two lowered constants make a fit of only 500 rows use samples, and focus on its hardest rows.
    monkeypatch.setattr("dpoly.geco.plan.ROUND_WORK", 1)
    monkeypatch.setattr("dpoly.geco.plan.FIRST_SAMPLE_ROWS", 100)
    X, y = two_classes(500, 70 if form == "wide" else 6)
    X = {"far": X + 1e6, "sparse": scipy.sparse.csr_array(X * (X > 0.5))}.get(form, X)
    y = y + (X[:, 0] > 1) if form == "classes" and options.get("solver") != "corrective" else y
    cpu, gpu = (
        GECOClassifier(2, device=device, **{"alpha": 0.05, **options}).fit(X, y) for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.decision_function(X), cpu.decision_function(X), atol=1e-5)


@needs_gpu
def test_regression_a_report_and_a_cluster(tmp_path, client):
    X, y = quadratic()
    dpoly(
        "train",
        plain_store(tmp_path / "s", X, y),
        "-o",
        tmp_path / "m",
        "--device",
        "cuda",
        "--report",
        tmp_path / "r.html",
    )
    cpu, gpu = (
        GECORegressor(alpha=0.01, loss="huber", device=device).fit(da.from_array(X), y)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.predict(X), cpu.predict(X), atol=1e-6)

"""The commands train, inspect, evaluate and predict: their figures, their files and their error messages."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import dpoly, invoke, plain_store, quadratic, refused, two_classes
from sklearn import metrics

from dpoly import load
from dpoly.scores.totals import Ranking


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A store, the file of a model that was trained on it, and the JSON that the training printed."""
    folder = tmp_path_factory.mktemp("cli")
    store = plain_store(folder / "s.zarr", *two_classes())
    return store, folder / "m.dpoly", dpoly("train", store, "-o", folder / "m.dpoly", "--alpha", 0.01)


def test_the_demo_runs_on_its_own_cluster():
    run = subprocess.run([sys.executable, "-m", "dpoly", "demo", "--json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Dashboard: http://127.0.0.1:" in run.stderr
    assert "Traceback" not in run.stderr
    assert len(run.stderr.splitlines()) <= 4
    result = json.loads(run.stdout)
    assert result["rounds"] <= 300
    assert result["accuracy"] > max(result["linear_accuracy"], 0.97)


def test_help_loads_no_heavy_library():
    script = "import sys, dpoly.cli; print({'numpy', 'dask', 'zarr', 'sklearn', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_train_reports_its_figures(trained):
    assert {"neurons", "alpha", "objective", "rounds", "fit_seconds", "stop_reason", "gap"} <= trained[
        2
    ].keys()
    described = dpoly("inspect", trained[1])
    assert (described["neurons"], described["classes"]) == (trained[2]["neurons"], [0, 1])
    assert "interactions" in invoke("inspect", trained[1]).stdout


def test_inspect_gives_a_stores_statistics(trained):
    X, y = two_classes()
    found = dpoly("inspect", trained[0], "--verify")
    assert (found["rows"], found["features"]) == X.shape
    assert [entry["rows"] for entry in found["classes"]] == np.bincount(y).tolist()
    expected = np.column_stack([X.min(0), X.mean(0), X.max(0), X.std(0)])
    np.testing.assert_allclose(pd.DataFrame(found["columns"])[["min", "mean", "max", "deviation"]], expected)


@pytest.mark.parametrize("classes", [2, 3])
def test_class_scores_are_scikit_learns(tmp_path, classes):
    X, y = quadratic(9000, 20, noise=1)
    y, weight = np.digitize(y, [0, 1][: classes - 1]), np.random.default_rng(0).random(9000)
    store = plain_store(tmp_path / "s", X, y, weight=weight)
    dpoly("train", store, "-o", tmp_path / "m", "--alpha", 0.05, "--neurons", 4)
    found, p = dpoly("evaluate", tmp_path / "m", store), load(tmp_path / "m").predict_proba(X)
    assert found["rows"] == 9000
    assert found["accuracy"] == pytest.approx(
        metrics.accuracy_score(y, p.argmax(axis=1), sample_weight=weight)
    )
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, p, sample_weight=weight))
    ranked = p[:, 1] if classes == 2 else p
    assert found["auc"] == pytest.approx(
        metrics.roc_auc_score(y, ranked, sample_weight=weight, multi_class="ovr")
    )


def test_the_area_stays_close_when_scores_are_binned():
    rng = np.random.default_rng(0)
    y = rng.random(40_000) < 0.3
    scores = rng.standard_normal(40_000) + y
    parts = [Ranking.of(scores[i::8], np.stack([~y[i::8], y[i::8]]) * 1.0, 2000) for i in range(8)]
    merged = sum(parts[1:], parts[0])
    assert len(merged.scores) <= 2000
    assert np.trapezoid(*merged.roc()[::-1]) == pytest.approx(metrics.roc_auc_score(y, scores), abs=2e-4)


def test_regression_scores_and_several_outputs(tmp_path):
    X, y = quadratic(9000, 20, noise=1)
    Y = np.column_stack([y, 5 + X[:, 0] * X[:, 1]])
    store = plain_store(tmp_path / "s", X, Y)
    assert dpoly("train", store, "-o", tmp_path / "m", "--alpha", 0.05, "--neurons", 4)["task"] == "regress"
    found, predicted = dpoly("evaluate", tmp_path / "m", store), load(tmp_path / "m").predict(X)
    assert found["r2"] == pytest.approx(metrics.r2_score(Y, predicted))
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(Y, predicted) ** 0.5)
    dpoly("predict", tmp_path / "m", store, "-o", tmp_path / "p.tsv.gz")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "p.tsv.gz", sep="\t")[["prediction_0", "prediction_1"]], predicted
    )


def test_every_prediction_lands_in_its_row(tmp_path, client):
    """Rows must stay aligned although dpoly's blocks, the input's chunks and the output's chunks all differ in size."""
    X, y = two_classes(150_001, 3)
    store = plain_store(tmp_path / "s", X, y, (7001, 2), number=np.arange(150_001))
    dpoly("train", store, "-o", tmp_path / "m", "--alpha", 0.01, "--neurons", 2)
    options = ["--probabilities", "--id", "number", "--scheduler", client.scheduler.address]
    dpoly("predict", tmp_path / "m", store, "-o", tmp_path / "p.zarr", *options)
    written, model = zarr.open_group(tmp_path / "p.zarr"), load(tmp_path / "m")
    assert written["prediction"].nchunks > 1
    np.testing.assert_array_equal(written["number"], np.arange(150_001))
    np.testing.assert_array_equal(written["prediction"], model.predict(X))
    np.testing.assert_allclose(written["probability"], model.predict_proba(X))


def test_nothing_is_overwritten_unasked(trained, tmp_path):
    store, model, _ = trained
    (tmp_path / "mine.csv").write_text("mine")
    assert "--overwrite" in refused("train", store, "-o", tmp_path / "mine.csv")
    assert "--overwrite" in refused("predict", model, store, "-o", tmp_path / "mine.csv")
    with pytest.raises(ValueError, match="overwrite=True"):
        load(model).save(tmp_path / "mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "mine"
    dpoly("predict", model, store, "-o", tmp_path / "mine.csv", "--overwrite")
    assert (tmp_path / "mine.csv").read_text().startswith("prediction\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alpha", "much"], "neither 'auto' nor a number"),
        (["--neurons", "-3"], "whole number from 0"),
        (["--loss", "hinge"], "squared_hinge"),
        (["--scheduler", "tcp://127.0.0.1:1", "--workers", "2"], "Leave them out"),
        (["--memory-limit", "lots"], "such as 4GB"),
        (["--memory-limit", "1MB"], "needs a memory limit"),
        (["--task", "regress", "--class-weight", "balanced"], "for classification"),
    ],
)
def test_mistakes_get_a_remedy(trained, tmp_path, arguments, message):
    assert message in refused("train", trained[0], "-o", tmp_path / "m", *arguments)


def test_wrong_inputs_are_named(trained, tmp_path):
    store, model, _ = trained
    X, y = two_classes(100, 5)
    assert "There is no" in refused("train", tmp_path / "nowhere", "-o", tmp_path / "m")
    assert "no array y" in refused("train", plain_store(tmp_path / "a", X), "-o", tmp_path / "m")
    assert "one class" in refused("train", plain_store(tmp_path / "b", X, 0 * y), "-o", tmp_path / "m")
    assert "takes 6 features, and the data has 5" in refused(
        "evaluate", model, plain_store(tmp_path / "c", X, y)
    )
    assert "no model file" in refused("evaluate", store, model)
    assert "End it in one of" in refused("predict", model, store, "-o", tmp_path / "out.xlsx")


def test_a_model_file_holds_no_pickle_and_damage_is_noticed(trained, tmp_path):
    store, model, _ = trained
    with zipfile.ZipFile(model) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
        assert all(np.load(archive.open(name)).dtype != object for name in members if name != "dpoly.json")
    data = model.read_bytes()
    for broken in (
        b"",
        b"text",
        data[: len(data) // 2],
        data[:-3],
        data[:200] + bytes([data[200] ^ 1]) + data[201:],
    ):
        (tmp_path / "broken").write_bytes(broken)
        assert "damaged, cut short, or not a dpoly model" in refused("evaluate", tmp_path / "broken", store)
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("dpoly.json", json.dumps({"kind": "model", "format": 99}))
    assert "Upgrade dpoly" in refused("inspect", tmp_path / "newer")

"""Compatibility with earlier releases: their public names remain, and the files that they wrote still work.

The files in `released/` were written from synthetic data, and must never be regenerated. A new version gets a
new folder.
"""

import json
import pickle
import pickletools
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import dpoly, plain_store, refused
from sklearn.base import clone
from surface import surface

from dpoly import load
from dpoly.engine.local import LocalBackend
from dpoly.models.archive import read_archive
from dpoly.sources.rows import fetch
from dpoly.store.opening import open_store

RELEASED = Path(__file__).with_name("released")
FIRST, SECOND = RELEASED / "1", RELEASED / "2"
# These changes to the public surface are deliberate, and CHANGELOG.md tells users how to upgrade.
WITH_UPGRADE_STEP = re.compile(
    "/json/(export/depth|export/squares|import/pooled_values) is gone"
    "|/python/signatures/GECO.*/(curves|depth|n_neurons|solver)/default was .*, and is 'auto'"
)


def samples(pattern):
    """Parametrises a test's argument `sample` over the files of every release that match `pattern`."""
    return pytest.mark.parametrize(
        "sample", sorted(RELEASED.glob(f"*/{pattern}")), ids=lambda path: f"{path.parent.name}/{path.name}"
    )


def differences(released, current, path=""):
    """Describes each entry of the nested dict `released` that `current` lacks or has changed. Additions are allowed."""
    if not isinstance(released, dict):
        return [] if released == current else [f"{path} was {released}, and is {current}"]
    return [
        difference
        for key, value in released.items()
        for difference in (
            differences(value, current[key], f"{path}/{key}") if key in current else [f"{path}/{key} is gone"]
        )
    ]


@pytest.fixture(scope="module")
def current():
    return surface()


@samples("surface.json")
def test_names_flags_and_json_keys_remain(sample, current):
    changed = differences(json.loads(sample.read_text()), current)
    assert [each for each in changed if not WITH_UPGRADE_STEP.fullmatch(each)] == []


def test_a_lost_or_changed_name_is_noticed():
    released = {"fit": {"X": {"position": 0}, "y": {}}}
    assert differences(released, {"fit": {"X": {"position": 1}, "new": {}}}) == [
        "/fit/X/position was 0, and is 1",
        "/fit/y is gone",
    ]


@samples("*.model")
@pytest.mark.parametrize("data", ["store.zip", "table.csv"])
def test_models_and_stores_give_what_they_gave(tmp_path, sample, data):
    dpoly("predict", sample, FIRST / data, "-o", tmp_path / "p.csv", "--probabilities")
    expected = pd.read_csv(sample.with_name("expected.csv"))[sample.stem]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["probability_same"], expected, atol=1e-8)


@samples("estimators.pickle")
@pytest.mark.parametrize("name", ["GECOClassifier", "GECORegressor", "VCA", "VCAClassifier"])
def test_a_pickled_estimator_opens_whole(tmp_path, sample, name):
    estimator, table = pickle.loads(sample.read_bytes())[name], pd.read_csv(FIRST / "table.csv").dropna()
    expected, X = json.loads(sample.with_suffix(".json").read_text())[name], table[["a", "b"]]
    estimator.save(tmp_path / "m")
    for each in (estimator, pickle.loads(pickle.dumps(estimator)), load(tmp_path / "m")):
        assert expected["parameters"].items() <= each.get_params().items()
        np.testing.assert_allclose(each.transform(X[:5]), expected["transform"], atol=1e-10)
        if expected["predict"]:
            assert each.predict(X[:5]).tolist() == pytest.approx(expected["predict"])
    y = table["a"] * table["b"] if name == "GECORegressor" else table["label"]
    assert clone(estimator).fit(X, y).n_features_in_ == 2


def test_a_new_pickle_names_no_inner_module():
    for estimator in pickle.loads((FIRST / "estimators.pickle").read_bytes()).values():
        texts = {text for _, text, _ in pickletools.genops(pickle.dumps(estimator)) if isinstance(text, str)}
        assert {text for text in texts if text.startswith("dpoly")} == {"dpoly"}


def resume(tmp_path, sample, data, *options):
    shutil.copy(sample, tmp_path / "checkpoint.dpoly")
    return dpoly("train", FIRST / data, "-o", tmp_path / "m", "--checkpoint", tmp_path, *options)


def test_a_checkpoint_of_a_cross_validated_search_resumes(tmp_path):
    assert resume(tmp_path, FIRST / "checkpoint", "store.zip", "--neurons", 2)["resumed_at_step"] == 3
    assert dpoly("evaluate", tmp_path / "m", FIRST / "table.csv")["accuracy"] > 0.85


@samples("rows-*.checkpoint")
def test_a_checkpoint_resumes_from_its_network(tmp_path, sample):
    """The first step after resuming must start from the saved neurons. A new fit would start with none."""

    def records(location):
        return read_archive(location, {"checkpoint": (99, lambda content: content["records"])})

    options = [] if "search" in sample.name else ["--alpha", 0.001, "--solver", "greedy"]
    saved = records(sample)[-1]
    result = resume(tmp_path, sample, "rows.zip", "--neurons", 3, *options)
    following = next(r for r in records(tmp_path / "checkpoint.dpoly") if r["step"] > saved["step"])
    assert result["resumed_at_step"] == saved["step"]
    assert following["neurons"] >= saved["neurons"] > 0
    assert following["alpha"] <= saved["alpha"]
    assert following["objective"] <= 1.001 * saved["objective"]
    assert dpoly("evaluate", tmp_path / "m", FIRST / "rows.zip")["r2"] > 0.93


def test_a_first_checkpoint_of_amounts_outlives_rounding_but_not_other_targets(tmp_path):
    rows = zarr.open_group(zarr.storage.ZipStore(FIRST / "rows.zip"), mode="r")
    X, y, options = rows["X"][:], rows["y"][:], ("--neurons", 3, "--alpha", 0.001, "--solver", "greedy")
    shutil.copy(FIRST / "rows-fit.checkpoint", tmp_path / "checkpoint.dpoly")
    command = "-o", tmp_path / "m", "--checkpoint", tmp_path, *options
    assert "other data" in refused("train", plain_store(tmp_path / "other", X, y[::-1]), *command)
    assert dpoly("train", plain_store(tmp_path / "rounded", X, y + 1e-9), *command)["resumed_at_step"]


@pytest.mark.parametrize("name", ["rates", "search"])
@pytest.mark.parametrize("data", ["store.zip", "table.csv"])
def test_a_second_model_or_checkpoint_gives_what_it_gave(tmp_path, name, data):
    """The samples of format 2 have curves, a log link, dates, missing values, and pooled, hashed and tagged columns."""
    dpoly("predict", SECOND / f"{name}.dpoly", SECOND / data, "-o", tmp_path / "p.csv")
    expected = pd.read_csv(SECOND / "expected.csv")[name]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["prediction"][:40], expected, rtol=1e-8)


def test_a_second_pickle_opens_and_a_second_checkpoint_resumes(tmp_path):
    found = pickle.loads((SECOND / "labels.pickle").read_bytes()).predict_proba(
        pd.read_csv(SECOND / "table.csv")
    )
    np.testing.assert_allclose(found[:40, 0], pd.read_csv(SECOND / "expected.csv")["labels"], rtol=1e-8)
    assert resume(tmp_path, SECOND / "search.dpoly", SECOND / "store.zip", "--curves", "--neurons", 2)[
        "resumed_at_step"
    ]


def test_a_store_of_rounded_features_gives_its_values():
    """The sample's three columns hold the numbers 0 to 39, their squares and their sines, rounded to bytes."""
    (piece,) = open_store(SECOND / "rounded.zip").source().pieces(LocalBackend())
    numbers = np.arange(40.0)
    expected = np.column_stack([numbers, numbers**2, np.sin(numbers)])
    assert (np.abs(fetch(piece.X) - expected) <= np.ptp(expected, axis=0) / 500).all()


@samples("kinds-*.dpoly")
@pytest.mark.parametrize("data", ["store", "table"])
def test_a_model_with_every_kind_of_column_gives_what_it_gave(tmp_path, sample, data):
    name = sample.stem.removeprefix("kinds-")
    # Only format 2 filled in missing values in the store itself, so only that release has such a store.
    filled = name == "filled" and sample.parent == SECOND
    rows = "kinds.parquet" if data == "table" else "kinds-filled-store.zip" if filled else "kinds-store.zip"
    expected = pd.read_csv(sample.with_name("kinds-expected.csv"))[name]
    load(sample).save(tmp_path / "again")
    for model in (sample, tmp_path / "again"):
        dpoly("predict", model, sample.with_name(rows), "-o", tmp_path / "p.csv", "--overwrite")
        np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["prediction"][:60], expected, rtol=1e-8)


@samples("kinds.pickle")
def test_a_pickle_with_every_kind_of_column_gives_what_it_gave(sample):
    found = pickle.loads(sample.read_bytes()).predict(pd.read_parquet(sample.with_name("kinds.parquet")))
    np.testing.assert_allclose(
        found[:60], pd.read_csv(sample.with_name("kinds-expected.csv"))["pickle"], rtol=1e-8
    )


@samples("kinds-checkpoint.dpoly")
def test_a_checkpoint_with_every_kind_of_column_resumes(tmp_path, sample):
    result = resume(tmp_path, sample, sample.with_name("kinds-store.zip"), "--curves", "--neurons", 2)
    assert result["resumed_at_step"] > 0


def test_a_model_with_layers_predicts_as_it_did_and_its_checkpoint_resumes(tmp_path):
    """The checkpoint was saved midway through the search for product layers, and the model at the end of the
    same fit.
    """
    folder = RELEASED / "3"
    table = pd.read_csv(folder / "layers.csv")
    model = load(folder / "layers.dpoly")
    assert model.layers_ == 2
    np.testing.assert_allclose(model.predict(table), table["expected"], atol=1e-9)
    (tmp_path / "saved").mkdir()
    shutil.copy(folder / "layers-checkpoint.dpoly", tmp_path / "saved" / "checkpoint.dpoly")
    options = "--target", "y", "--drop", "expected", "--workers", 0, "--checkpoint", tmp_path / "saved"
    result = dpoly("train", folder / "layers.csv", "-o", tmp_path / "m", *options)
    assert (result["layers"], result["resumed_at_step"] > 0) == (2, True)
    assert load(tmp_path / "m").score(table, table["y"]) > model.score(table, table["y"]) - 0.02

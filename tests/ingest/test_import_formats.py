"""Importing every format and several files at once, holding out a test set, and training and predicting from files."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import dpoly, invoke, plain_store, quadratic, refused, stored_features, two_classes, until
from PIL import Image
from processes import Processes, free_port, listening
from skimage.feature import hog
from sklearn.datasets import dump_svmlight_file

from dpoly import GECOClassifier, load
from dpoly.ingest import write
from dpoly.readers import arrays

QUICK = ("--alpha", 0.01, "--neurons", 3)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(path, name="X"):
    return stored_features(path) if name == "X" else zarr.open_group(path)[name][:]


def idx(path, array):
    """Writes an array in the gzipped IDX format of the MNIST files."""
    with gzip.open(path, "wb") as file:
        code = {"uint8": 8, "float64": 14}[array.dtype.name]
        file.write(bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes())
        file.write(array.astype(array.dtype.newbyteorder(">")).tobytes())


def predictions(*arguments):
    dpoly("predict", *arguments, "-o", "p.csv", "--overwrite")
    return pd.read_csv("p.csv", keep_default_na=False)


def test_one_table_in_every_format_gives_one_model(monkeypatch):
    monkeypatch.setattr(arrays, "PART_BYTES", 100)
    X, y = two_classes(300)
    X = X.round(5) * (np.abs(X) > 0.9)
    frame = pd.DataFrame(X).add_prefix("c").assign(y=y)
    frame.to_csv("t.csv", index=False)
    frame.to_csv("t.tsv.gz", sep="\t", index=False, header=False)
    frame.set_axis(np.arange(300)[::-1] ** 2).to_parquet("t.parquet", row_group_size=70)
    np.savetxt("t.txt", frame)
    np.save("t.npy", frame.to_numpy())
    np.save("X.npy", np.asfortranarray(X.reshape(300, 2, 3)))
    np.save("y.npy", y[:, None])
    np.savez_compressed("t.npz", X=X, y=y)
    np.savez("unnamed.npz", np.asfortranarray(X), y)
    dump_svmlight_file(X, y, "t.libsvm", zero_based=False)
    dump_svmlight_file(X, y, "no-extension")
    idx("images-idx3-ubyte.gz", X.reshape(300, 3, 2))
    idx("labels-idx1-ubyte.gz", y.astype("u1"))
    expected = GECOClassifier(3, alpha=0.01).fit(X, y)
    for arguments in [
        "t.csv --target y",
        "t.tsv.gz --target -1 --no-header",
        "t.parquet --target Y",
        "t.txt --target 6 --no-header",
        "t.npy --target -1",
        "X.npy y.npy",
        "t.npz",
        "unnamed.npz",
        "t.libsvm",
        "no-extension",
        "images-idx3-ubyte.gz labels-idx1-ubyte.gz",
    ]:
        dpoly("import", *arguments.split(), "s", "--overwrite")
        np.testing.assert_array_equal(stored("s"), X, arguments)
        dpoly("train", "s", "-o", "m", "--overwrite", *QUICK)
        model = load("m").model_
        assert model.classes.tolist() == [0, 1] and model.classes.dtype.kind == "i"
        np.testing.assert_allclose(
            model.decision(X), expected.decision_function(X), atol=1e-7, err_msg=arguments
        )
        assert predictions("m", arguments.split()[0])["prediction"].tolist() == expected.predict(X).tolist()


def test_several_files_globs_folders_and_urls(tmp_path):
    (tmp_path / "parts").mkdir()
    for i, text in {1: "a,c,y\n1,u,0\n", 2: "Y;A;C\n1;2,5;v\n", 10: "c,a,y\nw,3,0\n"}.items():
        (tmp_path / f"parts/part{i}.csv").write_text(text)
    (tmp_path / "parts/_SUCCESS").touch()
    port = free_port()
    with Processes(tmp_path) as processes:
        processes.start(sys.executable, "-m", "http.server", port, "--bind", "127.0.0.1")
        until(lambda: listening(port))
        urls = [f"http://127.0.0.1:{port}/parts/part{i}.csv" for i in (1, 2, 10)]
        for sources in (["parts"], ["parts/*.csv"], urls):
            dpoly("import", *sources, "s", "--target", -1, "--overwrite")
            assert stored("s").tolist() == [[1, 1, 0, 0], [2.5, 0, 1, 0], [3, 0, 0, 1]]
            assert stored("s", "y").tolist() == [0, 1, 0]
        assert "There is no" in refused("import", urls[0] + "x", "t", "--target", -1)
    (tmp_path / "parts/part11.csv").write_text("a,y\n1,0\n")
    result = invoke("import", "parts", "t", "--target", "y")
    assert "part11.csv lacks the column 'c'" in result.stderr and stored("t")[3].tolist() == [1, 0, 0, 0]
    (tmp_path / "parts/part11.csv").write_text("a,c\n1,p\n")
    assert "part11.csv lacks the column 'y'" in refused(
        "import", "parts", "s", "--target", "y", "--overwrite"
    )
    assert len(stored("s")) == 3


def test_libsvm_files_line_up(tmp_path):
    """Features must keep their numbers although one training file lacks the first, and the test file lacks
    the first and last.
    """
    (tmp_path / "a.svm").write_text("1 1:2 3:1\n-1 2:1\n")
    (tmp_path / "b.svm").write_text("# a comment\n-1 0:5\n\n1 1:1\n")
    (tmp_path / "test.svm").write_text("1 1:2\n-1 2:1\n")
    (tmp_path / "wider.svm").write_text("1 1:2 9:9\n-1 2:1\n")
    dpoly("import", "a.svm", "b.svm", "s")
    assert stored("s").tolist() == [[0, 2, 0, 1], [0, 0, 1, 0], [5, 0, 0, 0], [0, 1, 0, 0]]
    assert zarr.open_group("s")["X/data"].shape == (5,)
    dpoly("train", "s", "-o", "m", *QUICK)
    dpoly("import", "test.svm", "test")
    expected = load("m").predict_proba(np.array([[0, 2, 0, 0], [0, 0, 1, 0]]))[:, 1]
    for data in ("test.svm", "test", "wider.svm"):
        np.testing.assert_allclose(predictions("m", data, "--probabilities")["probability_1"], expected)
    assert dpoly("evaluate", "m", "wider.svm")["unseen_values"] == {"indices": 1}
    (tmp_path / "bad.svm").write_text("1 1:2\n\n1 3:1 2\n")
    assert "line 3, is not a label" in refused("import", "bad.svm", "t")


def test_folders_of_images(tmp_path):
    rng, pixels = np.random.default_rng(0), {}
    for name in ("cat/1.png", "cat/2.PNG", "dog/more/1.png", "dog/2.png"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        pixels[name] = rng.integers(0, 255, (24, 16), "u1")
        Image.fromarray(pixels[name]).save(tmp_path / "photos" / name)
    (tmp_path / "photos/README.txt").touch()
    dpoly("import", "photos", "s")
    ids = stored("s", "id").tolist()
    assert stored("s", "y").tolist() == ["cat", "cat", "dog", "dog"]
    np.testing.assert_array_equal(stored("s"), [pixels[name].ravel() for name in ids])
    dpoly("train", "photos", "-o", "m", "--image-features", "hog", *QUICK)
    features = np.array([hog(pixels[name] / 255, 9, (8, 8), (2, 2)) for name in ids])
    found = predictions("m", "photos", "--id", "file", "--probabilities")
    assert found["file"].tolist() == ids
    np.testing.assert_allclose(found["probability_dog"], load("m").predict_proba(features)[:, 1], atol=1e-4)

    Image.new("RGB", (9, 9), "red").save("photos/dog/3.jpg")
    assert "3.jpg is 9x9, and the others are 24x16" in refused("import", "photos", "t")
    assert dpoly("import", "photos", "t", "--image-size", "4x5")["features"] == 60


def test_the_encoding_travels_to_raw_files():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"key": [f"{i:04}" for i in range(200)], "size": rng.random(200), "kind": rng.choice(["a", "b"], 200)}
    )
    frame["label"] = np.where((frame["size"] > 0.5) == (frame["kind"] == "a"), "=1+1", "no")
    frame.loc[3, "size"] = np.nan
    frame.to_csv("t.csv", index=False)
    assert dpoly("train", "t.csv", "-o", "m", "--target", "label", "--id", "key", "--impute", *QUICK)[
        "neurons"
    ]
    new = pd.DataFrame(
        {
            "other": "x",
            " KIND": ["b", "A", "c", None],
            "key": ["09", "=2", "", "1"],
            "Size": [0.9, None, 0.1, 0.2],
        }
    )
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    new.to_parquet("new.parquet")
    encoded = np.array([[0.9, 0, 1], [frame["size"].mean(), 1, 0], [0.1, 0, 0], [0.2, 0, 0]])
    expected = (model := load("m").model_).probabilities_of(model.function.raw(encoded)[:, 0])
    for file in ("new.csv", "new.parquet"):
        result = invoke(
            "predict", "m", file, "-o", "p.parquet", "--overwrite", "--id", "key", "--probabilities"
        )
        assert "1 in 'kind'" in result.stderr
        found = pd.read_parquet("p.parquet")
        assert found["key"].tolist() == ["09", "=2", "", "1"]
        np.testing.assert_allclose(found[["probability_=1+1", "probability_no"]], expected)
    assert set(predictions("m", "t.csv")["prediction"]) == {"'=1+1", "no"}
    new.drop(columns="Size").to_csv("short.csv", index=False)
    assert "lacks the column 'size'" in refused("predict", "m", "short.csv", "-o", "q.csv")

    frame[frame["kind"] == "b"].dropna().to_csv("b.csv", index=False)
    dpoly("import", "b.csv", "own", "--target", "label", "--drop", "key")
    dpoly("import", "b.csv", "like", "--like", "m")
    scores = [dpoly("evaluate", "m", data) for data in ("b.csv", "own", "like")]
    assert scores[0] == scores[1] == scores[2]
    assert scores[0]["accuracy"] > 0.9
    assert "--target is for reading files" in refused("evaluate", "m", "own", "--target", "label")


def test_files_without_names_match_by_position():
    X, y = quadratic(100, 3)
    np.savetxt("t.csv", np.column_stack([y, np.arange(100), X]), delimiter=",")
    np.savetxt("unlabelled.csv", np.column_stack([np.arange(100), X]), delimiter=",")
    np.save("X.npy", X)
    dpoly(
        "train",
        "t.csv",
        "-o",
        "m",
        "--no-header",
        "--target",
        0,
        "--drop",
        1,
        "--validation",
        "t.csv",
        *QUICK,
    )
    for file in ("t.csv", "unlabelled.csv", "X.npy"):
        np.testing.assert_allclose(predictions("m", file)["prediction"], load("m").predict(X))
    np.save("narrow.npy", X[:, :2])
    assert "takes 3 features" in refused("predict", "m", "narrow.npy", "-o", "q.csv")


def test_a_model_from_python_reads_files():
    X, y = two_classes(100)
    frame = pd.DataFrame(X).add_prefix("c").assign(label=y == 1)
    model = GECOClassifier(3, alpha=0.01).fit(frame.iloc[:, :-1], frame["label"])
    model.save("m")
    frame.iloc[:, ::-1].to_csv("t.csv", index=False)
    assert dpoly("evaluate", "m", "t.csv")["accuracy"] == model.score(frame.iloc[:, :-1], frame["label"])
    assert dpoly("evaluate", "m", plain_store("s", X, y == 1))["accuracy"] == model.score(
        frame.iloc[:, :-1], y == 1
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_a_test_set_is_held_out(grouped):
    frame = pd.DataFrame(
        {"a": np.arange(1000.0), "b": np.arange(1000.0) ** 2, "g": [f"g{i // 10}" for i in range(1000)]}
    )
    frame.loc[::7, "b"] = np.nan
    frame.assign(y=np.arange(1000) >= 900).to_csv("t.csv", index=False)
    options = ["--group" if grouped else "--drop", "g", "--impute", "--test", "test", "--test-fraction", 0.3]
    result = dpoly("import", "t.csv", "train", "--target", "y", *options)
    train, test = (stored(name)[:, 0].astype(int) for name in ("train", "test"))
    assert sorted([*train, *test]) == list(range(1000))
    assert result["test_rows"] == len(test) == pytest.approx(300, abs=20 if grouped else 3)
    assert stored("test", "y").mean() == pytest.approx(0.1, abs=0.035)
    assert set(train // 10).isdisjoint(test // 10) == grouped
    np.testing.assert_array_equal(stored("test")[:, 1], frame["b"][test])


def test_large_tables_are_float32_unless_that_loses_digits(monkeypatch):
    monkeypatch.setattr(write, "FLOAT64_CELLS", 10)
    for offset, dtype in [(0, "float32"), (1.7e9, "float64")]:
        pd.DataFrame({"a": offset + np.arange(50), "b": 7, "y": 1}).to_parquet("t.parquet")
        dpoly("import", "t.parquet", "s", "--target", "y", "--overwrite")
        assert stored("s").dtype == dtype
        assert stored("s")[:, 0].tolist() == (offset + np.arange(50)).tolist()


def test_damaged_and_unsafe_arrays_are_refused(tmp_path):
    np.save("objects.npy", np.array([[{}]]))
    assert "Python objects" in refused("import", "objects.npy", "s", "--no-target")
    np.save("X.npy", np.array([[1, 2], [3, np.nan]]))
    assert "row 1 (counted from 0): the target is missing" in refused(
        "train", "X.npy", "-o", "m", "--target", 1
    )
    np.save("y.npy", [1, 2, 3])
    assert "2 rows" in refused("import", "X.npy", "y.npy", "s")
    (tmp_path / "X.npy").write_bytes((tmp_path / "X.npy").read_bytes()[:-3])
    assert "cut short" in refused("import", "X.npy", "s", "--no-target")
    for name in ("t.parquet", "t.npz"):
        (tmp_path / name).write_bytes(b"PAR1 and nothing else")
        assert f"Cannot read {tmp_path / name}" in refused("import", name, "s", "--no-target")


def test_nothing_is_lost_in_a_conversion():
    pd.DataFrame({"a": [1, -999, 3], "g": 2**60 + np.arange(3), "y": 1}).to_parquet("t.parquet")
    dpoly("import", "t.parquet", "s", "--target", "y", "--group", "g", "--missing", -999, "--impute")
    np.testing.assert_array_equal(stored("s"), [[1], [np.nan], [3]])
    assert len(set(stored("s", "group"))) == 3
    for name, value in {"a": 300, "b": 60_000}.items():
        Path(name).mkdir()
        Image.fromarray(np.full((1, 1), value, "u2")).save(f"{name}/0.png")
    dpoly("import", "?/*.png", "images")
    assert (stored("images").tolist(), stored("images", "id").tolist()) == (
        [[1], [234]],
        ["a/0.png", "b/0.png"],
    )


def test_options_that_would_lose_data_or_do_nothing_are_refused():
    pd.DataFrame({"a": np.arange(9), "y": list("uvw") * 3}).to_csv("t.csv", index=False)
    assert "outside the other" in refused("import", "t.csv", "s", "--target", "y", "--test", "s/test")
    assert "replace the data" in refused("train", "t.csv", "-o", "t.csv", "--target", "y", "--overwrite")
    assert "dpoly import" in refused("inspect", "t.csv")
    dpoly("train", "t.csv", "-o", "m", "--target", "y", *QUICK)
    assert "is a feature of the model" in refused("evaluate", "m", "t.csv", "--target", "a")
    np.savez("t.npz", X=np.eye(2), y=[0, 1])
    assert "no column 'nosuch'" in refused("import", "t.npz", "s", "--drop", "nosuch")
    dpoly("import", "t.npz", "s", "--no-target")
    assert list(zarr.open_group("s")) == ["X"]


@pytest.mark.parametrize("name, dtype", [("y", "complex64"), ("group", "datetime64[D]"), ("weight", "U1")])
def test_arrays_that_no_fit_could_use_are_refused_at_import(name, dtype):
    np.savez("a.npz", **{"X": np.eye(3), "y": np.arange(3), name: np.arange(3).astype(dtype)})
    assert f"has the type {np.dtype(dtype)}. Convert it" in refused("import", "a.npz", "s")

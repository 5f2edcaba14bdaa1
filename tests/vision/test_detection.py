"""Tests `dpoly detect` on synthetic scenes, and its parts against scikit-image, `predict` and a worked example."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import dpoly, invoke, plain_store, random_network, refused
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from skimage.feature import hog as reference_hog
from test_pedestrians import draw_split

from dpoly import DpolyError, GECOClassifier, detect, load
from dpoly.vision import patches
from dpoly.vision.boxes import overlaps
from dpoly.vision.detector import Detector
from dpoly.vision.geometry import Geometry
from dpoly.vision.hog import hog
from dpoly.vision.matching import Matches
from dpoly.vision.pyramid import Level
from dpoly.vision.scenes import CORNERS

QUICK = ("--neurons", 3, "--alpha", 0.01, "--no-score")


def scene(*boxes, size=(220, 260), seed=5):
    """A grey image of blurred noise, with a white ellipse, which stands for an object, in each of the boxes."""
    noise = gaussian_filter(np.random.default_rng(seed).standard_normal(size), 3)
    image = Image.fromarray((128 + 250 * noise).clip(0, 255).astype("u1"))
    for box in boxes:
        ImageDraw.Draw(image).ellipse(box, fill=255)
    return image


def matched(found, *boxes):
    """Whether there is one detection close to each of these boxes, and no other detection."""
    close = overlaps(found[list(CORNERS)].to_numpy(), np.array(boxes, float)) > 0.65
    return len(found) == len(boxes) and close.any(axis=0).all()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with synthetic scenes (train/ and test/), their stores (out/), and a trained detector (m)."""
    folder = tmp_path_factory.mktemp("detector")
    for seed, split in enumerate(("train", "test")):
        draw_split(folder / split, seed)
    summary = dpoly("pedestrians", folder, folder / "out", "--examples", 600, "--mine", "--rounds", 1)
    assert summary["train"]["rows"] == 300 + summary["train"]["mined_rows"][0] > 300
    dpoly("train", folder / "out/train.zarr", "-o", folder / "m", *QUICK)
    return folder


@pytest.mark.parametrize("shape", [(16, 16), (88, 40), (17, 23), (203, 731)])
@pytest.mark.parametrize("content", ["scene", "noise", "nearly flat", "flat"])
def test_hog_equals_that_of_scikit_image(shape, content):
    rng = np.random.default_rng(0)
    pixels = {
        "scene": np.asarray(scene((5, 5, 30, 70), size=shape)),
        "noise": rng.integers(0, 256, shape, "u1"),
        "nearly flat": (rng.random(shape) < 0.01).astype("u1"),
        "flat": np.full(shape, 200, "u1"),
    }[content]
    np.testing.assert_allclose(hog(pixels).ravel(), reference_hog(pixels / 255, 9, (8, 8), (2, 2)), atol=1e-6)


@pytest.mark.parametrize("depth", [2, 3])
def test_whole_image_scores_are_those_of_predict(folder, depth, monkeypatch):
    monkeypatch.setattr("dpoly.vision.pyramid.BAND_WINDOWS", 1)
    model = load(folder / "m")
    network = random_network(np.random.default_rng(0), 1, 1440, 3, 2 * (depth == 3))
    model.model_ = replace(model.model_, function=replace(model.model_.function, network=network))
    detector, image = Detector.of(model.model_), scene((50, 60, 85, 160), size=(700, 150))
    level = Level.of(image, detector.geometry, 0.8)
    scores = detector.scorer.of_level(level)
    rows, columns = 2 * np.indices(scores.shape).reshape(2, -1)
    np.testing.assert_allclose(
        scores.ravel(), model.decision_function(level.features(rows, columns)), atol=2e-4
    )
    for own, rows, columns, scores in detector.windows(image):
        if len(scores):
            np.testing.assert_allclose(
                expit(scores), model.predict_proba(own.features(rows, columns))[:, 1], atol=1e-5
            )
    expected = np.concatenate([scores for *_, scores in detector.windows(image)])
    np.testing.assert_allclose(
        detect(model, image, threshold=0.01, suppress=False)["score"],
        expit(np.sort(expected)[::-1]),
        atol=1e-6,
    )
    # A window of a pyramid level has the same features as the training patch that is cut at the same position.
    image.save(folder / "one.png")
    place = np.array([9]), np.array([11])
    xmin, ymin, xmax, ymax = level.boxes(*place)[0]
    window = patches.Window(
        folder / "one.png", (xmin + xmax) / 2 - 20 / 0.8, (ymin + ymax) / 2 - 44 / 0.8, 0.8
    )
    np.testing.assert_allclose(level.features(*place), patches.features([window], in_context=True), atol=1e-5)


def test_boxes_at_any_size_at_the_edge_and_in_a_turned_photograph(folder, tmp_path):
    boxes = (0, 0, 38, 104), (150, 40, 214, 220)
    assert matched(detect(folder / "m", scene(*boxes)), *boxes)
    exif = Image.Exif()
    exif[0x0112] = 6
    scene(*boxes).rotate(90, expand=True).save(tmp_path / "phone.JPG", exif=exif, quality=95)
    assert matched(
        found := detect(load(folder / "m"), tmp_path / "phone.JPG", draw=tmp_path / "drawn"), *boxes
    )
    with Image.open(tmp_path / "drawn/phone.JPG") as picture:
        red, _, blue = picture.getpixel((found["xmin"].max() + 1, 150))
        assert picture.size == (260, 220) and red > blue + 100
    small = scene(box := (100, 100, 118, 150))
    assert (
        matched(detect(folder / "m", np.asarray(small), min_height=45), box)
        and detect(folder / "m", small).empty
    )


def test_small_and_unreadable_photographs_cost_no_other_its_boxes(folder, tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/more").mkdir(parents=True)
    scene((20, 30, 58, 134)).save("photos/more/=a.png")
    scene((5, 5, 30, 80), size=(87, 200)).save("photos/low.png")
    (tmp_path / "photos/_DSC1.HEIC").write_bytes(b"unknown")
    (tmp_path / "photos/cut.png").write_bytes((tmp_path / "photos/low.png").read_bytes()[:200])
    (tmp_path / "photos/notes.txt").write_text("no photograph")
    command = "detect", folder / "m", "photos", "gone.jpg", "--draw", "photos/drawn", "--overwrite"
    result = dpoly(*command, "-o", "there.parquet", "--scheduler", client.scheduler.address)
    assert result["photographs"] == 2 and result["unreadable"] == [
        "photos/_DSC1.HEIC",
        "photos/cut.png",
        "gone.jpg",
    ]
    assert "cut.png" in invoke(*command, "-o", "here.csv").stderr
    found = pd.read_csv("here.csv")
    assert list(found) == ["image", *CORNERS, "score"] and found["image"].tolist() == ["photos/more/=a.png"]
    pd.testing.assert_frame_equal(found, pd.read_parquet("there.parquet"))
    assert len(list((tmp_path / "photos/drawn").rglob("*.png"))) == 2
    for name in ("none.csv", "none.parquet", "none.zarr"):
        assert dpoly("detect", folder / "m", "photos/low.png", "-o", name)["detections"] == 0
    assert list(pd.read_csv("none.csv")) == list(found)
    assert "cut.png" in refused("detect", folder / "m", "photos/cut.png", "-o", "no.csv")
    assert "another folder" in refused(
        "detect", folder / "m", "photos", "-o", "no.csv", "--draw", "photos", "--overwrite"
    )


def test_true_boxes_give_scores(folder, tmp_path):
    options = "-o", tmp_path / "d.csv", "--overwrite", "--boxes", folder / "test/boxes.csv"
    result = dpoly("detect", folder / "m", folder / "test", *options)
    assert (result["true_boxes"], result["recall"], result["miss_rate"], result["average_precision"]) == (
        6,
        1,
        0,
        1,
    )
    assert dpoly("detect", folder / "m", folder / "test/people/1.png", *options)["true_boxes"] == 1
    assert "no box for any" in refused("detect", folder / "m", folder / "train/people", *options)


def test_boxes_are_picked_by_label_and_matched_by_loose_names(folder, tmp_path):
    lines = [
        "C:\\photos\\0.JPG,1,1,9,20,Person",
        "1,1,1,9,20,person",
        "2.png,1,1,9,20,car",
        "3.png,,,,,",
        "9.png,1,1,9,20,person",
    ]
    (file := tmp_path / "b.csv").write_text("\n".join(["image,xmin,ymin,xmax,ymax,class", *lines]))
    with pytest.warns(UserWarning, match="not found, such as '9.png'"):
        assert (
            detect(folder / "m", folder / "test/people", boxes=file, object_name="person").attrs["true_boxes"]
            == 2
        )
    with pytest.raises(DpolyError, match="no column label or class"):
        detect(folder / "m", folder / "test/people", boxes=folder / "test", object_name="car")


def test_the_miss_rate_and_the_precision_of_a_case_worked_by_hand():
    def box(x):
        return [x, 0, x + 41, 100]

    matches = Matches(Geometry())
    # The detections are a hit, a duplicate of that hit (a false alarm), a match of an ignored box, and a second hit.
    found = [
        [*box(0), 0.9],
        [*box(5), 0.8],
        [*box(300), 0.7],
        [*box(100), 0.6],
    ]
    matches.add(np.array(found), [box(0), [110, 0, 131, 100], box(500), box(600)], [box(300)])
    for _ in range(9):
        matches.add(np.empty((0, 5)), [])
    # The miss rate is averaged over nine false alarm rates. At the four rates below 0.1 per photograph, one of the four
    # true boxes is found. At the other five rates, two are found.
    assert matches.summary(0.75) == pytest.approx(
        {
            "true_boxes": 4,
            "miss_rate": (0.75**4 * 0.5**5) ** (1 / 9),
            "average_precision": (1 + 2 / 3) / 4,
            "recall": 0.25,
            "false_alarms": 1,
        }
    )


def test_the_window_can_be_set_for_another_object(tmp_path):
    for split in ("train", "test"):
        for kind in ("people", "backgrounds"):
            (tmp_path / split / kind).mkdir(parents=True)
        for i in range(4):
            scene(size=(120, 160), seed=i).save(tmp_path / split / f"backgrounds/{i}.png")
            scene(box := (10 * i, 30, 10 * i + 80, 70), size=(120, 160), seed=9 + i).save(
                tmp_path / split / f"people/{i}.png"
            )
            corners = "".join(f"<{name}>{value}</{name}>" for name, value in zip(CORNERS, box, strict=True))
            (tmp_path / split / f"{i}.xml").write_text(
                f"<annotation><filename>{i}.png</filename><object><name>dish</name><bndbox>{corners}</bndbox></object></annotation>"
            )
    options = "--object", "dish", "--window", "40x64", "--examples", 500, "--mine", "--rounds", 1
    assert dpoly("pedestrians", tmp_path, tmp_path / "a", *options)["features"] == 4 * 7 * 36
    dpoly("train", tmp_path / "a/train.zarr", "-o", tmp_path / "m", *QUICK)
    assert matched(detect(tmp_path / "m", scene(box := (60, 90, 180, 150)))[:1], box)
    assert (
        detect(tmp_path / "m", tmp_path / "test", boxes=tmp_path / "test", object_name="dish").attrs["recall"]
        == 1
    )
    assert "multiples of 8" in refused(
        "pedestrians", tmp_path, tmp_path / "b", "--object", "dish", "--window", "41x64"
    )


def test_a_model_without_a_window_must_be_of_the_papers_features(folder, tmp_path):
    store = zarr.open_group(folder / "out/train.zarr")
    X, y = store["X"][:], store["y"][:]
    dpoly("train", plain_store(tmp_path / "s", X, y), "-o", tmp_path / "m", *QUICK)
    assert matched(detect(tmp_path / "m", scene(box := (20, 30, 58, 134)), threshold=0.8), box)
    for other in (np.random.default_rng(0).random(X.shape), X[:, :72]):
        with pytest.raises(DpolyError, match="not trained on windows"):
            detect(GECOClassifier(0, alpha=0.1).fit(other, y), scene())
    with pytest.raises(DpolyError, match="logistic loss"):
        detect(GECOClassifier(0, alpha=0.1, loss="squared").fit(X, y), scene())

"""Tests `dpoly pedestrians` on synthetic scenes, in which a person is a bright upright ellipse on blurred noise."""

import shutil

import numpy as np
import pytest
import zarr
from helpers import dpoly, refused
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage.feature import hog

from dpoly.vision import patches
from dpoly.vision.scenes import Person, read_scenes


def draw_split(folder, seed):
    """Writes six photographs with one person each, six backgrounds and boxes.csv to the folder."""
    rng, lines = np.random.default_rng(seed), ["image,xmin,ymin,xmax,ymax"]
    for kind in ("people", "backgrounds"):
        (folder / kind).mkdir(parents=True)
        for i in range(6):
            image = Image.fromarray(
                (128 + 250 * gaussian_filter(rng.standard_normal((160, 130)), 3)).clip(0, 255).astype("u1")
            )
            if kind == "people":
                left, top = rng.integers(0, 50, 2)
                ImageDraw.Draw(image).ellipse((left, top, left + 35, top + 100), fill=255)
                lines.append(f"people/{i}.png,{left},{top},{left + 35},{top + 100}")
            image.save(folder / kind / f"{i}.png")
    (folder / "boxes.csv").write_text("\n".join(lines) + "\n")


@pytest.fixture
def scenes(tmp_path):
    for seed, split in enumerate(("train", "test")):
        draw_split(tmp_path / "scenes" / split, seed)
    return tmp_path / "scenes"


def test_from_photographs_to_a_test_error(scenes, tmp_path, client):
    dpoly("pedestrians", scenes, tmp_path / "out", "--examples", 400, "--scheduler", client.scheduler.address)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["test.zarr", "train.zarr"]
    train = zarr.open_group(tmp_path / "out/train.zarr")
    y, group = train["y"][:], train["group"][:]
    assert train["X"].shape == (200, 1440)
    assert y.sum() == 100
    assert set(group[y == 1]) == set(range(6))
    assert set(group[y == 0]) <= set(range(6, 12))
    dpoly("train", tmp_path / "out/train.zarr", "-o", tmp_path / "m", "--neurons", 2, "--alpha", 0.1)
    assert dpoly("evaluate", tmp_path / "m", tmp_path / "out/test.zarr")["accuracy"] > 0.95
    assert "--overwrite" in refused("pedestrians", scenes, tmp_path / "out")


def test_test_images_never_touch_the_training_store(scenes, tmp_path):
    dpoly("pedestrians", scenes, tmp_path / "a", "--examples", 200, "--mine", "--rounds", 1)
    shutil.rmtree(scenes / "test")
    draw_split(scenes / "test", seed=9)
    dpoly("pedestrians", scenes, tmp_path / "b", "--examples", 200, "--mine", "--rounds", 1)
    a, b = (
        {s: zarr.open_group(tmp_path / run / f"{s}.zarr")["X"][:] for s in ("train", "test")} for run in "ab"
    )
    np.testing.assert_array_equal(a["train"], b["train"])
    assert not np.array_equal(a["test"], b["test"])


def test_the_features_can_be_stored_as_bytes(scenes, tmp_path):
    for dtype in ("float32", "int8"):
        dpoly("pedestrians", scenes, tmp_path / dtype, "--examples", 80, "--dtype", dtype)
    exact, rounded = (zarr.open_group(tmp_path / dtype / "train.zarr") for dtype in ("float32", "int8"))
    scale, offset = rounded["grid"][:]
    assert rounded["X"].dtype == np.int8
    np.testing.assert_allclose(rounded["X"][:] * scale + offset, exact["X"][:], atol=1 / 500)


def test_a_patch_is_scikit_images_hog_and_the_scan_agrees_with_it(scenes):
    path = scenes / "train/backgrounds/0.png"
    pixels = np.asarray(Image.open(path), "f4") / 255
    found = patches.features(
        [patches.Window(path, 16, 8, 1.0), patches.Window(path, 16, 8, 1.0, mirrored=True)]
    )
    expected = [hog(patch, 9, (8, 8), (2, 2)) for patch in (pixels[8:96, 16:56], pixels[8:96, 55:15:-1])]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    weights = np.random.default_rng(0).standard_normal((10, 4, 36))
    # The outer blocks get no weight, because an isolated patch has no gradients across its edge, and a scan has them.
    weights[[0, -1]] = weights[:, [0, -1]] = 0
    scores = patches.scan(path, weights.ravel())
    windows = patches.sliding_windows(path, patches.sliding_grid(path), range(len(scores)))
    assert np.median(np.abs(scores - patches.features(windows) @ weights.ravel())) < 1e-3
    assert np.corrcoef(scores, patches.features(windows) @ weights.ravel())[0, 1] > 0.99


def test_people_are_centred_within_the_jitter():
    for window in patches.person_windows([Person("a", (100, 50, 140, 194))], 200, np.random.default_rng(0)):
        assert abs(window.zoom / 0.5 - 1) <= 0.08
        assert abs((120 - window.left) * window.zoom - 20) <= 3
        assert abs((122 - window.top) * window.zoom - 44) <= 3


def test_boxes_as_spreadsheets_and_labelling_tools_save_them(scenes):
    folder = scenes / "train"
    clean, rows = read_scenes(folder), (folder / "boxes.csv").read_text().splitlines()[1:]
    body = "\r\n\r\n".join(row.replace(",", ";").replace("/", "\\") + ",0" for row in reversed(rows))
    (folder / "boxes.csv").write_text(
        f"Our boxes\r\n Image ;XMIN;Y_min;xmax;ymax\r\n{body}\r\n;;;;", "utf-8-sig"
    )
    assert read_scenes(folder) == clean
    (folder / "boxes.csv").unlink()
    for person in clean.people:
        box = "".join(
            f"<{n}>{v}</{n}>" for n, v in zip(("xmin", "ymin", "xmax", "ymax"), person.box, strict=True)
        )
        objects = "".join(
            f"<object><name>{name}</name><bndbox>{box}</bndbox></object>" for name in ("Person", "dog")
        )
        (folder / f"{person.image.stem}.xml").write_text(
            f"<annotation><filename>{person.image.name}</filename>{objects}</annotation>"
        )
    assert read_scenes(folder) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("people/9.png,1,1,5,5", "no image"),
        ("people/0.png,1,1,5", "four numbers"),
        ("people/0.png,9,1,5,5", "xmin < xmax"),
    ],
)
def test_a_bad_box_is_located(scenes, tmp_path, line, message):
    with (scenes / "test/boxes.csv").open("a") as file:
        file.write(line)
    found = refused("pedestrians", scenes, tmp_path / "out")
    assert "line 8" in found
    assert message in found


def test_too_few_backgrounds_are_refused(scenes, tmp_path):
    assert "Lower --examples" in refused("pedestrians", scenes, tmp_path / "out")

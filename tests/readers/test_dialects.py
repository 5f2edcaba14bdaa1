"""Variants of the supported formats are read, and unsupported formats are refused with their name and a remedy."""

import numpy as np
import pandas as pd
import pytest
from helpers import imported, invoke, refused
from PIL import Image

from dpoly.vision.scenes import read_scenes

ARFF = "% about\n@RELATION t\n@attribute a numeric\n@attribute y {p,q}\n@data\n1,p\n2,q\n"


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("t.arff", ARFF, ["ARFF", "loadarff"]),
        ("t.csv", ARFF, ["ARFF", "loadarff"]),
        ("t.json", '[{"a": 1, "y": 0}, {"a": 2, "y": 1}]', ["one JSON document", "lines=True"]),
        ("t.json", '{"a":{"0":1,"1":2},"y":{"0":0,"1":1}}', ["one JSON document"]),
        ("t.txt", '{\n  "rows": []\n}', ["one JSON document"]),
        ("t.xls", "<html><table><tr><td>a</td></tr></table></html>", ["web page"]),
        ("t.db", "SQLite format 3\0", ["database"]),
        ("t.xlsx", "PK\3\4xl/", ["cannot be read as a workbook"]),
        ("t.feather", "FEA1\0\0\0\0", ["version 1 of Feather"]),
        ("t.txt", "1 |f height:1.5 length:2\n-1 |f height:0.5\n", ["Vowpal Wabbit"]),
        ("t.txt", "1,3 1:0.5 4:1\n2 2:1\n", ["multi-label", "--task multilabel"]),
        ("t.txt", "1 0:1:0.5 1:3:2\n0 0:2:1\n", ["libffm"]),
        ("t.txt", "0 |user u0 |item i0\n1 |user u1 |item i0\n", ["Vowpal Wabbit"]),
        ("t.txt", "0 age:3 height:1\n1 age:2 height:2\n", ["name:value"]),
        ("t.txt", "1:0.12 2:2 3:1.5\n2:1 3:4\n", ["no label"]),
        ("t.csv", "1 1:0.5 4:1\n0 2:1\n", ["--format libsvm"]),
    ],
)
def test_a_format_is_refused_by_its_name(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    message = refused("import", tmp_path / name, tmp_path / "s")
    assert all(word in message for word in words), message


@pytest.mark.parametrize("rows", [60, 600])
def test_free_text_and_vectors_as_text_are_named(tmp_path, rows):
    rng, words = np.random.default_rng(0), ["the", "film", "was", "slow", "but", "never", "dull", "at", "all"]
    reviews = [" ".join(rng.choice(words, 14)) for _ in range(rows)]
    for cells, name in ((reviews, "free text"), (rng.random((rows, 3)).tolist(), "vectors")):
        pd.DataFrame({"c": cells, "a": 1, "y": np.arange(rows) % 2}).to_csv(tmp_path / "t.csv", index=False)
        result = invoke("import", tmp_path / "t.csv", tmp_path / "s", "--target", "y", "--overwrite")
        assert name in result.stderr and result.exit_code == 1


@pytest.mark.parametrize(
    "text, weights",
    [
        ("1 3:2 1:0.5\n0 2:1\n", None),
        ("1:2.5 1:0.5 3:2\n0:1 2:1\n", [2.5, 1]),
    ],
)
def test_libsvm_dialects(tmp_path, text, weights):
    (tmp_path / "t.txt").write_text(text)
    found = imported(tmp_path, tmp_path / "t.txt")
    assert found[["x0", "x1", "x2", "y"]].to_numpy().tolist() == [[0.5, 0, 2, 1], [0, 1, 0, 0]]
    assert (found["weight"].tolist() if "weight" in found else None) == weights


def test_a_photograph_is_read_as_it_is_shown(tmp_path):
    upright, exif = np.arange(24, dtype=np.uint8).reshape(6, 4), Image.Exif()
    # This EXIF orientation tells a viewer to rotate the stored pixels 90° clockwise.
    exif[0x0112] = 6
    for name, pixels, options in (("a", upright, {}), ("b", np.rot90(upright), {"exif": exif})):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "images" / name / "0.png", **options)
    assert imported(tmp_path, tmp_path / "images").iloc[:, :24].to_numpy().tolist() == [list(range(24))] * 2


def test_difficult_and_truncated_people_are_no_examples(tmp_path):
    for folder in ("people", "backgrounds"):
        (tmp_path / folder).mkdir()
        Image.new("L", (90, 90)).save(tmp_path / folder / "a.png")
    marks = ["<difficult>0</difficult>", "<difficult>1</difficult>", "<truncated>1</truncated>"]
    box = "<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>40</xmax><ymax>80</ymax></bndbox>"
    objects = "".join(
        f"<object><name>person</name>{mark}{box.format(i)}</object>" for i, mark in enumerate(marks)
    )
    (tmp_path / "a.xml").write_text(f"<annotation><filename>a.png</filename>{objects}</annotation>")
    assert [person.box[0] for person in read_scenes(tmp_path).people] == [0]


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M", "%B %d, %Y %H:%M"])
def test_dates_as_people_write_them(tmp_path, form):
    table = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=150, freq="37h"), "y": [0, 1] * 75})
    table.to_csv(file := tmp_path / "t.csv", index=False)
    expected = imported(tmp_path, file, "--target", "y")
    table.to_csv(file, index=False, date_format=form)
    assert imported(tmp_path, file, "--target", "y").equals(expected)
    (tmp_path / "out.zarr").rename(like := tmp_path / "like.zarr")
    table[:3].to_csv(file, index=False, date_format=form)
    assert imported(tmp_path, file, "--like", like).equals(expected[:3])


def test_dates_that_show_no_order_need_the_option(tmp_path):
    (file := tmp_path / "t.csv").write_text("when,y\n01/02/2024,0\n03/04/2024,1\n")
    assert "--date-order" in refused("import", file, tmp_path / "s", "--target", "y", "--date", "when")
    found = imported(tmp_path, file, "--target", "y", "--date", "when", "--date-order", "month")
    assert found["when.month"].tolist() == [1, 3]


def test_spark_escapes_its_quotes_with_backslashes(tmp_path):
    (file := tmp_path / "part-00000-1f2e-c000.csv").write_text('c,y\n"say \\"hi, you\\"",0\nplain,1\n')
    assert list(imported(tmp_path, file, "--target", "y")) == ["c=plain", 'c=say "hi, you"', "y"]

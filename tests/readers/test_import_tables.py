"""Text tables as people and spreadsheets save them."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from helpers import dpoly, refused, stored
from hypothesis import given
from hypothesis import strategies as st

from dpoly import load
from dpoly.columns.number import parse_numbers
from dpoly.readers import delimited
from dpoly.store.opening import open_store

CLEAN = """age,income,city,member,label
34,52000.5,Zürich,true,yes
51,-1200.25,"São Paulo, SP",false,no
29,0.5,Zürich,true,no
"""
X = [[34, 52000.5, 0, 1, 1], [51, -1200.25, 1, 0, 0], [29, 0.5, 0, 1, 1]]
GERMAN = """age;income;city;member;label
34;52.000,5;Zürich;TRUE;yes
51;−1.200,25;São Paulo, SP;FALSE;no
29;0,5;Zürich;TRUE;no"""
BODY = CLEAN.partition("\n")[2]
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": GERMAN,
    "plain decimal commas": GERMAN.replace(".", "").replace("−", "-"),
    "tabs": CLEAN.replace(",", "\t").replace("\t SP", ", SP"),
    "padded": CLEAN.replace(",", " , ").replace(" ,  SP", ", SP"),
    "quoted": pd.DataFrame([line.split(";") for line in GERMAN.split("\n")]).to_csv(
        index=False, header=False, quoting=1
    ),
    "cased names": " AGE ,Income,City,MEMBER,  Label\n" + BODY,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Customers, spring\nExported by hand\n\n" + CLEAN,
    "padded title": "Customers,,,,\n,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "separator at the end": CLEAN.replace("\n", ",\n"),
    "empty first column": "," + CLEAN.replace("\n", "\n,"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "thousands": CLEAN.replace("52000.5", '"52,000.5"'),
}


def imported(tmp_path, content, *options, name="t.csv"):
    """Saves `content` as a file and imports it. Returns the stored features and targets as lists under X and y."""
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    dpoly("import", tmp_path / name, tmp_path / "s", "--overwrite", *options)
    rows = stored(tmp_path / "s")
    return {"X": rows.drop(columns="y").to_numpy().tolist(), "y": zarr.open(tmp_path / "s/y")[:].tolist()}


def refusal(tmp_path, content, *options):
    """The error message for importing `content` as a CSV file. The failed import must leave no store behind."""
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    message = refused("import", tmp_path / "t.csv", tmp_path / "refused", *options)
    assert not list(tmp_path.glob("refused*"))
    return message


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_one_store(tmp_path, name):
    assert imported(tmp_path, SAVED[name], "--target", "label") == {"X": X, "y": ["yes", "no", "no"]}
    names = [name.casefold() for name in open_store(tmp_path / "s").schema.labels()]
    assert names == ["age", "income", "city=zürich", "city=são paulo, sp", "member"]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_tables(tmp_path, suffix, module):
    packed = module.compress(CLEAN.encode())
    assert imported(tmp_path, packed, "--target", "-1", name=f"t.csv.{suffix}")["X"] == X
    (tmp_path / f"t.csv.{suffix}").write_bytes(packed[:-12])
    assert "cut short" in refused("import", tmp_path / f"t.csv.{suffix}", tmp_path / "cut", "--target", "-1")


def test_a_zip_of_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "made.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert imported(tmp_path, (tmp_path / "made.zip").read_bytes(), "--target", "4", name="t.zip")["X"] == X


@pytest.mark.parametrize(
    ("content", "cause", "remedy", "expected"),
    [
        ("a,y\né,1\n".encode("cp1252"), "line 2, is not utf-8", ["--encoding", "cp1252"], [[1]]),
        ("a\ty\n2\t1\n".encode("utf-16"), "not utf-8", ["--encoding", "utf-16"], [[2]]),
        ("1,2,u\n3,4,v\n", "looks like data", ["--no-header"], [[1, 2], [3, 4]]),
        ("400,410,y\n3,4,v\n", "looks like data", ["--header"], [[3, 4]]),
        ("a;y\n1,234;1\n", "decimals or thousands", ["--decimal", ","], [[1.234]]),
        ("a;y\n1.234;1\n", "decimals or thousands", ["--decimal", ","], [[1234]]),
        ('a,y\n"1,234",1\n', "decimals or thousands", ["--decimal", "."], [[1234]]),
        (",a,y\n0,5,1\n1,6,0\n", "Column 0 of", ["--drop", "0"], [[5], [6]]),
        (
            "a,y\n1,1\n\n2,0\n3+,1\n",
            "line 5, column 'a': '3+' is not a number",
            ["--text", "a"],
            np.eye(3).tolist(),
        ),
        ("a,b,y\n5 kg,1,1\n6 kg,2,0\n", "'5 kg' is not a number", ["--drop", "a"], [[1], [2]]),
        ("Sales,2024\na,y\n1,1\n2,0\n3,1\n", "'a' is not a number", ["--skip-lines", "1"], [[1], [2], [3]]),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, content, cause, remedy, expected):
    message = refusal(tmp_path, content, "--target", "-1")
    assert cause in message
    assert remedy[0] in message
    assert imported(tmp_path, content, "--target", "-1", *remedy)["X"] == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", [], "has no rows"),
        ("a,y\n", [], "has no rows"),
        ("a,b,y\n1,2,1\n1,1\n2,2,0\n", [], "line 3 has 2 values"),
        ("a,b,y\n1,2,1\n1,1,5,1\n2,2,0\n", [], "line 3 has 4 values"),
        ("b,y\nr1,2,1\nr2,2,0\n", [], "the header has 2 names"),
        ('a,y\n1,u\n2,"v\n3,u\n', [], "line 3: a quote opens"),
        ("a,y\n1,1\n2,\n", ["--impute"], "line 3, column 'y': the target is missing"),
        ("a,y\n1,1\ninf,0\n", ["--impute"], "line 3, column 'a': the value is infinite"),
        ("a,a,y\n1,2,1\n", [], "2 columns named 'a'"),
        ("a;y\n1,5;1\n2.5;1\n", [], "one decimal mark"),
        ("a,w,y\n1,-1,1\n", ["--weight", "w"], "line 2: the weight is negative"),
        ("a,b,,,y\n1,2,3,4,0\n3,4,5,6,1\n5,6,7,8,0", ["--header"], "Column 2 of"),
        ("a,y\n" + "".join(f"1,{i}.5\n1,-\n" for i in range(40)), [], "'-' is not a number"),
        ("a,y\n1kg,1\n2kg,0\n", [], "'1kg' is not a number"),
        ("a,b\n1,2\n", [], "no column 'y'. Its columns are 'a', 'b'"),
        ("a,y\n1,2\n", ["--index-base", 1], "--index-base does not apply to csv"),
        ("a,y\n1,2\n", ["--test-fraction", 0.5], "Name their store with --test"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, content, options, cause):
    assert cause in refusal(tmp_path, content, "--target", "y", *options)


@pytest.mark.parametrize(
    ("cells", "options", "gaps"),
    [
        (["1", "", "4"], [], {"a": 1}),
        (["1", "-999.0", "4"], ["--missing", -999], {"a": 1}),
        (["EU", "", "EU"], [], {"a": 1}),
        (["EU", "NA", "EU"], ["--missing", ""], None),
    ],
)
def test_a_gap_is_counted_by_an_import_and_needs_no_option(tmp_path, cells, options, gaps):
    (file := tmp_path / "t.csv").write_text(
        "a,y\n" + "".join(f"{cell},{i % 2}\n" for i, cell in enumerate(cells))
    )
    assert dpoly("import", file, tmp_path / "s", "--target", "y", *options)["gaps"] == gaps
    assert dpoly("train", tmp_path / "s", "-o", tmp_path / "m")["rows"] == 3


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("3 4", [3, 4]),
        ("3 4.5", [3, 4.5]),
        ("TRUE false", [True, False]),
        ("007 12", ["007", "12"]),
        ("1 x", ["1", "x"]),
    ],
)
def test_labels_keep_their_kind(tmp_path, column, expected):
    y = imported(tmp_path, "a,y\n" + "".join(f"1,{label}\n" for label in column.split()), "--target", "y")[
        "y"
    ]
    assert (y, type(y[1])) == (expected, type(expected[1]))


def test_aligned_columns_and_spellings(tmp_path):
    assert imported(tmp_path, " 1.5   2  0\n10.5  30  1\n", "--no-header", "--target", 2, name="t.data")[
        "X"
    ] == [[1.5, 2], [10.5, 30]]
    assert imported(tmp_path, "# a b y\n1 2 0\n3 4 1\n", "--target", "y")["X"] == [[1, 2], [3, 4]]
    (tmp_path / "t.csv").write_text("a,y\nRed,1\nred,0\nRed,1\n")
    dpoly("train", tmp_path / "t.csv", "-o", tmp_path / "m", "--target", "y")
    assert load(tmp_path / "m").model_.schema.labels() == ["a=Red"]


def test_blocks_never_split_a_row_and_errors_know_their_line(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "SAMPLE_BYTES", 500)
    monkeypatch.setattr(delimited, "PART_BYTES", 1000)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "a": rng.standard_normal(5000),
            "note": rng.choice(['two\nlines, "quoted"\nor three', "one"], 5000),
            "y": 1,
        }
    )
    text = frame.to_csv(index=False)
    expected = np.column_stack([frame["a"], frame["note"] == "one", frame["note"] != "one"])
    np.testing.assert_array_equal(imported(tmp_path, text, "--target", "y")["X"], expected)
    assert f"line {text.count(chr(10)) + 1}, column 'a'" in refusal(
        tmp_path, text + "oops,one,1\n", "--target", "y"
    )


@given(
    st.floats(-1e12, 1e12).map(lambda x: round(x, 4)),
    st.sampled_from(["", " ", "'", "other"]),
    st.sampled_from(".,"),
)
def test_any_written_number_is_read_back(number, grouping, decimal):
    grouping = {".": ",", ",": "."}[decimal] if grouping == "other" else grouping
    text = f"{number:_.4f}".replace(".", decimal).replace("_", grouping)
    assert parse_numbers(pa.array([text]), decimal) == [number]


def test_a_first_file_with_only_a_header_settles_nothing(tmp_path):
    (tmp_path / "empty.csv").write_text(CLEAN.partition("\n")[0])
    (tmp_path / "full.csv").write_text(CLEAN, encoding="utf-8")
    dpoly("import", tmp_path / "empty.csv", tmp_path / "full.csv", tmp_path / "s", "--target", "label")
    assert stored(tmp_path / "s").drop(columns="y").to_numpy().tolist() == X
    assert "no rows" in refused("import", tmp_path / "empty.csv", tmp_path / "none", "--target", "label")

"""Small files that would expand to a huge size. Each must be refused, with the limit named, before it uses
much memory.
"""

import io
import json
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import refused, two_classes
from PIL import Image

from dpoly import DpolyError, GECOClassifier, load


@contextmanager
def peak_memory_below(megabytes):
    """Asserts that the block's peak of traced memory stays below `megabytes`."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def npy_header(shape):
    """The header of an .npy file that declares a float64 array of this shape, without the data."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return header.getvalue()


@pytest.mark.parametrize(
    ("fault", "limit"),
    [
        ("inflates", "limit is 200 MB"),
        ("values", "claims 1,000,000,000,000 values"),
        ("width", "limit is 134,"),
    ],
)
def test_a_model_file(tmp_path, fault, limit):
    GECOClassifier(0, alpha=1).fit(*two_classes(50)).save(tmp_path / "sound")
    with zipfile.ZipFile(tmp_path / "sound") as sound:
        members = {name: sound.read(name) for name in sound.namelist()}
    if fault == "width":
        document = json.loads(members["dpoly.json"])
        document["schema"]["width"] = 10**12
        members["dpoly.json"] = json.dumps(document)
    else:
        members["0.npy"] = npy_header((10**12,)) if fault == "values" else npy_header((2**25,)) + bytes(2**28)
    with zipfile.ZipFile(tmp_path / "m", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with peak_memory_below(20), pytest.raises(DpolyError, match=limit):
        load(tmp_path / "m")


def test_a_first_line_without_end(tmp_path):
    with (tmp_path / "table.txt").open("wb") as file:
        file.write(b"1," * 10**7)
        file.truncate(500_000_000)
    with peak_memory_below(1000):
        assert "longer than 256 MB" in refused(
            "import", tmp_path / "table.txt", tmp_path / "s", "--target", 0
        )


def test_an_image(tmp_path):
    for label in "ab":
        (tmp_path / "images" / label).mkdir(parents=True)
        Image.new("1", (20_000, 20_000) if label == "b" else (64, 64)).save(
            tmp_path / "images" / label / "1.png"
        )
    with peak_memory_below(200):
        message = refused("import", tmp_path / "images", tmp_path / "s")
    assert "b/1.png" in message and "limit" in message

"""Files that dpoly wrote in each format version, from a made-up table. They are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import dpoly

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda p: p.name
)


@pytest.mark.parametrize("kind", ["polynomial", "vanishing"])
@pytest.mark.parametrize("data", ["store.zip", "table.csv"])
def test_models_and_stores_give_what_they_gave(tmp_path, folder, kind, data):
    dpoly("predict", folder / f"{kind}.model", folder / data, "-o", tmp_path / "p.csv", "--probabilities")
    expected = pd.read_csv(folder / "expected.csv")[kind]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["probability_same"], expected, atol=1e-8)


def test_a_checkpoint_resumes(tmp_path, folder):
    shutil.copy(folder / "checkpoint", tmp_path / "checkpoint.dpoly")
    command = ["train", folder / "store.zip", "-o", tmp_path / "m", "--neurons", 2, "--checkpoint", tmp_path]
    assert dpoly(*command)["resumed_at_step"] == 3
    assert dpoly("evaluate", tmp_path / "m", folder / "table.csv")["accuracy"] > 0.85

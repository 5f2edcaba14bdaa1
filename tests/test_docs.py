"""The manual's examples, run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from processes import Processes

from dpoly.vision.scenes import read_scenes

ROOT = Path(__file__).parents[1]


def run_commands(page, folder):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL))
    with Processes(folder) as processes:
        shell = processes.start("sh", "-ec", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, errors = shell.communicate()
    assert shell.returncode == 0, errors
    return printed


def test_the_page_on_clicks_works_as_written(tmp_path):
    printed = run_commands("clicks", tmp_path)
    assert float(re.search(r"(?m)^auc +(\S+)", printed)[1]) > 0.8
    assert "array([[0." in printed


def test_the_page_on_embeddings_works_as_written(tmp_path):
    printed = run_commands("embeddings", tmp_path)
    assert float(re.search(r"(?m)^accuracy +(\S+)", printed)[1]) > 0.95
    assert "array(['sport']" in printed


def test_the_page_on_detection_works_as_written(tmp_path):
    printed = run_commands("detection", tmp_path)
    assert float(re.findall(r"average_precision +(\S+)", printed)[-1]) > 0.9
    assert len(pd.read_csv(tmp_path / "found.csv")) == 12 and (tmp_path / "drawn/people/0.png").exists()


def test_the_tutorial_works_as_written(tmp_path):
    printed = run_commands("tutorial", tmp_path)
    assert float(re.search(r"(?m)^accuracy +(\S+)", printed)[1]) > 0.9
    assert re.search(r"first .*\n +load +celsius", printed)
    found = pd.read_csv(tmp_path / "predictions.csv")
    assert list(found) == ["serial", "prediction", "probability_no", "probability_yes"]
    assert found["serial"].tolist() == [f"M{i}" for i in range(2000, 2005)]
    assert list(pd.read_csv(tmp_path / "reasons.csv")) == ["serial", "site", "load", "celsius", "baseline"]
    assert (tmp_path / "report.html").exists() and (tmp_path / "machines.onnx").exists()


def test_the_page_on_production_works_as_written(tmp_path, monkeypatch):
    printed, page = run_commands("production", tmp_path), (ROOT / "docs/production.md").read_text("utf-8")
    assert re.search(r"```text\n(.*?)```", page, re.DOTALL)[1] in printed
    assert (
        float(re.findall(r"(?m)^r2 +(\S+)", printed)[-1]) > 0.5 and (tmp_path / "july-alone.dpoly").exists()
    )
    assert list(pd.read_csv(tmp_path / "july-prices.csv")) == ["prediction", "lower", "upper"]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    logged = names["mlflow"].get_run(names["run"].info.run_id).data
    assert (
        logged.params["time"] == "arrival_date"
        and {"validation_loss", "r2", "coverage"} <= logged.metrics.keys()
    )
    assert (names["restored"].predict(names["later"]) == names["model"].predict(names["later"])).all()


@pytest.mark.parametrize("page", ["estimators", "tables", "layers", "export", "vca"])
def test_a_pages_example_runs(tmp_path, monkeypatch, automatic_layers, page):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert {"model", "network"} & names.keys()


def test_the_inria_recipe_on_a_mock_of_the_archive(tmp_path):
    box = 'Bounding box for object 1 "PASperson" (Xmin, Ymin) - (Xmax, Ymax) : (26, 10) - (51, 70)'
    for split in ("Train", "Test"):
        for name, text in {"pos/a.png": "", "neg/b.png": "", "annotations/a.txt": box}.items():
            (file := tmp_path / "archive" / split / name).parent.mkdir(parents=True)
            file.write_text(text)
    subprocess.run(
        [sys.executable, ROOT / "datasets/inria_person.py", tmp_path / "archive", tmp_path / "s"], check=True
    )
    assert [person.box for person in read_scenes(tmp_path / "s/test").people] == [(26, 10, 51, 70)]

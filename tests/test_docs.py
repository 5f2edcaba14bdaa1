"""The manual's examples, run as they are written. CONTRIBUTING.md says which blocks are run."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from databases import in_duckdb
from processes import Processes

from dpoly import DpolyError, __version__, load
from dpoly.cli import main
from dpoly.losses import LOSSES
from dpoly.vision.scenes import read_scenes

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT / "docs").with_suffix("").as_posix(): path.read_text("utf-8")
    for path in sorted(ROOT.glob("docs/**/*.md"))
}
# These pages have tests of their own, which check their results.
CHECKED_GUIDES = "first-model clicks embeddings detection dated-tables retraining rating clusters extending"
CHECKED = {"reference/rating-tables", *(f"guides/{name}" for name in CHECKED_GUIDES.split())}

pytestmark = pytest.mark.usefixtures("automatic_layers")


def blocks(text, *languages):
    """The language, the file name in the title if there is one, and the code of each fenced block."""
    found = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text, re.DOTALL | re.MULTILINE)
    return [block for block in found if block[0] in languages]


def words_of_lines(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines() if line]


class Reader:
    """Follows pages in the current folder, and keeps what they print and the names that they define."""

    def __init__(self):
        self.printed, self.names = "", {}

    def follow(self, page, in_a_shell=False):
        """Without `in_a_shell`, dpoly's commands run in this process, which saves the time of starting Python."""
        for language, file, code in blocks(PAGES[page], "sh", "python"):
            if file:
                Path(file).write_text(code, "utf-8")
            elif language == "python":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(code, self.names)
                self.printed += output.getvalue()
            elif in_a_shell:
                with Processes(Path.cwd()) as processes:
                    shell = processes.start("sh", "-ec", code, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
                    printed, errors = shell.communicate()
                assert shell.returncode == 0, errors
                self.printed += printed
            else:
                for program, *arguments in words_of_lines(code):
                    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
                    assert program == "dpoly" and result.exit_code == 0, result.output
                    self.printed += result.stdout

    def scores(self, name):
        return [float(score) for score in re.findall(rf"(?m)^{name} +(\S+)", self.printed)]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader()


def test_the_first_guide_works_as_written(reader):
    reader.follow("guides/first-model")
    assert reader.scores("accuracy")[0] > 0.9
    assert re.search(r"first .*\n +load +celsius", reader.printed)
    found = pd.read_csv("predictions.csv")
    assert list(found) == ["serial", "prediction", "probability_no", "probability_yes"]
    assert found["serial"].tolist() == [f"M{i}" for i in range(2000, 2005)]
    assert list(pd.read_csv("reasons.csv")) == ["serial", "site", "load", "celsius", "baseline"]
    assert Path("report.html").exists() and Path("machines.onnx").exists()
    assert list(reader.names["labels"]) == ["yes", "no"]


def test_the_guide_to_clicks_works_as_written(reader):
    reader.follow("guides/clicks")
    assert reader.scores("auc")[0] > 0.8
    assert "array([[0." in reader.printed


def test_the_guide_to_embeddings_works_as_written(reader):
    reader.follow("guides/embeddings")
    assert reader.scores("accuracy")[0] > 0.95
    assert "array(['sport']" in reader.printed


def test_the_guide_to_detection_works_as_written(reader):
    reader.follow("guides/detection")
    assert float(re.findall(r"average_precision +(\S+)", reader.printed)[-1]) > 0.9
    assert len(pd.read_csv("found.csv")) == 12 and Path("drawn/people/0.png").exists()


def test_the_guides_to_dated_tables_and_retraining_work_as_written(reader):
    reader.follow("guides/dated-tables")
    assert list(pd.read_csv("july-prices.csv")) == ["prediction", "lower", "upper"]
    reader.follow("guides/retraining")
    assert blocks(PAGES["guides/retraining"], "text")[0][2] in reader.printed
    assert reader.scores("r2")[-1] > 0.5 and Path("july-alone.dpoly").exists()
    names = reader.names
    logged = names["mlflow"].get_run(names["run"].info.run_id).data
    assert logged.params["time"] == "arrival_date"
    assert {"validation_loss", "r2", "coverage"} <= logged.metrics.keys()
    assert (names["restored"].predict(names["later"]) == names["model"].predict(names["later"])).all()


def test_the_guide_to_rating_tables_works_as_written(reader):
    reader.follow("guides/rating")
    reader.follow("reference/rating-tables")
    assert re.search(
        r"increasing +BonusMalus\n +bands +DrivAge, VehAge\n +pairs +VehAge × VehBrand", reader.printed
    )
    test, rates = pd.read_csv("test.csv"), pd.read_csv("rates.csv")
    pd.testing.assert_frame_equal(
        in_duckdb(test, "policies", Path("tariff.sql").read_text()), rates, rtol=1e-6
    )
    by_table = reader.names["raw_prediction"](pd.read_csv("tariff.csv"), test)
    np.testing.assert_allclose(np.exp(by_table), rates["prediction"], 1e-6)
    assert np.corrcoef(rates["prediction"], reader.names["rate"][:500])[0, 1] > 0.9


def test_the_guide_to_clusters_works_in_a_shell(reader):
    reader.follow("guides/clusters", in_a_shell=True)
    assert load("wine.dpoly").validation_["accuracy"] > 0.9


def test_the_guide_to_adding_a_loss_works_as_written(reader, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(LOSSES, "regress", dict(LOSSES["regress"]))
    reader.follow("guides/extending")
    assert reader.names["model"].loss == "pseudo_huber"
    reader.names["model"].save("model.dpoly")
    del LOSSES["regress"]["pseudo_huber"]
    with pytest.raises(DpolyError, match="'pseudo_huber', which is not registered in this process"):
        load("model.dpoly").predict(reader.names["X"])


@pytest.mark.parametrize("page", [p for p in PAGES if p not in CHECKED and blocks(PAGES[p], "sh", "python")])
def test_a_pages_example_runs(reader, page):
    reader.follow(page)
    assert {"model", "network", "document"} & reader.names.keys()


def test_every_command_in_a_template_has_valid_options():
    texts = [
        *PAGES.values(),
        *((ROOT / name).read_text("utf-8") for name in ("README.md", "CONTRIBUTING.md")),
    ]
    lines = [words for text in texts for *_, code in blocks(text, "bash") for words in words_of_lines(code)]
    commands = [words[1:] for words in lines if words[:1] == ["dpoly"] and "--help" not in words]
    assert len(commands) > 30
    for name, *arguments in commands:
        command = main.commands[name]
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_the_changelog_has_a_section_for_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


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

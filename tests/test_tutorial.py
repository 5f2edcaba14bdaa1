"""The tutorial's commands, as a shell runs them."""

import re
import subprocess
from pathlib import Path

import pandas as pd
from processes import Processes

TUTORIAL = Path(__file__).parents[1] / "docs/tutorial.md"


def test_the_tutorial_works_as_written(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    with Processes(tmp_path) as processes:
        shell = processes.start("sh", "-ec", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, errors = shell.communicate()
    assert shell.returncode == 0, errors
    assert float(re.search(r"accuracy +(\S+)", printed)[1]) > 0.9
    assert re.search(r"first .*\n +load +celsius", printed)
    found = pd.read_csv(tmp_path / "predictions.csv")
    assert list(found) == ["serial", "prediction", "probability_no", "probability_yes"]
    assert found["serial"].tolist() == [f"M{i}" for i in range(2000, 2005)]
    assert (tmp_path / "report.html").exists() and (tmp_path / "machines.onnx").exists()

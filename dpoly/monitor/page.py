"""The one page behind the dashboard and the report, and the JSON that it draws."""

import itertools
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

PHASES = {"loaded": "load", "whitened": "whiten", "search": "choose alpha", "fit": "fit", "done": "fit"}


def run_figures(run: dict[str, Any]) -> dict[str, Any]:
    """A run (name, status, settings, records), with the seconds that each phase took."""
    phases: dict[str, float] = {}
    records: Sequence[dict[str, Any]] = run["records"]
    for before, record in itertools.pairwise([{"seconds": 0.0}, *records]):
        name = PHASES[record["phase"]]
        phases[name] = phases.get(name, 0.0) + record["seconds"] - before["seconds"]
    return {**run, "phase_seconds": phases}


def render(run: dict[str, Any] | None = None) -> str:
    """The page: of one finished run, or else the live one, which fetches its runs."""
    assets = files("dpoly.monitor")
    data = json.dumps(run and run_figures(run)).replace("<", "\\u003c")  # so that no text can end the script
    script = "".join(assets.joinpath(name).read_text("utf-8") for name in ("effects.js", "page.js"))
    html = assets.joinpath("page.html").read_text("utf-8").replace("/*SCRIPT*/", script)
    return html.replace("/*DATA*/", data)

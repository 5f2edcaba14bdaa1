"""Builds the HTML page of the dashboard and of the report, with its CSS, scripts and chart library inlined."""

import base64
import json
import re
from importlib.resources import files
from typing import Any

_LIBRARIES = ("d3.min.js", "plot.umd.min.js")


def render(run: dict[str, Any] | None = None) -> str:
    """The HTML of the report of a finished `run`, or if `run` is None, of the live page that polls for runs."""
    web = files("dpoly.monitor") / "web"
    modules = {
        f"dpoly/{file.name}": f"data:text/javascript;base64,{base64.b64encode(file.read_bytes()).decode()}"
        for file in sorted(web.iterdir(), key=lambda file: file.name)
        if file.name.endswith(".js")
    }
    libraries = [f"/*\n{(web / 'vendor' / 'LICENSE').read_text('utf-8')}*/"]
    libraries += [(web / "vendor" / name).read_text("utf-8") for name in _LIBRARIES]
    parts = {
        "STYLE": (web / "page.css").read_text("utf-8"),
        "LIBRARIES": "\n".join(libraries),
        "MODULES": json.dumps({"imports": modules}),
        # Every "<" is escaped, so that no text in the data can close the <script> element that holds it.
        "DATA": json.dumps(run, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"/\*([A-Z]+)\*/", lambda found: parts[found[1]], (web / "page.html").read_text("utf-8"))

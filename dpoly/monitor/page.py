"""The one page behind the dashboard and the report, with its style, its scripts and its chart library inside it."""

import base64
import json
import re
from importlib.resources import files
from typing import Any

_LIBRARIES = ("d3.min.js", "plot.umd.min.js")


def render(run: dict[str, Any] | None = None) -> str:
    """The report of one finished run, or else the live page, which fetches its runs."""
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
        # With no < in it, no text can end the script.
        "DATA": json.dumps(run, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"/\*([A-Z]+)\*/", lambda found: parts[found[1]], (web / "page.html").read_text("utf-8"))

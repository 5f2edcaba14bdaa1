"""The public surface as JSON: names, signatures, attributes, flags, and the keys that commands print.

`python tests/support/surface.py > tests/released/N/surface.json` records it for a new release.
"""

import inspect
import json
import tempfile
from pathlib import Path

import helpers
import numpy as np
import pandas as pd

import dpoly
from dpoly.cli import main

ESTIMATORS = ("GECOClassifier", "GECORegressor", "VCA", "VCAClassifier")


def signature(function):
    """Each parameter's default, and its position unless it is keyword-only."""
    return {
        name: {
            "position": position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else None,
            "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
        }
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    }


def members(value):
    """The signature of each public method that dpoly defines, and the name of each other attribute."""
    found = {name: getattr(value, name, None) for name in dir(value) if not name.startswith("_")}
    return {
        name: signature(member) if inspect.ismethod(member) and "dpoly" in member.__module__ else {}
        for name, member in found.items()
        if not name.startswith("set_") or name == "set_params"
    }


def python_surface():
    """The package's exports, and the signatures and attributes of its estimators after a fit."""
    X, y = helpers.two_classes(30, 3)
    X = pd.DataFrame(X).add_prefix("c")
    fitted = {name: getattr(dpoly, name)().fit(X, y) for name in ESTIMATORS}
    return {
        "signatures": {
            name: signature(getattr(dpoly, name)) for name in (*ESTIMATORS, "load", "from_sigmoid")
        },
        "exports": dict.fromkeys(dir(dpoly), {}),
        "members": {name: members(estimator) for name, estimator in fitted.items()},
        "layered": members(fitted["GECORegressor"].to_layered()),
        "history": keys(fitted["GECOClassifier"].history_),
    }


def command_line_surface():
    """For each flag of each command: whether it takes no value, one or several, and its allowed choices."""
    return {
        name: {
            flag: {
                "kind": "switch"
                if getattr(option, "is_flag", False)
                else "values"
                if option.multiple
                else "value",
                "choices": dict.fromkeys(getattr(option.type, "choices", ()), {}),
            }
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name, command in main.commands.items()
    }


def keys(value):
    """The nested keys of a JSON value, without its values. A list is represented by the keys of its first item."""
    if isinstance(value, list) and value:
        return keys(value[0])
    return {key: keys(item) for key, item in value.items()} if isinstance(value, dict) else {}


def json_surface(folder):
    """Runs each command on small data in `folder`, and returns the keys of the JSON that each prints."""
    X, y = helpers.quadratic(30, 3)
    table, store, model, vca = (folder / name for name in ("t.csv", "s.zarr", "m", "v"))
    pd.DataFrame(X).add_prefix("c").assign(y=np.where(y > 0, "yes", "no")).to_csv(table, index=False)
    amounts = helpers.plain_store(folder / "amounts.zarr", X, y)
    commands = {
        "import": ["import", table, store, "--target", "y", "--test", folder / "test.zarr"],
        "inspect classes": ["inspect", store, "--verify"],
        "inspect amounts": ["inspect", amounts],
        "train": ["train", store, "-o", model, "--alpha", 0.01],
        "train amounts": ["train", amounts, "-o", folder / "r", "--alpha", 0.01],
        "inspect model": ["inspect", model, "--verify"],
        "evaluate classes": ["evaluate", model, store],
        "evaluate amounts": ["evaluate", folder / "r", amounts],
        "predict": ["predict", model, table, "-o", folder / "p.csv"],
        "export": ["export", model, "-o", folder / "m.onnx"],
        "vca classes": ["vca", store, "-o", vca],
        "inspect vca classes": ["inspect", vca],
        "vca": ["vca", amounts, "-o", folder / "w", "--task", "transform"],
        "inspect vca": ["inspect", folder / "w"],
        "evaluate vca": ["evaluate", folder / "w", amounts],
    }
    return {name: keys(helpers.dpoly(*command)) for name, command in commands.items()}


def surface():
    with tempfile.TemporaryDirectory() as folder:
        return {
            "python": python_surface(),
            "flags": command_line_surface(),
            "json": json_surface(Path(folder)),
        }


if __name__ == "__main__":
    print(json.dumps(surface(), sort_keys=True))

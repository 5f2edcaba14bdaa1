"""Converts stores, models, checkpoints and pickles of formats 1 and 2 to the current format.

No other module knows the earlier formats. They stored encoded features where the current format stores a
column's values: a category as one-hot columns, and a date as five derived features.
"""

from dataclasses import is_dataclass
from typing import Any

import numpy as np
import scipy.sparse

FORMAT = 3  # This is the format that stores, models and checkpoints are written in.
# These are the default markers of a missing value for hashed and pooled columns of the earlier formats.
_MISSING = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"]
Json = dict[str, Any]


def schema(saved: Json, version: int) -> Json:
    """Convert a saved schema of format `version` to the current format."""
    if version == FORMAT or not saved["columns"]:
        return saved
    return saved | {"columns": [_column(column, saved["reading"]) for column in saved["columns"]]}


def _column(old: Json, reading: Json) -> Json:
    """Convert one column's definition from format 1 or 2. `reading` holds the schema's import settings."""
    case, new = (
        reading.get("letter_case"),
        {"name": old["name"], "missing": list(reading.get("missing") or ()) or None},
    )
    if old.get("date"):
        return new | {"kind": "date", "order": reading.get("date_order")}
    if old.get("size"):
        return new | {"kind": "vector", "size": old["size"], "sparse": old.get("sparse", False)}
    if (categories := old["categories"]) is None:
        return new | {"kind": "number"}
    if old.get("buckets"):
        new |= {"kind": "hashed", "buckets": old["buckets"], "lower_case": case == "merge"}
    else:
        keep_case = case != "merge" if old.get("pooled") else case == "keep"
        keep_case |= len(set(map(str.lower, categories))) < len(categories)
        new |= {"kind": "category", "categories": list(categories), "keep_case": keep_case}
    if old.get("buckets") or old.get("pooled"):
        new |= {"missing": new["missing"] or _MISSING, "pooled": old.get("pooled", False)}
    if not old.get("separator"):
        return new
    return {
        "kind": "tags",
        "name": old["name"],
        "pooled": new["pooled"],
        "tag": new,
        "separator": old["separator"],
    }


def _width(old: Json) -> int:
    """Return the number of features that a column of format 1 or 2 occupies."""
    if old["categories"] is None:
        return 5 if old.get("date") else old.get("size") or 1
    return old.get("buckets") or len(old["categories"]) + old.get("pooled", False)


def stored_layout(saved: Json, version: int) -> list[tuple[str, int, Any]] | None:
    """Describe the columns of an old store for `stored_values`, or return None if its rows need no conversion.

    Each column is described by (how it is encoded, its number of features, the fill for its missing values or
    None).
    """

    def held(old: Json) -> str:
        if old.get("separator"):
            return "tags" if old.get("pooled") else "hashed tags"
        return "date" if old.get("date") else "numbers" if old["categories"] is None else "one-hot"

    if version == FORMAT:
        return None
    layout = [(held(old), _width(old), old.get("fill")) for old in saved["columns"] or ()]
    return layout if any(kind != "numbers" for kind, *_ in layout) else None


def stored_values(layout: list[tuple[str, int, Any]], X: Any) -> list[Any]:
    """Decode the features `X` of an old store into a list with the values of each column."""
    X, parts, start = X.tocsc() if scipy.sparse.issparse(X) else X, [], 0
    for kind, width, fill in layout:
        part, start = X[:, start : start + width], start + width
        if kind == "one-hot":
            ranks = np.rint(part @ np.arange(1.0, width + 1))
            part = np.where(ranks > 0, ranks - 1, np.nan)[:, None]
        elif kind == "date":
            trend, *_, hour = (part.toarray() if scipy.sparse.issparse(part) else part).astype(np.float64).T
            part = np.column_stack([np.rint(trend - hour / 24), np.round(3600 * hour, 6)])
            part[np.isclose(trend, fill[0], 1e-7, 0) & np.isclose(hour, fill[4], 1e-6, 0) if fill else []] = (
                np.nan
            )
        elif kind == "hashed tags":
            part = scipy.sparse.hstack(
                [scipy.sparse.csr_array(part), scipy.sparse.csr_array((X.shape[0], 1))]
            )
        parts.append(part)
    return parts


def model(saved: Json, version: int) -> Json:
    """Convert a saved model of format `version` to the current format."""
    if version == FORMAT:
        return saved
    function, columns, curves = saved["function"], saved["schema"]["columns"], None
    if saved["function_kind"] == "curves":
        inputs = function["curves"]["inputs"]
        function = function["polynomial"]
        curves = [{key: value for key, value in each.items() if key != "start"} for each in inputs]
    numeric = [old for old in columns or () if old["categories"] is None]
    is_number = (
        np.repeat([old["categories"] is None for old in columns], list(map(_width, columns)))
        if columns
        else ...
    )
    fills: Any
    if numeric and all(old.get("fill") is not None for old in numeric):
        fills = np.concatenate([np.ravel(old["fill"]) for old in numeric])
    else:
        fills = None if curves else function["center"][is_number]
    ranges = None if saved.get("ranges") is None else saved["ranges"][:, is_number]
    if curves:
        ranges = np.reshape(
            [each["knots"][[0, -1]] for each in curves if each["knots"] is not None], (-1, 2)
        ).T
    result = saved["result"]
    if function.get("linear"):
        function = function | {"linear": _polynomial(function["linear"])}
    elif "network" in function:
        function = _polynomial(function)
        result = {"cube_alpha": result["alpha"] if saved["parameters"]["depth"] == 3 else None, **result}
    return saved | {
        "function_kind": "polynomial" if curves else saved["function_kind"],
        "function": function,
        "schema": schema(saved["schema"], version),
        "parameters": {"curves": False, **saved["parameters"]},
        "result": result,
        **{"curves": curves, "fills": fills, "limits": None, "ranges": ranges, "floor": None},
    }


def _polynomial(saved: Json) -> Json:
    return {key: value for key, value in saved.items() if key != "sensitivity"}


def pickled_model(old: Any) -> Json:
    """Convert the model object from a pickle of format 1 to a saved model of the current format.

    Such a pickle refers to the model's classes by module and name, so those classes must not be moved or
    renamed.
    """

    def plain(value: Any) -> Any:
        if is_dataclass(value):
            return {key: plain(item) for key, item in vars(value).items()}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return model(plain(old) | {"function_kind": type(old.function).__name__.lower()}, 1)


def checkpoint(saved: Json, version: int) -> Json:
    """Convert a saved checkpoint of format `version` to the current form.

    A checkpoint without the key "layers" predates product layers. Of its search for the penalty it holds only
    the first network, without a validation score.
    """
    if "layers" in saved:
        return saved
    state = dict((saved := _checkpoint(saved, version))["state"])
    network = state.pop("validated", None)
    searched = network and state["chosen"] | {"networks": [network], "validation": None}
    return saved | {"state": state | {"searched": searched}, "layers": None}


def _checkpoint(saved: Json, version: int) -> Json:
    """Convert a checkpoint of format 1 or 2 to format 3.

    The data's checksum, "rows", becomes None if the current code could not reproduce it. Format 1 does not
    record the stage of the training plan, so "stage" becomes None.
    """
    if version == FORMAT:
        return saved
    if version == 2:
        checksum = None if stored_layout(saved["model"]["schema"], 2) else saved["rows"]
        return saved | {"model": model(saved["model"], 2), "rows": checksum}
    state = saved["state"]
    searching = state["phase"] == "search"
    best = searching and state["chosen"] or {**state, "networks": [state["network"]]}
    has_cubes = any(len(network["outputs"]) > network["n_squares"] for network in best["networks"])
    cubes = best["alpha"] if has_cubes or not searching and saved["parameters"]["depth"] == 3 else None
    penalty = {"linear": best["ridge"], "squares": best["alpha"], "cubes": cubes, "frequency_power": 0.5}
    trial = {
        "penalty": penalty,
        "networks": best["networks"],
        "rows": state["rows"],
        "progress": {},
        "validation": None,
    }
    state = {"chosen": trial, "latest": trial, "phase": state["phase"], "step": state["step"], "stage": None}
    parameters = {"curves": False, **saved["parameters"]}
    return saved | {
        "state": state,
        "parameters": parameters,
        "model": None,
        "rows": None,
    }

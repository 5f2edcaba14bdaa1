"""Stores, models, checkpoints and pickles of formats 1 and 2, as those of today. No other module knows of them.

Those formats kept features in place of values: a category as one-hot columns, and a date as its five parts.
"""

from dataclasses import is_dataclass
from typing import Any

import numpy as np
import scipy.sparse

FORMAT = 3  # This is the format that stores, models and checkpoints are written in.
_MISSING = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"]
Json = dict[str, Any]


def schema(saved: Json, version: int) -> Json:
    if version == FORMAT or not saved["columns"]:
        return saved
    return saved | {"columns": [_column(column, saved["reading"]) for column in saved["columns"]]}


def _column(old: Json, reading: Json) -> Json:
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
    if old["categories"] is None:
        return 5 if old.get("date") else old.get("size") or 1
    return old.get("buckets") or len(old["categories"]) + old.get("pooled", False)


def stored_layout(saved: Json, version: int) -> list[tuple[str, int, Any]] | None:
    """For a store whose rows need `stored_values`, what each column holds, its features, and any fill for its gaps."""

    def held(old: Json) -> str:
        if old.get("separator"):
            return "tags" if old.get("pooled") else "hashed tags"
        return "date" if old.get("date") else "numbers" if old["categories"] is None else "one-hot"

    if version == FORMAT:
        return None
    layout = [(held(old), _width(old), old.get("fill")) for old in saved["columns"] or ()]
    return layout if any(kind != "numbers" for kind, *_ in layout) else None


def stored_values(layout: list[tuple[str, int, Any]], X: Any) -> list[Any]:
    """The values of each column, from the features that a store holds."""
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
    """A pickle of format 1 has a model in objects of today's classes, so those keep their modules."""

    def plain(value: Any) -> Any:
        if is_dataclass(value):
            return {key: plain(item) for key, item in vars(value).items()}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return model(plain(old) | {"function_kind": type(old.function).__name__.lower()}, 1)


def checkpoint(saved: Json, version: int) -> Json:
    """A checkpoint from before product layers has only the first network of its search, without its score."""
    if "layers" in saved:
        return saved
    state = dict((saved := _checkpoint(saved, version))["state"])
    network = state.pop("validated", None)
    searched = network and state["chosen"] | {"networks": [network], "validation": None}
    return saved | {"state": state | {"searched": searched}, "layers": None}


def _checkpoint(saved: Json, version: int) -> Json:
    """The checksum of the rows is None where it cannot be computed again. A state of format 1 has no stage."""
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

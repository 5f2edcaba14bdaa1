"""Refusing rows that no fit could use, by their place in the files."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.importing.stream import Rows
from dpoly.models.schema import Schema

ROLE_OF = {"y": "target", "weight": "weight", "group": "group"}


def checked(schema: Schema, fillable: Any, rows: Rows) -> Rows:
    """Refuses infinity, and missing values that will not be filled in."""
    X, sparse = rows.X, scipy.sparse.issparse(rows.X)
    if not np.isfinite(X.data if sparse else X).all():
        rows = replace(rows, gaps=True)
        if sparse:
            cells = X.tocoo()
            allowed = np.isnan(cells.data) & (fillable[cells.col] if schema.columns else False)
            bad = np.column_stack(cells.coords)[~np.isfinite(cells.data) & ~allowed]
        else:
            bad = np.argwhere(np.isinf(X) | np.isnan(X) & ~fillable)
        for row, column in bad[:1].tolist():
            name = repr(schema.column_of(column).name) if schema.columns else column
            problem = "infinite. Correct it" if np.isinf(X[row, column]) else "missing. Fill it in"
            other = (
                ""
                if sparse and not schema.columns or np.isinf(X[row, column])
                else ", or train with --curves or --impute"
            )
            raise DpolyError(f"{rows.where(row)}, column {name}: the value is {problem}{other}.")
    for name, values in rows.values.items():
        if name in ROLE_OF and values.dtype.kind not in ("biuf" if name == "weight" else "biufUO"):
            wanted = "real numbers" if name == "weight" else "real numbers or text"
            raise DpolyError(
                f"{rows.where(0)}: the {ROLE_OF[name]} has the type {values.dtype}. Convert it to {wanted}."
            )
        if name in ROLE_OF and values.dtype.kind in "if":
            wrong = ~np.isfinite(values) | (values < 0 if name == "weight" else False)
            for row, *which in np.argwhere(wrong)[:1].tolist():
                column = f", column {schema.targets[sum(which)]!r}" if name == "y" and schema.targets else ""
                state = "negative" if np.isfinite(values[row]).all() else "missing or infinite"
                skip = ", or pass --skip-missing-target" * bool(
                    name == "y" and schema.targets and np.isnan(values[row]).any()
                )
                raise DpolyError(
                    f"{rows.where(row)}{column}: the {ROLE_OF[name]} is {state}. Remove the row, or correct it{skip}."
                )
    return rows


def check_roundable(schema: Schema, impute: bool, rows: Rows) -> None:
    if scipy.sparse.issparse(rows.X):
        raise DpolyError(
            "int8 is for dense features, and these are sparse, which is smaller. Leave --dtype out."
        )
    for row, column in (
        np.argwhere(np.isnan(rows.X) & np.isnan(schema.fills))[:1].tolist()
        if rows.gaps and not impute
        else ()
    ):
        raise DpolyError(
            f"{rows.where(row)}, column {schema.column_of(column).name!r}: the value is missing, and int8 cannot "
            "keep a gap. Pass --impute, or leave --dtype out."
        )

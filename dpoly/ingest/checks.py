"""Validates rows during an import. An error gives the file and the row of the offending value."""

import numpy as np
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.models.schema import Schema
from dpoly.readers.stream import Rows

# Maps the name of each checked array to the word for it in error messages.
ROLE_OF = {"y": "target", "weight": "weight", "group": "group"}


def checked(schema: Schema, rows: Rows, keeps_gaps: bool) -> Rows:
    """Returns the rows unchanged, or raises an error for the first invalid value.

    These are invalid: an infinite feature; a missing feature unless `keeps_gaps` is true; a target, weight or
    group that is NaN, infinite or of an unsupported dtype; and a negative weight.
    """
    X = rows.X.data if scipy.sparse.issparse(rows.X) else rows.X
    if not np.isfinite(X).all() and (np.isinf(X).any() or not keeps_gaps):
        cells = scipy.sparse.coo_array(rows.X)
        first = np.argmax(~np.isfinite(cells.data) if not keeps_gaps else np.isinf(cells.data))
        place, is_gap = int(cells.col[first]), np.isnan(cells.data[first])
        problem = (
            "missing, and int8 cannot keep a gap. Pass --impute, or leave --dtype out"
            if is_gap
            else "infinite. Correct it"
        )
        column = repr(schema.column_at(place).name) if schema.columns else place
        raise DpolyError(f"{rows.where(int(cells.row[first]))}, column {column}: the value is {problem}.")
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


def check_roundable(schema: Schema, rows: Rows) -> None:
    """Refuses data that cannot be stored as int8: sparse rows, dates, times, and 255 or more categories."""
    if scipy.sparse.issparse(rows.X):
        raise DpolyError(
            "int8 is for dense features, and these are sparse, which is smaller. Leave --dtype out."
        )
    for column in schema.columns or ():
        if column.width and not column.is_plain and not 0 < getattr(column, "size", 0) < 255:
            raise DpolyError(
                f"int8's 256 levels cannot hold the column {column.name!r} ({column}). Drop it, or leave --dtype out."
            )

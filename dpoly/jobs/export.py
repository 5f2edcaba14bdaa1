"""Export a model to ONNX, a rating table or SQL. Each function returns the summary that `dpoly export` prints."""

from collections.abc import Sequence
from typing import Any

from dpoly.errors import DpolyError
from dpoly.export.layered import layered as layered_form
from dpoly.export.rating import TEXTS, rating_table
from dpoly.export.raw import export_raw
from dpoly.export.sql import to_sql
from dpoly.files import Location, write_file
from dpoly.jobs.outputs import Field, write_predictions
from dpoly.models.model import Model


def write_graph(
    model: Model,
    output: Location,
    overwrite: bool,
    layered: bool = False,
    dtype: str | None = None,
    interval: float | None = None,
) -> dict[str, Any]:
    """Write the model as an ONNX graph.

    By default the graph takes the raw columns. With `layered`, it holds only the polynomial, as layers of
    linear and squaring units.
    """
    classes = None if model.classes is None else model.classes.tolist()
    if not layered:
        return {**export_raw(model, output, dtype or "float64", overwrite, interval), "classes": classes}
    if interval:
        raise DpolyError(
            "The layered form is the polynomial alone, and has no intervals. Leave --layered out."
        )
    network = layered_form(model.plain_polynomial())
    about = {"features": model.schema.labels(), "task": model.task, "loss": model.loss, "classes": classes}
    network.to_onnx(output, dtype=dtype or "float32", metadata=about, overwrite=overwrite)
    return {"depth": network.depth, "squares": network.size, "classes": classes}


def write_table(model: Model, output: Location, overwrite: bool) -> dict[str, Any]:
    """Write the model's rating table.

    It uses the writer of predictions, which escapes any text in a CSV file that a spreadsheet would run as a
    formula.
    """
    table = rating_table(model)
    texts = {name: table[name].fillna("").astype(str) for name in TEXTS}
    fields = [Field(str(name), values.to_numpy()) for name, values in table.assign(**texts).items()]
    write_predictions(output, [fields], overwrite)
    return {"rows": len(table)}


def write_sql(
    model: Model,
    output: Location,
    overwrite: bool,
    dialect: str = "duckdb",
    table: str = "data",
    keep: Sequence[str] = (),
) -> dict[str, Any]:
    """Write a SQL query that computes the model's predictions for the rows of `table`."""
    query = to_sql(model, dialect, table, keep)
    write_file(output, f"{query}\n".encode(), overwrite)
    return {"dialect": dialect, "table": table}

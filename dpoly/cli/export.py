"""dpoly export."""

from typing import Any

import click

from dpoly.cli.common import choice, given, overwrite, reports
from dpoly.errors import DpolyError

# For each kind of file, these are the options that apply to it.
_OPTIONS = {
    "an ONNX graph": ("layered", "dtype", "interval"),
    "a rating table": (),
    "SQL": ("dialect", "table", "keep"),
}


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="The file to write: .onnx, a rating table as .csv or .tsv, or a query as .sql.",
)
@click.option(
    "--raw/--layered",
    default=True,
    help="Take the raw columns and give the answer, or write the layered form of affine maps and squares [--raw].",
)
@click.option(
    "--dtype", type=choice("float32", "float64"), help="Of its arithmetic [float64; with --layered, float32]."
)
@click.option(
    "--interval",
    type=click.FloatRange(0, 1, True, True),
    metavar="COVERAGE",
    help="Add the outputs lower and upper, between which the target lies with this chance.",
)
@click.option(
    "--dialect", type=choice("duckdb", "postgresql", "postgres", "sqlite"), help="Of the query [duckdb]."
)
@click.option("--table", metavar="NAME", help="The table that the query reads [data].")
@click.option(
    "--keep", metavar="COLUMN", multiple=True, help="Have the query copy this column too. Repeatable."
)
@overwrite
@reports
def export(
    model_file: str, output: str, raw: bool, overwrite: bool, progress: Any, **options: Any
) -> dict[str, Any]:
    """Write a model as an ONNX graph, a rating table or an SQL query, by the ending of the file's name.

    With --layered, the graph has affine maps and squares only. Its input X is then (rows, features), and its output
    is the raw prediction, (rows, outputs).
    """
    from dpoly.files import check_target
    from dpoly.jobs import export as jobs
    from dpoly.models.model import load_model

    name, options = output.lower(), given(options | {"layered": not raw or None})
    kind = (
        "SQL"
        if name.endswith(".sql")
        else "a rating table"
        if name.endswith((".csv", ".tsv"))
        else "an ONNX graph"
    )
    for option in options.keys() - _OPTIONS[kind]:
        raise DpolyError(
            f"--{option} does not apply to {kind}, which the name {output} asks for. Leave it out."
        )
    model = load_model(model_file)
    if model.kind == "vanishing":
        raise DpolyError(
            f"{model_file} is a VCA model. Only what `dpoly train` writes is a polynomial network."
        )
    check_target(output, overwrite)
    write: Any = {"SQL": jobs.write_sql, "a rating table": jobs.write_table}.get(kind, jobs.write_graph)
    return {"output": output, **write(model, output, overwrite, **options)}

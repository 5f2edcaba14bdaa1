"""dpoly export."""

from typing import Any

import click

from dpoly.cli.common import choice, given, overwrite, reports
from dpoly.cli.constraints import offset_flags, with_chosen_offset
from dpoly.errors import DpolyError

_GRAPH, _TABLE, _QUERY = "an ONNX graph", "a rating table", "SQL"
# These endings of a file's name choose another kind of file than a graph.
_KINDS = {
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".csv.gz": _TABLE,
    ".tsv.gz": _TABLE,
    ".parquet": _TABLE,
    ".sql": _QUERY,
}
# For each kind of file, these are the options that apply to it.
_OPTIONS = {_GRAPH: ("layered", "dtype", "interval"), _TABLE: (), _QUERY: ("dialect", "table", "keep")}


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="The file to write: .onnx, a rating table as .csv, .tsv or .parquet, or a query as .sql.",
)
@click.option(
    "--raw/--layered",
    default=None,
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
@offset_flags
@overwrite
@reports
def export(
    model_file: str,
    output: str,
    raw: bool | None,
    offset: str | None,
    no_offset: bool,
    overwrite: bool,
    progress: Any,
    **options: Any,
) -> dict[str, Any]:
    """Write a model as an ONNX graph, a rating table or an SQL query, by the ending of the file's name.

    With --layered, the graph has affine maps and squares only. Its input X is then (rows, features), and its output
    is the raw prediction, (rows, outputs).
    """
    from dpoly.files import check_target
    from dpoly.jobs import export as jobs
    from dpoly.models.model import load_model

    if output.lower().endswith((".xlsx", ".xls", ".ods")):
        raise DpolyError(
            f"dpoly writes no workbook such as {output}. End the name in .csv, which a spreadsheet opens."
        )
    options = given(options | {"layered": None if raw is None else not raw})
    kind = next((kind for ending, kind in _KINDS.items() if output.lower().endswith(ending)), _GRAPH)
    for option in options.keys() - _OPTIONS[kind]:
        flag = "raw" if option == "layered" and raw else option
        raise DpolyError(
            f"--{flag} does not apply to {kind}, which the name {output} asks for. Leave it out."
        )
    model = load_model(model_file)
    if model.kind == "vanishing":
        raise DpolyError(
            f"{model_file} is a VCA model. Only what `dpoly train` writes is a polynomial network."
        )
    check_target(output, overwrite)
    model = with_chosen_offset(model, offset, no_offset, by_position=False)
    write: Any = {_GRAPH: jobs.write_graph, _TABLE: jobs.write_table, _QUERY: jobs.write_sql}[kind]
    return {"output": output, **write(model, output, overwrite, **options)}

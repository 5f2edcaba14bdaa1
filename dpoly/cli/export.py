"""The command `dpoly export`, which writes a model in a form that runs without dpoly."""

from typing import Any

import click

from dpoly.cli.common import choice, given, overwrite, reports
from dpoly.cli.constraints import offset_flags, with_chosen_offset
from dpoly.cli.declare import PATH, Topic, option, subcommand
from dpoly.errors import DpolyError
from dpoly.options import Section

_GRAPH, _TABLE, _QUERY = "an ONNX graph", "a rating table", "SQL"
# The kind of export for each ending of the output's name. Any other ending gives an ONNX graph.
_KINDS = {
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".csv.gz": _TABLE,
    ".tsv.gz": _TABLE,
    ".parquet": _TABLE,
    ".sql": _QUERY,
}
# The options that apply to each kind of export. Giving any other one is an error.
_OPTIONS = {_GRAPH: ("layered", "dtype", "interval"), _TABLE: (), _QUERY: ("dialect", "table", "keep")}


@subcommand(
    Topic.MODELS,
    "dpoly export model.dpoly -o model.onnx",
    "dpoly export tariff.dpoly -o tariff.sql --dialect postgresql --table policies --keep policy",
)
@click.argument("model_file", metavar="MODEL", type=PATH)
@option(
    "-o",
    "--output",
    section=Section.COMMON,
    type=PATH,
    required=True,
    metavar="FILE",
    help="Write the export to this file. The ending .onnx gives an ONNX graph, .csv, .tsv or .parquet gives a rating "
    "table, and .sql gives a query.",
)
@option(
    "--raw/--layered",
    section=Section.ONNX,
    default=None,
    help="With --raw, the graph takes the original columns and returns the final prediction. With --layered, it has "
    "only affine maps and squares: its input X has the shape (rows, features), and its output is the raw prediction, "
    "with the shape (rows, outputs).",
    shown_default="--raw",
)
@option(
    "--dtype",
    section=Section.ONNX,
    type=choice("float32", "float64"),
    help="Have the graph compute in this precision.",
    shown_default="float64, or float32 with --layered",
)
@option(
    "--interval",
    section=Section.ONNX,
    type=click.FloatRange(0, 1, True, True),
    metavar="COVERAGE",
    help="Add a prediction interval: the outputs lower and upper, between which the target lies with this probability.",
)
@option(
    "--dialect",
    section=Section.SQL,
    type=choice("duckdb", "postgresql", "postgres", "sqlite"),
    help="Write the query for this database.",
    shown_default="duckdb",
)
@option(
    "--table",
    section=Section.SQL,
    metavar="NAME",
    help="Have the query read this table.",
    shown_default="data",
)
@option(
    "--keep",
    section=Section.SQL,
    metavar="COLUMN",
    multiple=True,
    help="Have the query copy this column, such as a key, to its result.",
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
    """Write a model as an ONNX graph, a rating table or an SQL query.

    MODEL is a file that `dpoly train` wrote. The ending of the output's name chooses the kind of export.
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
    for name in options.keys() - _OPTIONS[kind]:
        flag = "raw" if name == "layered" and raw else name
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

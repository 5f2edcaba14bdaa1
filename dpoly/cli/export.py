"""dpoly export."""

from typing import Any

import click

from dpoly.cli.common import choice, overwrite, reports


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.option("-o", "--output", required=True, metavar="FILE.onnx", help="The file to write.")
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
@overwrite
@reports
def export(
    model_file: str,
    output: str,
    raw: bool,
    dtype: str | None,
    interval: float | None,
    overwrite: bool,
    progress: Any,
) -> dict[str, Any]:
    """Write a polynomial network as ONNX.

    With --layered, the graph has affine maps and squares only. Its input X is then (rows, features), and its output
    is the raw prediction, (rows, outputs).
    """
    from dpoly.errors import DpolyError
    from dpoly.export.layered import layered
    from dpoly.export.raw import export_raw
    from dpoly.files import check_target
    from dpoly.models.model import load_model

    model = load_model(model_file)
    if model.kind == "vanishing":
        raise DpolyError(
            f"{model_file} is a VCA model. Only what `dpoly train` writes is a polynomial network."
        )
    check_target(output, overwrite)
    classes = None if model.classes is None else model.classes.tolist()
    if raw:
        return {
            "output": output,
            **export_raw(model, output, dtype or "float64", overwrite, interval),
            "classes": classes,
        }
    if interval:
        raise DpolyError(
            "The layered form is the polynomial alone, and has no intervals. Leave --layered out."
        )
    network = layered(model.plain_polynomial())
    about = {"features": model.schema.labels(), "task": model.task, "loss": model.loss, "classes": classes}
    network.to_onnx(output, dtype=dtype or "float32", metadata=about, overwrite=overwrite)
    return {"output": output, "depth": network.depth, "squares": network.size, "classes": classes}

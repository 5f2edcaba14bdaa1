"""dpoly export."""

from typing import Any

import click

from dpoly.cli.common import choice, overwrite, reports


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.option("-o", "--output", required=True, metavar="FILE.onnx", help="The file to write.")
@click.option(
    "--dtype", type=choice("float32", "float64"), default="float32", help="Of its arithmetic [float32]."
)
@overwrite
@reports
def export(model_file: str, output: str, dtype: str, overwrite: bool, progress: Any) -> dict[str, Any]:
    """Write a polynomial network as ONNX, made of affine maps and squares only.

    Its input X is (rows, features), and its output is the raw prediction, (rows, outputs).
    """
    from dpoly.errors import DpolyError
    from dpoly.export.layered import layered
    from dpoly.files import check_target
    from dpoly.models.model import load_model

    model = load_model(model_file)
    if model.kind != "polynomial":
        raise DpolyError(
            f"{model_file} is a VCA model. Only what `dpoly train` writes is a polynomial network."
        )
    check_target(output, overwrite)
    network = layered(model.function)
    classes = None if model.classes is None else model.classes.tolist()
    about = {"features": model.schema.labels(), "task": model.task, "loss": model.loss, "classes": classes}
    network.to_onnx(output, dtype=dtype, metadata=about, overwrite=True)
    return {"output": output, "depth": network.depth, "squares": network.size, "classes": classes}

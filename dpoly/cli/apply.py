"""dpoly predict and dpoly evaluate."""

from typing import Any

import click

from dpoly.cli.common import computing, on_cluster, overwrite, reports
from dpoly.cli.importing import reads_data
from dpoly.errors import DpolyError


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="A .csv, .tsv, .parquet or .zarr to write."
)
@click.option("--probabilities", is_flag=True, help="Add the probability of each class.")
@click.option(
    "--id", "id_column", metavar="COLUMN", help="Copy this column, or array of a store, to the output."
)
@overwrite
@on_cluster
@reports
@reads_data(without=("id", "weight", "group"))
def predict(
    model_file: str,
    data: str,
    output: str,
    probabilities: bool,
    id_column: str | None,
    overwrite: bool,
    reader: Any,
    where: Any,
    progress: Any,
) -> dict[str, Any]:
    """Write a model's prediction for each row of a store or of files, in order."""
    from dpoly.data.outputs import check_output, write_predictions
    from dpoly.jobs.apply import prediction_batches

    model = _load(model_file)
    if probabilities and not model.has_probabilities:
        raise DpolyError(
            "Only a classifier trained with the logistic loss gives probabilities. Leave --probabilities out."
        )
    check_output(output, overwrite)
    store = reader.open(data, like=model, labelled=False, id_column=id_column)
    reader.check_options_used()
    source = store.source(need_y=False)
    with computing(where, progress) as backend:
        batches = prediction_batches(backend, model, store, probabilities, id_column)
        write_predictions(
            output, progress.track("predicting", batches, -(-source.rows // source.block_rows()))
        )
    return {"rows": source.rows, "output": output, **reader.notes}


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@on_cluster
@reports
@reads_data(without=("id", "group"))
def evaluate(model_file: str, data: str, reader: Any, where: Any, progress: Any) -> dict[str, Any]:
    """Score a model on a store or on files. For VCA without classes, rmse is that of the generators from 0."""
    from dpoly.jobs import apply

    model = _load(model_file)
    labelled = model.task != "transform"
    source = reader.open(data, like=model, labelled=labelled).source(need_y=labelled)
    reader.check_options_used()
    with computing(where, progress) as backend:
        progress.status("evaluating")
        scores = apply.evaluate(backend, model, source).summary()
    if not labelled:
        del scores["r2"]
    return {**scores, **reader.notes}


def _load(location: str) -> Any:
    from dpoly.models.model import load_model

    model = load_model(location)
    if model.result.get("generators") == 0:
        raise DpolyError(
            f"{location} has no generators to compute. Fit it with a higher --tol or --max-degree."
        )
    return model

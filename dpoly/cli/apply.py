"""dpoly predict, dpoly explain and dpoly evaluate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from dpoly.cli.common import computing, on_cluster, options, overwrite, reports, run_of
from dpoly.cli.constraints import offset_flags, with_chosen_offset
from dpoly.cli.importing import reads_data
from dpoly.errors import DpolyError

_threshold = click.option(
    "--threshold",
    type=click.FloatRange(0, 1, True, True),
    metavar="P",
    help="Give the second of two classes, or a label, where its probability is above this [0.5].",
)


def _interval(help: str) -> Any:
    return click.option("--interval", type=click.FloatRange(0, 1, True, True), metavar="COVERAGE", help=help)


_writes_rows = options(
    click.argument("model_file", metavar="MODEL"),
    click.argument("data"),
    click.option(
        "-o", "--output", required=True, metavar="OUT", help="A .csv, .tsv, .parquet or .zarr to write."
    ),
    click.option(
        "--id", "id_column", metavar="COLUMN", help="Copy this column, or array of a store, to the output."
    ),
    offset_flags,
    overwrite,
    on_cluster,
    reports,
    reads_data(without=("id", "weight", "group", "exposure", "skip-missing-target")),
)


@click.command()
@click.option("--probabilities", is_flag=True, help="Add the probability of each class.")
@_threshold
@_interval("Add the columns lower and upper, between which the target lies with this chance, such as 0.9.")
@_writes_rows
def predict(
    model_file: str, probabilities: bool, threshold: float | None, interval: float | None, **arguments: Any
) -> dict[str, Any]:
    """Write a model's prediction for each row of a store or of files, in order."""
    from dpoly.jobs.apply import prediction_batches

    model = _load(model_file, arguments.pop("offset"), arguments.pop("no_offset"))
    if probabilities and not model.has_probabilities:
        raise DpolyError(
            "Only a classifier trained with the logistic loss gives probabilities. Leave --probabilities out."
        )
    model.cut(threshold)
    if interval:
        model.interval_factors(interval)
    batches = partial(prediction_batches, probabilities=probabilities, threshold=threshold, interval=interval)
    return _write_rows(model, batches, "predicting", **arguments)


@click.command()
@_writes_rows
def explain(model_file: str, **arguments: Any) -> dict[str, Any]:
    """Write each source column's part in each row's raw prediction. With the baseline, the parts sum to it."""
    from dpoly.jobs.apply import explanation_batches

    model = _load(model_file, arguments.pop("offset"), arguments.pop("no_offset"))
    return _write_rows(model, explanation_batches, "explaining", **arguments)


def _write_rows(
    model: Any,
    batches_of: Callable[..., Any],
    activity: str,
    data: str,
    output: str,
    id_column: str | None,
    overwrite: bool,
    reader: Any,
    where: Any,
    progress: Any,
) -> dict[str, Any]:
    from dpoly.jobs.apply import with_ids
    from dpoly.jobs.outputs import check_output, write_predictions
    from dpoly.models.novelty import Novelty

    check_output(output, overwrite)
    store = reader.open(data, like=model, labelled=False, id_column=id_column)
    reader.check_options_used()
    source = store.source(need_y=False)
    with computing(where, progress, run_of(data, output)) as backend:
        batches = with_ids(batches_of(backend, model, source, novelty := Novelty()), store, id_column)
        write_predictions(
            output, progress.track(activity, batches, -(-source.rows // source.block_rows())), overwrite
        )
    return {"rows": source.rows, "output": output, **reader.notes, **novelty.summary(model)}


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("data")
@_threshold
@_interval("Score the intervals of this coverage [0.9, where the model has them].")
@offset_flags
@on_cluster
@reports
@reads_data(without=("id", "group"))
def evaluate(
    model_file: str,
    data: str,
    threshold: float | None,
    interval: float | None,
    offset: str | None,
    no_offset: bool,
    reader: Any,
    where: Any,
    progress: Any,
) -> dict[str, Any]:
    """Score a model on a store or on files. For VCA without classes, rmse is that of the generators from 0."""
    from dpoly.jobs import apply
    from dpoly.models.novelty import Novelty

    model = _load(model_file, offset, no_offset)
    model.cut(threshold)
    if interval:
        model.interval_factors(interval)
    elif model.spread and model.spread.supports(apply.USUAL_COVERAGE):
        interval = apply.USUAL_COVERAGE
    labelled = model.task != "transform"
    source = reader.open(data, like=model, labelled=labelled).source(need_y=labelled)
    reader.check_options_used()
    with computing(where, progress, run := run_of(data, None)) as backend:
        progress.status("evaluating")
        scores = run.result = apply.evaluate(
            backend, model, source, threshold, novelty := Novelty(), interval
        ).summary()
    if not labelled:
        del scores["r2"]
    return {
        **scores,
        **({"interval": interval} if interval else {}),
        **reader.notes,
        **novelty.summary(model),
    }


def _load(location: str, offset: str | None, no_offset: bool) -> Any:
    from dpoly.models.model import load_model

    model = load_model(location)
    if model.result.get("generators") == 0:
        raise DpolyError(
            f"{location} has no generators to compute. Fit it with a higher --tol or --max-degree."
        )
    return with_chosen_offset(model, offset, no_offset)

"""The commands that apply a trained model to data: `dpoly predict`, `dpoly explain` and `dpoly evaluate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from dpoly.cli.common import computing, new_run, on_cluster, options, overwrite, reports
from dpoly.cli.constraints import offset_flags, with_chosen_offset
from dpoly.cli.declare import PATH, Topic, option, subcommand
from dpoly.cli.importing import reads_data
from dpoly.errors import DpolyError
from dpoly.options import Section

_threshold = option(
    "--threshold",
    section=Section.COMMON,
    type=click.FloatRange(0, 1, True, True),
    metavar="P",
    help="Predict the second of two classes, or each label of a multi-label model, where its probability is above P.",
    shown_default=0.5,
)


def _interval(help: str, shown_default: str | None = None) -> Any:
    return option(
        "--interval",
        section=Section.COMMON,
        type=click.FloatRange(0, 1, True, True),
        metavar="COVERAGE",
        help=help,
        shown_default=shown_default,
    )


_model_and_data = options(
    click.argument("model_file", metavar="MODEL", type=PATH), click.argument("data", type=PATH)
)
_output = options(
    option(
        "-o",
        "--output",
        section=Section.COMMON,
        type=PATH,
        required=True,
        metavar="OUT",
        help="Write the result to this file. Its ending chooses the format: .csv, .tsv, .parquet or .zarr.",
    ),
    option(
        "--id",
        "id_column",
        section=Section.COMMON,
        metavar="COLUMN",
        help="Copy this column, or this array of a store, to the output to identify each row.",
    ),
)
# These are the remaining options of the two commands that write one output row for each input row.
_writes_rows = options(
    offset_flags,
    overwrite,
    on_cluster,
    reports,
    reads_data(without=("id", "weight", "group", "exposure", "skip-missing-target")),
)


@subcommand(
    Topic.MAIN,
    "dpoly predict model.dpoly new.csv -o predictions.csv",
    "dpoly predict model.dpoly new.zarr -o predictions.parquet --id serial --probabilities",
)
@_model_and_data
@_output
@option(
    "--probabilities",
    section=Section.COMMON,
    is_flag=True,
    help="Add a column with the probability of each class.",
)
@_threshold
@_interval(
    "Add a prediction interval: the columns lower and upper, between which the target lies with this probability, "
    "such as 0.9."
)
@_writes_rows
def predict(
    model_file: str, probabilities: bool, threshold: float | None, interval: float | None, **arguments: Any
) -> dict[str, Any]:
    """Write a model's prediction for each row of the data.

    MODEL is a file that `dpoly train` or `dpoly vca` wrote. DATA is a store, or any file, folder or URL that
    `dpoly import` reads. The output keeps the order of the input rows.
    """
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


@subcommand(Topic.MODELS, "dpoly explain model.dpoly new.csv -o reasons.csv --id serial")
@_model_and_data
@_output
@_writes_rows
def explain(model_file: str, **arguments: Any) -> dict[str, Any]:
    """Write how much each column contributes to each row's prediction.

    A row's contributions and the baseline add up to its raw prediction, which is the model's output before any link
    function, such as the log odds of a class. DATA is a store, or anything that `dpoly import` reads.
    """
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
    """Writes the batches of columns that `batches_of` computes from the data, and returns the summary to print."""
    from dpoly.jobs.apply import with_ids
    from dpoly.jobs.outputs import check_output, write_predictions
    from dpoly.models.novelty import Novelty

    check_output(output, overwrite)
    store = reader.open(data, like=model, labelled=False, id_column=id_column)
    reader.check_options_used()
    source = store.source(need_y=False)
    with computing(where, progress, new_run(data, output)) as backend:
        batches = with_ids(batches_of(backend, model, source, novelty := Novelty()), store, id_column)
        write_predictions(
            output, progress.track(activity, batches, -(-source.rows // source.block_rows())), overwrite
        )
    return {"rows": source.rows, "output": output, **reader.notes, **novelty.summary(model)}


@subcommand(
    Topic.MAIN,
    "dpoly evaluate model.dpoly test.csv",
    "dpoly evaluate model.dpoly test.zarr --threshold 0.3 --json",
)
@_model_and_data
@_threshold
@_interval(
    "Score the prediction intervals that should contain the target with this probability.",
    "0.9, if the model has intervals",
)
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
    """Score a model on data whose targets are known.

    DATA is a store, or anything that `dpoly import` reads. A classifier gets scores such as accuracy, AUC and log
    loss, and a regression gets scores such as R² and RMSE. For a VCA model without classes, rmse is the root mean
    square of its vanishing polynomials on the rows.
    """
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
    with computing(where, progress, run := new_run(data, None)) as backend:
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
    """Loads a model, and applies --offset or --no-offset to it."""
    from dpoly.models.model import load_model

    model = load_model(location)
    if model.result.get("generators") == 0:
        raise DpolyError(
            f"{location} has no generators to compute. Fit it with a higher --tol or --max-degree."
        )
    return with_chosen_offset(model, offset, no_offset)

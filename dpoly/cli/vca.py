"""The command `dpoly vca`, which fits Vanishing Component Analysis."""

from typing import Any

import click

from dpoly.cli.common import choice, computing, given, new_run, on_cluster, overwrite, reports
from dpoly.cli.declare import PATH, Topic, option, subcommand
from dpoly.cli.flags import flags_of
from dpoly.cli.importing import reads_data
from dpoly.options import Section
from dpoly.vca.settings import Settings


@subcommand(
    Topic.OTHER,
    "dpoly vca table.csv --target label -o classifier.dpoly",
    "dpoly vca points.zarr -o polynomials.dpoly --task transform --max-degree 3",
)
@click.argument("data", type=PATH)
@option(
    "-o",
    "--output",
    section=Section.COMMON,
    type=PATH,
    required=True,
    metavar="MODEL",
    help="Write the model to this file.",
)
@option(
    "--task",
    section=Section.COMMON,
    type=choice("classify", "transform"),
    help="With classify, find polynomials for each class and train a classifier on their values. With transform, find "
    "polynomials for all rows together and ignore any target.",
    shown_default="classify if the data has classes, and otherwise transform",
)
@overwrite
@flags_of(Settings)
@on_cluster
@reports
@reads_data(trains=True)
def vca(
    data: str,
    output: str,
    overwrite: bool,
    task: str | None,
    reader: Any,
    where: Any,
    progress: Any,
    **options: Any,
) -> dict[str, Any]:
    """Find polynomials that vanish on the data (Vanishing Component Analysis).

    A polynomial vanishes if it is close to 0 on every row. For data with classes, the command finds such polynomials
    for each class and classifies by their values. DATA is a store, or anything that `dpoly import` reads.
    """
    from dpoly.files import check_target
    from dpoly.jobs.vanishing import fit_vca

    settings = Settings(**given(options))
    check_target(output, overwrite)
    source = reader.open(data, labelled=task == "classify").source(need_y=task == "classify")
    reader.check_options_used()
    settings.check_size(source.schema.n_numbers or 1, [source.rows])
    with computing(where, progress, run := new_run(data, output)) as backend:
        progress.status("loading the data")
        model, effort = fit_vca(backend, source, settings, task, progress.status)
        model.save(output, overwrite)
        run.settings, run.result = settings.parameters(), {**model.result, **effort}
    counts = {"n_nonvanishing": model.function.bases[0].counts} if model.classes is None else {}
    return {"model": output, "task": model.task, **model.result, **counts, **effort}

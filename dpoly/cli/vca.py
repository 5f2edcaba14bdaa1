"""dpoly vca."""

from typing import Any

import click

from dpoly.cli.common import choice, computing, given, on_cluster, overwrite, reports, run_of
from dpoly.cli.flags import flags_of
from dpoly.cli.importing import reads_data
from dpoly.vca.settings import Settings


@click.command()
@click.argument("data")
@click.option("-o", "--output", required=True, metavar="MODEL", help="The model file to write.")
@overwrite
@click.option(
    "--task",
    type=choice("classify", "transform"),
    help="transform ignores any target [classify, if there are classes].",
)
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
    """Find the polynomials that vanish on the rows, or on each class and classify by them."""
    from dpoly.files import check_target
    from dpoly.jobs.vanishing import fit_vca

    settings = Settings(**given(options))
    check_target(output, overwrite)
    source = reader.open(data, labelled=task == "classify").source(need_y=task == "classify")
    reader.check_options_used()
    settings.check_size(source.schema.n_numbers or 1, [source.rows])
    with computing(where, progress, run := run_of(data, output)) as backend:
        progress.status("loading the data")
        model, effort = fit_vca(backend, source, settings, task, progress.status)
        model.save(output, overwrite)
        run.settings, run.result = settings.parameters(), {**model.result, **effort}
    counts = {"n_nonvanishing": model.function.bases[0].counts} if model.classes is None else {}
    return {"model": output, "task": model.task, **model.result, **counts, **effort}

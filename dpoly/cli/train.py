"""dpoly train."""

from time import monotonic
from typing import Any

import click

from dpoly.cli.common import computing, given, on_cluster, overwrite, reports, run_of
from dpoly.cli.constraints import constraint_flags
from dpoly.cli.flags import flags_of
from dpoly.cli.importing import reads_data
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings


@click.command()
@click.argument("data", metavar="DATA...", nargs=-1, required=True)
@click.option(
    "-o", "--output", metavar="MODEL", help="The model file to write. Required, except with --dry-run."
)
@click.option(
    "--dry-run", is_flag=True, help="Print the plan and the projected memory. Train and write nothing."
)
@overwrite
@flags_of(Settings)
@constraint_flags
@click.option("--validation", metavar="DATA", help="Validate on this data, and not on a split.")
@click.option(
    "--validation-sheet", metavar="NAME", multiple=True, help="As --sheet, for the validation data."
)
@click.option(
    "--warm-start", metavar="MODEL", help="Go on from this model, with its settings unless others are given."
)
@click.option("--checkpoint", metavar="DIR", help="Save progress in this folder, and resume from it.")
@click.option("--report", metavar="FILE.html", help="Write the curves and validation scores as one page.")
@click.option(
    "--score/--no-score",
    default=None,
    help="With alpha given or a warm start, get a validation score from a second fit. By default that is done for a "
    "small table, a report, or the intervals of a regression.",
)
@click.option("--name", help="The run's name on the dashboard and in the report [the model's].")
@on_cluster
@reports
@reads_data(trains=True, without=("impute",))
def train(
    data: tuple[str, ...],
    output: str | None,
    dry_run: bool,
    overwrite: bool,
    validation: str | None,
    validation_sheet: tuple[str, ...],
    warm_start: str | None,
    checkpoint: str | None,
    report: str | None,
    score: bool | None,
    name: str | None,
    reader: Any,
    where: Any,
    progress: Any,
    **options: Any,
) -> Any:
    """Train a polynomial network on stores, or on files that `dpoly import` reads. Several count as one data set."""
    from dpoly.files import absolute, check_target
    from dpoly.jobs.checkpoint import Checkpoints
    from dpoly.jobs.dry_run import dry_run as dry_run_job
    from dpoly.jobs.fit import fit
    from dpoly.jobs.report import write_report
    from dpoly.jobs.retraining import inherited_settings
    from dpoly.jobs.summary import better_loss, column_kinds, summary_lines
    from dpoly.models.model import load_model
    from dpoly.monitor.run import ADVICE

    started, warm = monotonic(), load_model(warm_start) if warm_start else None
    settings = (
        inherited_settings(warm, given(options), bool(validation)) if warm else Settings(**given(options))
    )
    if not output and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    if validation_sheet and not validation:
        raise DpolyError("--validation-sheet names a sheet of the workbook in --validation. Give that too.")
    if output and report and absolute(output) == absolute(report):
        raise DpolyError("The report would replace the model. Give it another name.")
    for target in () if dry_run else filter(None, (output, report)):
        check_target(target, overwrite)
    source = reader.open_for_fit(data, warm, extends=warm is not None)
    held = reader.open_for_validation(validation, source.schema, validation_sheet) if validation else None
    reader.check_options_used()
    if dry_run or not output:
        with computing(where, progress) as backend:
            return dry_run_job(backend, source, settings, held, warm)
    run = run_of(data, output, name)
    checkpoints = Checkpoints(checkpoint or f"{output}.checkpoint", settings, rescue=not checkpoint)
    with computing(where, progress, run) as backend:
        if checkpoints.saved:
            progress.say(f"Resuming from the checkpoint in {checkpoint}.")
        progress.status("loading the data")
        result = fit(
            backend,
            source,
            settings,
            validation=held,
            warm=warm,
            observers=[progress],
            run=run,
            checkpoints=checkpoints,
            may_refit=True if report and score is None else score,
            started=started,
        )
        run.activity = "saving the model"
        result.model.save(output, overwrite)
        if report:
            progress.status("writing the report")
            try:
                write_report(report, result, overwrite)
            except KeyboardInterrupt as stop:
                stop.add_note(f"The model is in {output}. The report was not written.")
                raise
            except (DpolyError, OSError) as error:
                error.add_note(f"The model is in {output}.")
                raise
    # Where the fit chose the neurons, it has tried more, or has layers that gain more.
    reason = result.model.result["stop_reason"]
    if reason != "converged" and (reason, settings.n_neurons) != ("max_neurons", "auto"):
        progress.say(ADVICE[reason])
    printed = {
        "model": output,
        **result.summary(),
        "columns": column_kinds(result.model),
        "report": report,
        **reader.notes,
    }
    printed["better_loss"] = (
        None
        if settings.loss or settings.quantile
        else better_loss(result.prepared, (run.validation or {}).get("r2"))
    )
    return printed, summary_lines(result, printed)

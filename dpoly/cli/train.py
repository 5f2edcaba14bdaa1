"""The command `dpoly train`. Most of its flags are generated from `geco.settings.Settings`."""

from time import monotonic
from typing import Any

import click

from dpoly.cli.common import computing, given, new_run, on_cluster, overwrite, reports
from dpoly.cli.constraints import constraint_flags
from dpoly.cli.declare import FOLDER, PATH, Topic, option, subcommand
from dpoly.cli.flags import flags_of
from dpoly.cli.importing import reads_data
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.options import Section


@subcommand(
    Topic.MAIN,
    "dpoly train table.csv --target label -o model.dpoly --report report.html",
    "dpoly train train.zarr -o model.dpoly --checkpoint progress --scheduler tcp://scheduler:8786",
)
@click.argument("data", metavar="DATA...", type=PATH, nargs=-1, required=True)
@option(
    "-o",
    "--output",
    section=Section.COMMON,
    type=PATH,
    metavar="MODEL",
    help="Write the model to this file. This option is required, except with --dry-run.",
)
@on_cluster
@reports
@reads_data(trains=True, without=("impute",))
@flags_of(Settings)
@constraint_flags
@option(
    "--report",
    section=Section.COMMON,
    type=PATH,
    metavar="FILE.html",
    help="Write an HTML page with the fit's progress, its validation scores and, for a table, each column's effect.",
)
@option(
    "--dry-run",
    section=Section.COMMON,
    is_flag=True,
    help="Print the plan of the fit and the projected memory use, without training or writing anything.",
)
@overwrite
@option(
    "--validation",
    section=Section.VALIDATION,
    type=PATH,
    metavar="DATA",
    help="Validate on this store or file, and not on rows that are held out of the training data.",
)
@option(
    "--validation-sheet",
    section=Section.VALIDATION,
    metavar="NAME",
    multiple=True,
    help="Read this sheet of the workbook that --validation names.",
)
@option(
    "--score/--no-score",
    section=Section.VALIDATION,
    default=None,
    help="Run a second fit to get a validation score when --alpha or --warm-start is given. By default the second "
    "fit is run for a small table, for a report, and for the prediction intervals of a regression.",
)
@option(
    "--warm-start",
    section=Section.RESUMING,
    type=PATH,
    metavar="MODEL",
    help="Continue training from this model. Its settings apply, except those that are given here.",
)
@option(
    "--checkpoint",
    section=Section.RESUMING,
    type=FOLDER,
    metavar="DIR",
    help="Save the fit's progress in this folder, and resume from the folder if it already holds a checkpoint.",
)
@option(
    "--name",
    section=Section.MESSAGES,
    metavar="NAME",
    help="Show the run under this name on the dashboard and in the report.",
    shown_default="the name of the model file",
)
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
    """Train a polynomial network, and write it to a model file.

    DATA is a store, or any file, folder, glob or URL that `dpoly import` reads. Several are joined into one data set.
    A table needs only --target and -o: the task follows from the target's values, and the penalties and the size of
    the network are chosen by validation.
    """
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
    run = new_run(data, output, name)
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
    # Advice on how to get further is shown if the fit stopped at a limit. The limit on neurons is an exception when
    # the fit chose it, because the fit has then tried more neurons, or has product layers that help more.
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

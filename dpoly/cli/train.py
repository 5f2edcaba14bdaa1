"""dpoly train."""

from typing import Any

import click

from dpoly.cli.common import NumberOr, choice, computing, given, on_cluster, overwrite, reports
from dpoly.cli.importing import reads_data


def _class_weight(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    if not values or values == ("balanced",):
        return values[0] if values else None
    try:
        return {label: float(weight) for label, weight in (value.rsplit("=", 1) for value in values)}
    except ValueError:
        raise click.BadParameter("give 'balanced', or LABEL=WEIGHT once for each class.") from None


@click.command()
@click.argument("data", metavar="DATA")
@click.option("-o", "--output", required=True, metavar="MODEL", help="The model file to write.")
@overwrite
@click.option(
    "--task", type=choice("classify", "regress"), help="[text, or up to 20 whole numbers: classify]"
)
@click.option("--neurons", "n_neurons", type=int, metavar="N", help="The most neurons to grow [40].")
@click.option("--depth", type=click.IntRange(2, 3), metavar="2|3", help="The degree of the polynomial [2].")
@click.option("--alpha", type=NumberOr(), help="The penalty; auto chooses it by validation [auto].")
@click.option("--linear-alpha", type=NumberOr(), help="The penalty on the linear weights [auto].")
@click.option(
    "--loss", metavar="NAME", help="logistic, squared_hinge or squared; to regress, squared or huber."
)
@click.option(
    "--huber-delta", type=float, help="Where the Huber loss turns linear, in deviations of y [0.25]."
)
@click.option(
    "--class-weight",
    multiple=True,
    callback=_class_weight,
    metavar="balanced|LABEL=WEIGHT",
    help="Repeatable.",
)
@click.option("--solver", type=choice("refined", "corrective", "greedy"), help="[refined]")
@click.option("--no-whiten", "whiten", flag_value=False, default=None, help="Use the features as they are.")
@click.option("--block-size", type=NumberOr(int), help="The most neurons that a step adds [auto].")
@click.option("--eigensolver", type=choice("auto", "krylov", "power"), help="[auto]")
@click.option(
    "--tensor-step", type=choice("alternating", "paper"), help="How depth 3 finds cubes [alternating]."
)
@click.option("--tau", type=float, help="The eigenvalue error that the paper's tensor step allows [0.1].")
@click.option("--delta", type=float, help="The chance that the paper's tensor step misses its bound [0.1].")
@click.option("--tol", type=NumberOr(), help="Stop when an iteration gains less than this share [auto].")
@click.option("--max-iter", type=int, metavar="N", help="The most iterations on all rows [1000].")
@click.option("--validation", metavar="DATA", help="Validate on this data, and not on a split.")
@click.option("--early-stopping", flag_value=True, default=None, help="Stop when validation stops improving.")
@click.option("--warm-start", metavar="MODEL", help="Go on from this model.")
@click.option("--certify/--no-certify", default=None, help="Compute the duality gap [where that is cheap].")
@click.option("--dtype", type=choice("auto", "float32", "float64"), help="[auto: float64 for small data]")
@click.option(
    "--device", type=choice("cpu", "cuda"), help="Where the blocks are kept; cuda needs CuPy [cpu]."
)
@click.option("--seed", type=int, metavar="N", help="[0]")
@click.option("--checkpoint", metavar="DIR", help="Save progress in this folder, and resume from it.")
@click.option("--report", metavar="FILE.html", help="Write the curves and validation scores as one page.")
@click.option("--name", help="The run's name on the dashboard and in the report [the model's].")
@on_cluster
@reports
@reads_data(trains=True)
def train(
    data: str,
    output: str,
    overwrite: bool,
    validation: str | None,
    warm_start: str | None,
    checkpoint: str | None,
    report: str | None,
    name: str | None,
    reader: Any,
    where: Any,
    progress: Any,
    **options: Any,
) -> dict[str, Any]:
    """Train a polynomial network on a store, or on files that `dpoly import` reads."""
    from dpoly.files import check_target
    from dpoly.jobs.checkpoint import Checkpoints
    from dpoly.jobs.fit import fit
    from dpoly.jobs.job import Job
    from dpoly.models.model import load_model
    from dpoly.monitor.report import write_report

    if options["loss"]:
        options["loss"] = options["loss"].lower().replace("-", "_")
    job = Job.of(**given(options))
    for target in filter(None, (output, report)):
        check_target(target, overwrite)
    warm = load_model(warm_start) if warm_start else None
    source = reader.open(data, like=warm).source()
    held = reader.open(validation, like=source.schema).source() if validation else None
    reader.check_options_used()
    name = name or output.rpartition("/")[2]
    checkpoints = Checkpoints(checkpoint or f"{output}.checkpoint", job, rescue=not checkpoint)
    with computing(where, progress, "dpoly") as backend:
        progress.status("loading the data")
        result = fit(
            backend,
            source,
            job,
            validation=held,
            warm=warm,
            observers=[progress],
            name=name,
            checkpoints=checkpoints,
            score_holdout=bool(report),
        )
        result.model.save(output)
    if report:
        write_report(report, name, result.model, result.history, result.holdout)
    return {"model": output, **result.summary(), "report": report}

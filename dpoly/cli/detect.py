"""dpoly detect."""

import time
from typing import Any

import click

from dpoly.cli.common import computing, on_cluster, overwrite, reports, run_of
from dpoly.cli.pedestrians import object_option
from dpoly.errors import DpolyError


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("photos", metavar="PHOTO...", nargs=-1, required=True)
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="A .csv, .tsv, .parquet or .zarr to write."
)
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="Keep boxes of at least this probability [by the model].",
)
@click.option(
    "--suppress/--no-suppress",
    default=True,
    help="Merge overlapping windows into one box, or list each [merge].",
)
@click.option("--draw", metavar="FOLDER", help="Write each photograph there, with its boxes.")
@click.option("--boxes", metavar="FILE", help="Score against these true boxes: a table, or Pascal VOC files.")
@object_option
@click.option(
    "--min-height",
    type=float,
    metavar="PIXELS",
    help="Of the smallest object to look for [as in training].",
)
@overwrite
@on_cluster
@reports
def detect(
    model_file: str,
    photos: tuple[str, ...],
    output: str,
    kind: str | None,
    where: Any,
    progress: Any,
    **options: Any,
) -> dict[str, Any]:
    """Find people, or the model's own objects, in photographs.

    A PHOTO is a file, a folder, a glob or a URL. OUT has the columns image, xmin, ymin, xmax, ymax and score.
    """
    from dpoly.files import absolute
    from dpoly.jobs.detect import Detection, find_photographs
    from dpoly.jobs.outputs import check_output, write_predictions
    from dpoly.models.model import load_model
    from dpoly.vision.detector import Detector

    if kind and not options["boxes"]:
        raise DpolyError("--object picks the true boxes to score against. Give --boxes, or leave it out.")
    if options["boxes"] and absolute(options["boxes"]) == absolute(output):
        raise DpolyError("The output would replace the true boxes. Give it another name.")
    detector = Detector.of(load_model(model_file))
    check_output(output, options["overwrite"])
    job = Detection(detector, find_photographs(photos, options["draw"]), kind=kind, **options)
    with computing(where, progress, run := run_of(photos, output)) as backend:
        start = time.perf_counter()
        write_predictions(output, job.batches(backend, progress), options["overwrite"])
        run.result = job.summary
    return {**job.summary, "output": output, "seconds": time.perf_counter() - start}

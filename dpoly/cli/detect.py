"""The command `dpoly detect`, which finds objects in photographs with a trained network."""

import time
from typing import Any

import click

from dpoly.cli.common import computing, new_run, on_cluster, overwrite, reports
from dpoly.cli.declare import FOLDER, PATH, Topic, option, subcommand
from dpoly.cli.pedestrians import object_option
from dpoly.errors import DpolyError
from dpoly.options import Section


@subcommand(
    Topic.PHOTOGRAPHS,
    "dpoly detect people.dpoly photos -o found.csv --draw drawn",
    "dpoly detect people.dpoly scenes/test -o found.csv --boxes scenes/test/boxes.csv",
)
@click.argument("model_file", metavar="MODEL", type=PATH)
@click.argument("photos", metavar="PHOTO...", type=PATH, nargs=-1, required=True)
@option(
    "-o",
    "--output",
    section=Section.COMMON,
    type=PATH,
    required=True,
    metavar="OUT",
    help="Write the boxes to this file. Its ending chooses the format: .csv, .tsv, .parquet or .zarr.",
)
@option(
    "--threshold",
    section=Section.COMMON,
    type=float,
    metavar="P",
    help="Keep the boxes whose probability is at least P.",
    shown_default="0.4 if the training store was made with --mine, and otherwise 0.75",
)
@option(
    "--draw",
    section=Section.COMMON,
    type=FOLDER,
    metavar="FOLDER",
    help="Write a copy of each photograph to this folder, with its boxes drawn on it.",
)
@option(
    "--min-height",
    section=Section.OBJECTS,
    type=float,
    metavar="PIXELS",
    help="Look for objects of at least this height. A higher value saves time on large photographs.",
    shown_default="about the height of the smallest training boxes",
)
@option(
    "--suppress/--no-suppress",
    section=Section.OBJECTS,
    default=True,
    help="Merge overlapping windows into one box for each object (non-maximum suppression), or list every window.",
    shown_default="--suppress",
)
@option(
    "--boxes",
    section=Section.OBJECTS,
    type=PATH,
    metavar="FILE",
    help="Score the detections against the true boxes in this CSV table, Pascal VOC file or folder of such files.",
)
@object_option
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
    """Find people or other objects in photographs.

    MODEL is a network that was trained on a store from `dpoly pedestrians`. A PHOTO is a file, a folder, a glob or a
    URL. The output has one row for each box, with the columns image, xmin, ymin, xmax, ymax and score.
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
    with computing(where, progress, run := new_run(photos, output)) as backend:
        start = time.perf_counter()
        write_predictions(output, job.batches(backend, progress), options["overwrite"])
        run.result = job.summary
    return {**job.summary, "output": output, "seconds": time.perf_counter() - start}

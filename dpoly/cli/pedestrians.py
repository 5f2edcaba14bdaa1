"""The command `dpoly pedestrians`, which makes a detector's training and test stores from photographs."""

import time
from typing import Any

import click

from dpoly.cli.common import choice, computing, new_run, on_cluster, overwrite, reports
from dpoly.cli.declare import FOLDER, Topic, option, subcommand
from dpoly.cli.importing import image_size
from dpoly.errors import DpolyError
from dpoly.options import Section

# With --mine, this many rounds of hard-negative mining are run unless --rounds is given.
ROUNDS = 2
object_option = option(
    "--object",
    "kind",
    section=Section.OBJECTS,
    metavar="NAME",
    help="Use only the true boxes with this object name in Pascal VOC files, or in a table's label or class column.",
    shown_default="person in Pascal VOC files, and every box in a table",
)


@subcommand(
    Topic.PHOTOGRAPHS,
    "dpoly pedestrians scenes stores --mine",
    "dpoly pedestrians scenes stores --mine --object coin --window 48x48 --examples 1200",
)
@click.argument("scenes", type=click.Path(exists=True, file_okay=False))
@click.argument("out", type=FOLDER)
@option(
    "--examples",
    section=Section.COMMON,
    type=click.IntRange(8, 10**7),
    default=200_000,
    metavar="N",
    help="Cut this many patches in all, half for each store. The rows that --mine adds are extra.",
    shown_default=200_000,
)
@option(
    "--mine",
    section=Section.COMMON,
    is_flag=True,
    help="Train a network and add its false alarms to train.zarr as negative examples (hard-negative mining), which "
    "gives a better model for `dpoly detect`.",
)
@option(
    "--rounds",
    section=Section.COMMON,
    type=click.IntRange(1, 10),
    metavar="N",
    help="Repeat the mining of --mine this many times.",
    shown_default=ROUNDS,
)
@option(
    "--dtype",
    section=Section.COMMON,
    type=choice("int8", "float32"),
    default="float32",
    help="Store the features in this type. The type int8 rounds each feature to 256 levels.",
    shown_default="float32",
)
@option(
    "--seed",
    section=Section.COMMON,
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Seed every random choice with this number.",
    shown_default=0,
)
@option(
    "--window",
    section=Section.OBJECTS,
    callback=image_size,
    metavar="HxW",
    help="Cut patches of this height and width in pixels around each object. Both must be multiples of 8.",
    shown_default="88x40",
)
@object_option
@option(
    "--mirror/--no-mirror",
    section=Section.OBJECTS,
    default=True,
    help="Flip half of the object patches from left to right. Turn this off for objects such as signs, whose mirror "
    "image is not an example of the object.",
    shown_default="--mirror",
)
@overwrite
@on_cluster
@reports
def pedestrians(
    scenes: str,
    out: str,
    examples: int,
    seed: int,
    dtype: str,
    mine: bool,
    rounds: int | None,
    window: Any,
    kind: str | None,
    mirror: bool,
    overwrite: bool,
    where: Any,
    progress: Any,
) -> dict[str, Any]:
    """Make training and test stores for a detector of people or other objects.

    Each row holds the histograms of oriented gradients (HoG) of one patch, which shows an object or background. The
    defaults follow the pedestrian experiment of the GECO paper. The folder SCENES holds train/ and test/, each with
    people/, backgrounds/, and boxes.csv or Pascal VOC XML files. The command writes OUT/train.zarr and OUT/test.zarr.
    """
    from dpoly.jobs.pedestrians import Recipe, build, geometry_for, read_splits

    if rounds and not mine:
        raise DpolyError("--rounds is for mining. Add --mine, or leave it out.")
    start, splits = time.perf_counter(), read_splits(scenes, out, overwrite, kind)
    geometry = geometry_for(splits["train"], window)
    recipe = Recipe(examples, seed, geometry, mirror, (rounds or ROUNDS) * mine, dtype == "int8")
    with computing(where, progress, new_run(scenes, out)) as backend:
        summary = build(backend, splits, out, recipe, overwrite, progress)
    return {**summary, "seconds": time.perf_counter() - start}

"""dpoly pedestrians."""

import time
from typing import Any

import click

from dpoly.cli.common import choice, computing, on_cluster, overwrite, reports, run_of
from dpoly.cli.importing import image_size
from dpoly.errors import DpolyError

ROUNDS = 2
object_option = click.option(
    "--object",
    "kind",
    metavar="NAME",
    help="The boxes to take, by their VOC name or label column [person in VOC, else all].",
)


@click.command()
@click.argument("scenes", type=click.Path(exists=True, file_okay=False))
@click.argument("out")
@click.option(
    "--examples",
    type=click.IntRange(8, 10**7),
    default=200_000,
    metavar="N",
    help="Rows of both stores together [200000].",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="[0]")
@click.option(
    "--dtype", type=choice("int8", "float32"), default="float32", help="Of the stored features [float32]."
)
@click.option(
    "--mine", is_flag=True, help="Add the mistakes of a trained network to train.zarr, for `dpoly detect`."
)
@click.option("--rounds", type=click.IntRange(1, 10), metavar="N", help=f"Of that mining [{ROUNDS}].")
@click.option(
    "--window", callback=image_size, metavar="HxW", help="The patch around an object, in pixels [88x40]."
)
@object_option
@click.option(
    "--mirror/--no-mirror", default=True, help="Whether an object's mirror image is one too [it is]."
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
    """Make the paper's pedestrian data from photographs, or like data for another object.

    Writes OUT/train.zarr and OUT/test.zarr. SCENES holds train/ and test/, each with people/,
    backgrounds/, and boxes.csv or Pascal VOC XML files.
    """
    from dpoly.jobs.pedestrians import Recipe, build, geometry_for, read_splits

    if rounds and not mine:
        raise DpolyError("--rounds is for mining. Add --mine, or leave it out.")
    start, splits = time.perf_counter(), read_splits(scenes, out, overwrite, kind)
    geometry = geometry_for(splits["train"], window)
    recipe = Recipe(examples, seed, geometry, mirror, (rounds or ROUNDS) * mine, dtype == "int8")
    with computing(where, progress, run_of(scenes, out)) as backend:
        summary = build(backend, splits, out, recipe, overwrite, progress)
    return {**summary, "seconds": time.perf_counter() - start}

"""dpoly pedestrians."""

import time
from typing import Any

import click

from dpoly.cli.common import choice, computing, on_cluster, overwrite, reports, run_of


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
@overwrite
@on_cluster
@reports
def pedestrians(
    scenes: str, out: str, examples: int, seed: int, dtype: str, overwrite: bool, where: Any, progress: Any
) -> dict[str, Any]:
    """Make the paper's pedestrian data from photographs.

    Writes OUT/train.zarr and OUT/test.zarr. SCENES holds train/ and test/, each with people/,
    backgrounds/, and boxes.csv or Pascal VOC XML files.
    """
    from dpoly.jobs.pedestrians import build, read_splits

    start, splits = time.perf_counter(), read_splits(scenes, out, overwrite)
    with computing(where, progress, run_of(scenes, out)) as backend:
        summary = build(backend, splits, out, examples, seed, overwrite, progress, dtype == "int8")
    return {**summary, "seconds": time.perf_counter() - start}

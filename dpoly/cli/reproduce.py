"""The command `dpoly reproduce`, which runs an experiment from `dpoly.experiments`."""

from typing import Any

import click

from dpoly.cli.common import choice, overwrite, reports
from dpoly.cli.declare import FOLDER, Topic, option, subcommand
from dpoly.errors import DpolyError
from dpoly.options import Section

EXPERIMENTS = ("pedestrians", "overspecification", "linearization", "convergence", "sigmoid")


@subcommand(Topic.OTHER, "dpoly reproduce convergence --quick", "dpoly reproduce pedestrians --data scenes")
@click.argument("experiment", type=choice(*EXPERIMENTS))
@option(
    "-o",
    "--output",
    section=Section.COMMON,
    type=FOLDER,
    default="reproduced",
    metavar="DIR",
    help="Write the figure (EXPERIMENT.png) and the numbers (EXPERIMENT.json) to this folder.",
    shown_default="reproduced",
)
@option(
    "--quick",
    section=Section.COMMON,
    is_flag=True,
    help="Run a tiny version, only to check that the experiment runs. Its results say little about the claims.",
)
@option(
    "--data",
    section=Section.COMMON,
    type=FOLDER,
    metavar="DIR",
    help="Read the pedestrians experiment's data from this folder, which holds either the photographs or the stores "
    "that `dpoly pedestrians` made from them.",
)
@option(
    "--seed",
    section=Section.COMMON,
    type=click.IntRange(0, 2**31),
    default=0,
    metavar="N",
    help="Seed every random choice with this number.",
    shown_default=0,
)
@overwrite
@reports
def reproduce(
    experiment: str, output: str, quick: bool, data: str | None, seed: int, overwrite: bool, progress: Any
) -> dict[str, Any]:
    """Run an experiment from the GECO paper, and report whether its claims held.

    The paper is "On the Computational Efficiency of Training Neural Networks" by Livni, Shalev-Shwartz and Shamir
    (2014). The models are trained in this process.
    """
    from dpoly.experiments import lab

    if data and experiment != "pedestrians":
        raise DpolyError(f"{experiment} makes its own data. Leave --data out.")
    return lab.reproduce(experiment, output, quick, seed, data, overwrite, progress)

"""dpoly reproduce."""

from typing import Any

import click

from dpoly.cli.common import choice, overwrite, reports
from dpoly.errors import DpolyError

EXPERIMENTS = ("pedestrians", "overspecification", "linearization", "convergence", "sigmoid")


@click.command()
@click.argument("experiment", type=choice(*EXPERIMENTS))
@click.option(
    "-o", "--output", default="reproduced", metavar="DIR", help="For the figure and the numbers [reproduced]."
)
@click.option("--quick", is_flag=True, help="A tiny size, to see that it runs. Its verdicts mean little.")
@click.option(
    "--data", metavar="DIR", help="For pedestrians: the photographs, or what `dpoly pedestrians` wrote."
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, metavar="N", help="[0]")
@overwrite
@reports
def reproduce(
    experiment: str, output: str, quick: bool, data: str | None, seed: int, overwrite: bool, progress: Any
) -> dict[str, Any]:
    """Run one of the paper's experiments in this process, and say whether its claims held."""
    from dpoly.experiments import lab

    if data and experiment != "pedestrians":
        raise DpolyError(f"{experiment} makes its own data. Leave --data out.")
    return lab.reproduce(experiment, output, quick, seed, data, overwrite, progress)

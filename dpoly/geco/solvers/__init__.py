"""The solvers, one in each file. A solver's `step` adds units to a network and then refits it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Solver:
    """`revises` tells whether later steps can move or drop the units that earlier steps chose."""

    module: str
    revises: bool

    @property
    def step(self) -> Callable[..., Any]:
        """Imported on first use, so that the command line can list the solvers without loading NumPy."""
        return importlib.import_module(self.module).step


SOLVERS = {
    "refined": Solver("dpoly.geco.solvers.refined", revises=True),
    "corrective": Solver("dpoly.geco.solvers.corrective", revises=False),
    "greedy": Solver("dpoly.geco.solvers.greedy", revises=False),
}

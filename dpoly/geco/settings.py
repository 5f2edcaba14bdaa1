"""What a user can ask of a fit."""

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

from dpoly.errors import DpolyError, check_number

MAX_NEURONS = 2000
CHOICES: dict[str, tuple[Any, ...]] = {
    "depth": (2, 3),
    "solver": ("refined", "corrective", "greedy"),
    "eigensolver": ("auto", "krylov", "power"),
    "tensor_step": ("alternating", "paper"),
    "whiten": (True, False),
    "early_stopping": (True, False),
    "certify": ("auto", True, False),
}
# Kind, lowest and highest value, and the word that may stand for a number.
_RANGES: dict[str, tuple[type, float, float, tuple[Any, ...]]] = {
    "n_neurons": (numbers.Integral, 0, MAX_NEURONS, ()),
    "alpha": (numbers.Real, 0, 1e12, ("auto",)),
    "linear_alpha": (numbers.Real, 0, 1e12, ("auto",)),
    "block_size": (numbers.Integral, 1, MAX_NEURONS, ("auto",)),
    "tau": (numbers.Real, 1e-6, 1 - 1e-6, ()),
    "delta": (numbers.Real, 1e-12, 1 - 1e-6, ()),
    "tol": (numbers.Real, 0, 1, ("auto",)),
    "max_iter": (numbers.Integral, 1, math.inf, ()),
    "seed": (numbers.Integral, 0, 2**63 - 1, ()),
}


@dataclass(frozen=True)
class Settings:
    """See `GECOClassifier` for the meaning of each."""

    n_neurons: int = 40
    depth: int = 2
    alpha: float | str = "auto"
    linear_alpha: float | str = "auto"
    solver: str = "refined"
    whiten: bool = True
    block_size: int | str = "auto"
    eigensolver: str = "auto"
    tensor_step: str = "alternating"
    tau: float = 0.1
    delta: float = 0.1
    tol: float | str = "auto"
    max_iter: int = 1000
    early_stopping: bool = False
    certify: bool | str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name in CHOICES and value not in CHOICES[name]:
                raise DpolyError(
                    f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, not {value!r}."
                )
            if name in _RANGES:
                check_number(name, value, *_RANGES[name])
        if self.solver == "corrective" and self.depth == 3:
            raise DpolyError(
                "The corrective solver refits a matrix, so it has depth 2 only. Use refined or greedy."
            )
        if self.tensor_step == "paper" and self.depth == 2:
            raise DpolyError("tensor_step chooses cubes, which only depth 3 has. Set depth to 3.")
        if self.tensor_step != "paper" and (self.tau, self.delta) != (Settings.tau, Settings.delta):
            raise DpolyError("tau and delta belong to the paper's tensor step. Set tensor_step to 'paper'.")
        if self.certify is True and (self.solver, self.depth) != ("refined", 2):
            raise DpolyError(
                "A duality gap exists only for the refined solver at depth 2. Leave certify out."
            )

    def block(self, default: int) -> int:
        """The most units that one greedy step adds."""
        return default if self.block_size == "auto" else int(self.block_size)

"""Running one experiment, and writing its figure and its numbers."""

import importlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from dpoly.errors import require
from dpoly.files import atomic_write, check_target

T = TypeVar("T")


@dataclass(frozen=True)
class Lab:
    """What an experiment is given: the command's options, an empty Matplotlib figure, and a progress display."""

    quick: bool
    seed: int
    data: str | None
    folder: str
    figure: Any
    progress: Any

    def size(self, full: T, quick: T) -> T:
        """Chooses between a parameter's value for the full experiment and its value for a --quick run."""
        return quick if self.quick else full


def claim(text: str, held: Any, found: str) -> dict[str, Any]:
    """The record of one claim of the paper: its text, whether it held, and the measurements in words."""
    return {"claim": text, "held": bool(held), "found": found}


def timed(function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Calls the function, and returns its result and the seconds that it took."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def reproduce(
    name: str, folder: str, quick: bool, seed: int, data: str | None, overwrite: bool, progress: Any
) -> dict[str, Any]:
    """Runs the experiment `name`, writes NAME.png and NAME.json to the folder, and returns the verdicts."""
    files = {"figure": f"{folder}/{name}.png", "numbers": f"{folder}/{name}.json"}
    figure = require("matplotlib.figure", "reproduce").Figure(figsize=(10.5, 3.9), layout="constrained")
    for location in files.values():
        check_target(location, overwrite)
    run = importlib.import_module(f"dpoly.experiments.{name}").run
    numbers, seconds = timed(run, Lab(quick, seed, data, folder, figure, progress))
    with atomic_write(files["figure"], overwrite) as file:
        figure.savefig(file, format="png", dpi=100)
    with atomic_write(files["numbers"], overwrite) as file:
        file.write(
            json.dumps(
                {"quick": quick, "seed": seed, **numbers}, indent=1, default=lambda a: a.tolist()
            ).encode()
        )
    return {"claims": numbers["claims"], **files, "seconds": seconds}

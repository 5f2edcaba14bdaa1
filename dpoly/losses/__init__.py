"""The losses. A new one is a file here with a subclass of `base.Loss`, and one entry in `LOSSES`.

Entries are imported on first use, so that the command line can list them without loading NumPy.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from dpoly.errors import DpolyError

if TYPE_CHECKING:
    from dpoly.losses.base import Loss

# The losses of each task. The first is the task's default.
LOSSES = {
    "classify": {
        "logistic": "dpoly.losses.logistic:Logistic",
        "squared_hinge": "dpoly.losses.hinge:SquaredHinge",
        "squared": "dpoly.losses.squared:SquaredMargin",
    },
    "regress": {
        "squared": "dpoly.losses.squared:Squared",
        "huber": "dpoly.losses.huber:Huber",
        "quantile": "dpoly.losses.quantile:Quantile",
        "poisson": "dpoly.losses.tweedie:Poisson",
        "gamma": "dpoly.losses.tweedie:Gamma",
        "tweedie": "dpoly.losses.tweedie:Tweedie",
    },
    "multilabel": {
        "logistic": "dpoly.losses.multilabel:LogisticLabels",
        "squared_hinge": "dpoly.losses.multilabel:SquaredHingeLabels",
        "squared": "dpoly.losses.multilabel:SquaredLabels",
    },
}


def default_loss(task: str) -> str:
    return next(iter(LOSSES[task]))


def make_loss(task: str, name: str, parameters: Mapping[str, Any]) -> "Loss":
    """Each field of the loss is set from the fit's parameter of the same name."""
    if name not in LOSSES[task]:
        purpose = "For several labels" if task == "multilabel" else f"To {task}"
        raise DpolyError(f"{purpose}, loss must be one of {', '.join(LOSSES[task])}, not {name!r}.")
    kind = pkgutil.resolve_name(LOSSES[task][name])
    return kind(**{each.name: parameters[each.name] for each in fields(kind)})

"""The loss functions, and the registry `LOSSES` that gives each a name.

To add a loss:

1. Subclass `base.Loss` (or `base.ClassLoss` for classification) at the top level of an importable module.
    `base.py` has an example, and says which methods to write.
2. Add `"name": "module:Class"` to `LOSSES` under its task, here or at run time. Then `loss="name"` or
    `--loss name` selects it.
3. If the loss has parameters, make it a frozen dataclass, and give `geco.settings.Settings` an option with
    the same name as each field.

A saved model records only the loss's name, so every process that uses the model needs the same entry in
`LOSSES`. Loss objects are pickled by reference, so the workers of a cluster must be able to import the
module. Workers that apply a saved model may also look the loss up by name. If the module adds its own entry
when it is imported, `dask worker --preload MODULE` meets both needs.

The entries are strings that are imported on first use, so that the command line can list them without loading
NumPy.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from dpoly.errors import DpolyError

if TYPE_CHECKING:
    from dpoly.losses.base import Loss

# For each task, the name of each loss and its class as "module:Class". The first entry is the task's default.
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
    """Creates the loss that is registered as `name` for `task`.

    Each dataclass field of the loss is set from the entry of the same name in `parameters`, the fit's
    settings.
    """
    if name not in LOSSES[task]:
        purpose = "For several labels" if task == "multilabel" else f"To {task}"
        raise DpolyError(f"{purpose}, loss must be one of {', '.join(LOSSES[task])}, not {name!r}.")
    kind = pkgutil.resolve_name(LOSSES[task][name])
    return kind(**{each.name: parameters[each.name] for each in fields(kind)})

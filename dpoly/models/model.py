"""A model: a function of features, with the names and labels that make it usable, and its file."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from dpoly.errors import DpolyError
from dpoly.files import Location
from dpoly.linalg.krylov import Floats
from dpoly.models import explain
from dpoly.models.archive import read_archive, write_archive
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema
from dpoly.models.vanishing import Vanishing

FORMAT = 1
FUNCTIONS: dict[str, Any] = {"polynomial": Polynomial, "vanishing": Vanishing}


@dataclass(frozen=True)
class Model:
    """`task` is "classify", "regress" or "transform". `flat` tells whether the target was one column.

    `parameters` are those that the fit was given, and `result` what it reported.
    """

    function: Any
    schema: Schema
    task: str
    loss: str | None
    classes: NDArray[Any] | None
    flat: bool
    parameters: dict[str, Any]
    result: dict[str, Any]

    @property
    def kind(self) -> str:
        return next(name for name, kind in FUNCTIONS.items() if isinstance(self.function, kind))

    @property
    def has_probabilities(self) -> bool:
        return self.loss == "logistic"

    def decision(self, X: Array) -> Floats:
        """The raw predictions: (rows,) for two classes or a flat target, else (rows, outputs)."""
        raw = self.function.raw(X)
        return raw[:, 0] if self.flat and raw.shape[1] == 1 else raw

    def predict(self, X: Array) -> NDArray[Any]:
        return self.predictions_of(self.decision(X))

    def probabilities(self, X: Array) -> Floats:
        return self.probabilities_of(self.decision(X))

    def transform(self, X: Array) -> Floats:
        return self.function.transform(X)

    def attributions(self, X: Array) -> Floats:
        parts = explain.attributions(self.function, X)
        return parts[..., 0] if self.flat and parts.shape[2] == 1 else parts

    def predictions_of(self, decision: Floats) -> NDArray[Any]:
        return decision if self.classes is None else self.classes[codes_of(decision)]

    def probabilities_of(self, decision: Floats) -> Floats:
        """(rows, classes)."""
        if not self.has_probabilities:
            raise DpolyError("Only a classifier trained with the logistic loss gives probabilities.")
        if decision.ndim == 1:
            return expit(np.column_stack([-decision, decision]))
        return softmax(decision, axis=1) if len(decision) else decision

    def save(self, location: Location) -> None:
        write_archive(location, "model", FORMAT, {"function_kind": self.kind, **asdict(self)})


def codes_of(decision: Floats) -> NDArray[np.intp]:
    """The index of each row's predicted class."""
    return (decision > 0).astype(np.intp) if decision.ndim == 1 else decision.argmax(axis=1)


def load_model(location: Location) -> Model:
    def build(data: dict[str, Any]) -> Model:
        function = FUNCTIONS[data["function_kind"]].from_json(data["function"])
        rest = (data[key] for key in ("task", "loss", "classes", "flat", "parameters", "result"))
        model = Model(function, Schema.from_json(data["schema"]), *rest)
        model.transform(np.zeros((1, model.schema.width)))  # fails if the arrays do not fit together
        return model

    return read_archive(location, "model", FORMAT, build)

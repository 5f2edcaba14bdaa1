"""A model: a function of features, with the names and labels that make it usable, and its file."""

import io
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError
from dpoly.files import Location, filesystem
from dpoly.linalg.krylov import Floats
from dpoly.losses import make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class
from dpoly.models import explain
from dpoly.models.archive import dump_archive, parse_archive, read_archive, write_archive
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema
from dpoly.models.vanishing import Vanishing

FORMAT = 1
CHECKPOINT_FORMAT = 2
CHECKPOINT_FILE = "checkpoint.dpoly"
FUNCTIONS: dict[str, Any] = {"polynomial": Polynomial, "vanishing": Vanishing}


@dataclass(frozen=True)
class Model:
    """`task` is "classify", "regress" or "transform". `flat` tells whether the target was one column.

    `parameters` are those that the fit was given, and `result` what it reported. `ranges` is the lowest and the
    highest value of each feature in training, (2, features), where the file has them.
    """

    function: Any
    schema: Schema
    task: str
    loss: str | None
    classes: NDArray[Any] | None
    flat: bool
    parameters: dict[str, Any]
    result: dict[str, Any]
    ranges: Floats | None = None

    @property
    def cube_alpha(self) -> float | None:
        """The penalty on cubes, or None if none were admitted. Where a file does not give it, it was alpha."""
        return self.result.get("cube_alpha", self.result["alpha"] if self.parameters["depth"] == 3 else None)

    @property
    def kind(self) -> str:
        return next(name for name, kind in FUNCTIONS.items() if isinstance(self.function, kind))

    @property
    def loss_function(self) -> Loss | None:
        return None if self.loss is None else make_loss(self.task, self.loss, self.parameters)

    @property
    def has_probabilities(self) -> bool:
        return self.loss_function is not None and self.loss_function.has_probabilities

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
        if self.classes is not None:
            return self.classes[highest_class(np.atleast_2d(decision.T))]
        return decision if self.loss_function is None else self.loss_function.inverse_link(decision)

    def probabilities_of(self, decision: Floats) -> Floats:
        """(rows, classes)."""
        if self.loss_function is None or not self.has_probabilities:
            raise DpolyError("Only a classifier trained with the logistic loss gives probabilities.")
        return self.loss_function.inverse_link(decision)

    def content(self) -> dict[str, Any]:
        """What the model's file holds."""
        return {"function_kind": self.kind, **asdict(self)}

    @classmethod
    def from_content(cls, data: dict[str, Any]) -> "Model":
        function = FUNCTIONS[data["function_kind"]].from_json(data["function"])
        rest = {key: data[key] for key in ("task", "loss", "classes", "flat", "parameters", "result")}
        model = cls(function, Schema.from_json(data["schema"]), **rest, ranges=data.get("ranges"))
        model.transform(np.zeros((1, model.schema.width)))  # This fails if the arrays do not fit together.
        return model

    def save(self, location: Location) -> None:
        write_archive(location, "model", FORMAT, self.content())

    def to_bytes(self) -> bytes:
        dump_archive(file := io.BytesIO(), "model", FORMAT, self.content())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        return parse_archive(data, "The pickled estimator", {"model": (FORMAT, cls.from_content)})


def load_model(location: Location) -> Model:
    """From a model's file, or the best model so far from a checkpoint's file or folder."""

    def from_checkpoint(content: dict[str, Any]) -> Model:
        if "model" not in content:
            raise DpolyError(
                f"{location} is a checkpoint of format 1, which holds no model. Resume the fit from it with "
                "`dpoly train --checkpoint`; with --max-seconds that is quick."
            )
        return Model.from_content(content["model"])

    readers = {"model": (FORMAT, Model.from_content), "checkpoint": (CHECKPOINT_FORMAT, from_checkpoint)}
    return read_archive(model_file(location), readers)


def model_file(location: Location) -> Location:
    """The location itself, or the file in it if it is a checkpoint's folder."""
    fs, path = filesystem(location)
    return f"{location}/{CHECKPOINT_FILE}" if fs.isfile(f"{path}/{CHECKPOINT_FILE}") else location

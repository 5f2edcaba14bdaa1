"""A model: a function of features, with the names and labels that make it usable, and its file."""

import io
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from dpoly.errors import DpolyError
from dpoly.files import Location, filesystem
from dpoly.linalg.krylov import Floats
from dpoly.losses import make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class
from dpoly.models import explain
from dpoly.models.archive import dump_archive, parse_archive, read_archive, write_archive
from dpoly.models.curves import Curved, Curves
from dpoly.models.effects import Decomposition
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema
from dpoly.models.vanishing import Vanishing

FORMAT = 2
CHECKPOINT_FORMAT = 2
MAX_FEATURES = 2**27  # This is beyond what any fit could hold.
CHECKPOINT_FILE = "checkpoint.dpoly"
FUNCTIONS: dict[str, Any] = {"polynomial": Polynomial, "curves": Curved, "vanishing": Vanishing}


@dataclass(frozen=True)
class Model:
    """`task` is "classify", "multilabel", "regress" or "transform". `flat` tells whether the target was one column.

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
    def format(self) -> int:
        """The lowest format that holds the model, so that earlier versions of dpoly read whatever they can."""
        in_first = self.task != "multilabel" and self.loss not in ("poisson", "gamma", "tweedie")
        return self.schema.format if in_first and self.curves is None else FORMAT

    @property
    def curves(self) -> Curves | None:
        return self.function.curves if isinstance(self.function, Curved) else None

    @property
    def by_column(self) -> bool:
        """Whether an estimator's attributes describe source columns. Otherwise they describe encoded features."""
        from_frame = self.schema.is_encoded and self.schema.reading.get("frame")
        return self.curves is not None or bool(
            from_frame or self.schema.many_values or self.schema.has_vectors
        )

    @property
    def polynomial(self) -> Polynomial:
        """The network of a model that `dpoly train` made, on the features or on the levels of its curves."""
        return self.function if self.curves is None else self.function.polynomial

    def plain_polynomial(self) -> Polynomial:
        if self.curves is not None:
            raise DpolyError(
                "A model with curves is no polynomial of its features, so it has no form of squares alone. Export it "
                "with `dpoly export --raw`, or with to_onnx."
            )
        return self.function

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
        if self.by_column:
            return self.explanations(X)
        parts = explain.attributions(self.function, X)
        return parts[..., 0] if self.flat and parts.shape[2] == 1 else parts

    def explanations(self, X: Array) -> Floats:
        """(rows, source columns + 1), with a third axis where `decision` has a second."""
        parts = self.decomposition.explain(X)
        return parts[..., 0] if self.flat and parts.shape[2] == 1 else parts

    @cached_property
    def decomposition(self) -> Decomposition:
        if self.kind == "vanishing":
            raise DpolyError(
                "This is a VCA model. Only what `dpoly train` writes can be explained by column."
            )
        return Decomposition(self.polynomial, self.schema, self.curves, self.ranges)

    @property
    def explanation_names(self) -> list[str]:
        """The source columns, and last a name for the baseline that none of them has."""
        names, baseline = [column.name for _, column in self.schema.placed()], "baseline"
        while baseline in names:
            baseline += "_"
        return [*names, baseline]

    def importances(self) -> Floats | None:
        """Shares by source column or by feature, as `by_column` says. None for a checkpoint without curves."""
        if not self.by_column:
            return explain.importances(self.polynomial)
        if self.decomposition.is_plain:
            shares = explain.importances(self.polynomial)
            return None if shares is None else self.decomposition.by_column(shares)
        sizes = np.sqrt(self.decomposition.by_column(self.decomposition.variances()))
        return sizes / (sizes.sum() or 1.0)

    def predictions_of(self, decision: Floats, threshold: float | None = None) -> NDArray[Any]:
        """The second of two classes, or a label, is given where its probability is above `threshold`."""
        decision = decision - self.cut(threshold)
        if self.classes is not None:
            return self.classes[highest_class(np.atleast_2d(decision.T))]
        if self.task == "multilabel":
            return (decision > 0).astype(np.int64)
        return decision if self.loss_function is None else self.loss_function.inverse_link(decision)

    def cut(self, threshold: float | None) -> float:
        """The raw prediction that has the probability `threshold`."""
        if threshold is None:
            return 0.0
        if not self.has_probabilities or self.classes is not None and len(self.classes) > 2:
            raise DpolyError(
                "A threshold is a probability, for two classes or several labels with the logistic loss. Leave it out."
            )
        return float(logit(threshold))

    @property
    def output_names(self) -> list[Any]:
        """The classes, or the targets' names or numbers: one for each column of the raw prediction."""
        if self.classes is not None:
            return self.classes.tolist()[len(self.classes) == 2 :]
        targets, count = self.schema.targets or (), self.polynomial.n_outputs
        return list(targets if len(targets) == count else range(count))

    def probabilities_of(self, decision: Floats) -> Floats:
        """(rows, classes)."""
        if self.loss_function is None or not self.has_probabilities:
            raise DpolyError("Only a classifier trained with the logistic loss gives probabilities.")
        return self.loss_function.inverse_link(decision)

    def content(self) -> dict[str, Any]:
        """What the model's file holds."""
        rest = asdict(replace(self, schema=Schema(0)))
        return {"function_kind": self.kind, **rest, "schema": self.schema.to_json()}

    @classmethod
    def from_content(cls, data: dict[str, Any]) -> "Model":
        function = FUNCTIONS[data["function_kind"]].from_json(data["function"])
        rest = {key: data[key] for key in ("task", "loss", "classes", "flat", "parameters", "result")}
        model = cls(function, Schema.from_json(data["schema"]), **rest, ranges=data.get("ranges"))
        inputs = model.curves.inputs if model.curves else ()
        parts: list[Any] = [model.schema, *(model.schema.columns or ()), *inputs]
        claimed = max(each.width for each in parts)
        if claimed > MAX_FEATURES:
            raise ValueError(f"it claims {claimed:,} features, and the limit is {MAX_FEATURES:,}")
        model.transform(np.zeros((1, model.schema.width)))  # This fails if the arrays do not fit together.
        return model

    def save(self, location: Location, overwrite: bool = True) -> None:
        write_archive(location, "model", self.format, self.content(), overwrite)

    def to_bytes(self) -> bytes:
        dump_archive(file := io.BytesIO(), "model", self.format, self.content())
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

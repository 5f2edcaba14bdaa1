"""A model: a function of a table's values, with the names and labels that make it usable, and its file."""

import io
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from dpoly import migrations
from dpoly.columns.date import Date
from dpoly.columns.number import Number
from dpoly.columns.text import match_names
from dpoly.errors import DpolyError
from dpoly.files import Location, filesystem
from dpoly.linalg.krylov import Floats
from dpoly.losses import make_loss
from dpoly.losses.base import Loss
from dpoly.losses.coding import highest_class
from dpoly.migrations import FORMAT
from dpoly.models import explain
from dpoly.models.archive import dump_archive, parse_archive, read_archive, write_archive
from dpoly.models.curves import Curves, Input
from dpoly.models.deep import Deep
from dpoly.models.deep_effects import DeepDecomposition
from dpoly.models.drift import TrainingProfile
from dpoly.models.effects import Decomposition
from dpoly.models.encoding import Encoding
from dpoly.models.intervals import Spread
from dpoly.models.network import Array
from dpoly.models.polynomial import Polynomial
from dpoly.models.sampled_effects import Sampled
from dpoly.models.schema import Schema
from dpoly.models.support import Support
from dpoly.models.vanishing import Vanishing
from dpoly.options import Shares

MAX_FEATURES = 2**27  # This is beyond what any fit could hold.
CHECKPOINT_FILE = "checkpoint.dpoly"
FUNCTIONS: dict[str, Any] = {"polynomial": Polynomial, "deep": Deep, "vanishing": Vanishing}


@dataclass(frozen=True)
class Model:
    """`task` is "classify", "multilabel", "regress" or "transform". `flat` tells whether the target was one column.

    `parameters` are those that the fit was given, and `result` what it reported. `ranges` is the lowest and the
    highest training value of each feature that is a number, (2, numbers). No raw prediction is below `floor`, which
    has a value for each output. A regression's `spread` gives its intervals, and a table's `profile` tells drift.
    The methods take the values of the schema's columns.
    """

    function: Any
    encoding: Encoding
    task: str
    loss: str | None
    classes: NDArray[Any] | None
    flat: bool
    parameters: dict[str, Any]
    result: dict[str, Any]
    ranges: Floats | None = None
    floor: Floats | None = None
    spread: Spread | None = None
    profile: TrainingProfile | None = None
    support: Support | None = None
    lineage: dict[str, Any] | None = None  # This has what a warm start needs to know of the fit.
    format: int = FORMAT  # This is the format of the file that it was read from.

    @property
    def kind(self) -> str:
        return next(name for name, kind in FUNCTIONS.items() if type(self.function) is kind)

    @property
    def known_rows(self) -> int:
        """The rows that it has learnt from, with those of earlier fits that made-up rows stood for."""
        return int((self.lineage or self.result)["rows"])

    @property
    def last_validation(self) -> dict[str, Any] | None:
        """Its validation scores, or else those of the latest model that it went on from and that had some."""
        return self.result.get("validation") or (self.lineage or {}).get("validation")

    @property
    def schema(self) -> Schema:
        return self.encoding.schema

    @property
    def curves(self) -> Curves | None:
        return self.encoding.curves

    def has_log_link(self, form: str) -> bool:
        """For a regression that is written in another `form`, which knows only the identity and the log link."""
        probes = np.array([-2.0, 0.5, 3.0])
        if (
            not (is_log := np.allclose(linked := self.predictions_of(probes), np.exp(probes)))
            and (linked != probes).any()
        ):
            raise DpolyError(
                f"{form} has the identity or the log link, and the loss {self.loss!r} has another."
            )
        return is_log

    def with_offset_from(self, name: str | None) -> "Model":
        """The model that reads its offset from the column of this name, or with None the one whose offset is 0."""
        if (place := self.schema.offset_place) is None:
            raise DpolyError("The model was fitted without an offset. Leave it out, or fit with one.")
        columns, profile = list(self.schema.all_columns), self.profile
        offset = columns.pop(place)
        if name is None:
            histograms = profile.histograms if profile else ()
            profile = profile and replace(profile, histograms=(*histograms[:place], *histograms[place + 1 :]))
        elif match_names([name], [column.name for column in columns])[0] is None:
            columns.insert(place, replace(offset, name=name))
        else:
            raise DpolyError(f"{name!r} is a feature of the model, so it cannot also be the offset.")
        encoding = replace(self.encoding, schema=self.schema.with_columns(columns))
        return replace(self, encoding=encoding, profile=profile)

    def plain_polynomial(self) -> Polynomial:
        if self.schema.offset_place is not None:
            raise DpolyError(
                "The layered form has no offset. Export the model without --layered, or with to_onnx."
            )
        if self.curves is not None:
            raise DpolyError(
                "A model with curves is no polynomial of its features, so it has no form of squares alone. Export it "
                "without --layered, or with to_onnx. For the layered form, train with --no-curves or curves=False."
            )
        return self.function

    @cached_property
    def loss_function(self) -> Loss | None:
        return None if self.loss is None else make_loss(self.task, self.loss, self.parameters)

    @property
    def has_probabilities(self) -> bool:
        return self.loss_function is not None and self.loss_function.has_probabilities

    def raw(self, X: Array) -> Floats:
        """(rows, outputs)."""
        return self.within_bounds(self._of_features(self.function.raw, X) + self.schema.offsets(X))

    def within_bounds(self, outputs: Floats) -> Floats:
        """The function's outputs as raw predictions: none is below the floor, and quantiles are in order."""
        outputs = outputs if self.floor is None else np.maximum(outputs, self.floor)
        return np.sort(outputs, axis=1) if len(self.quantiles) > 1 else outputs

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self.loss_function.quantiles if self.loss_function else ()

    @property
    def n_targets(self) -> int:
        """Those of a regression."""
        return 1 if len(self.quantiles) > 1 else self.function.n_outputs

    def centre_and_guide(self, raw: Floats) -> tuple[Floats, Floats]:
        """For each target, the value around which its interval lies, and the one on which its spread depends most."""
        if len(self.quantiles) > 1:
            return raw.mean(axis=1, keepdims=True), raw[:, -1:] - raw[:, :1]
        return self.predictions_of(raw), raw

    @property
    def lowest_targets(self) -> Floats | None:
        """No interval reaches below these."""
        return np.zeros(1) if self.loss_function and self.loss_function.has_log_link else self.floor

    def interval_factors(self, coverage: float) -> Floats:
        """As `Spread.factors`. Refuses a model without intervals, and a coverage that is no probability."""
        Shares().check("The coverage", [coverage])
        if self.task != "regress":
            raise DpolyError("Only a regression has prediction intervals. A classifier has probabilities.")
        if self.spread is None:
            raise DpolyError(
                "This model has no intervals. It is a checkpoint or comes from an earlier dpoly, or its fit had no "
                "validation rows, for want of time or rows or with --no-score. Train it again."
            )
        return self.spread.factors(coverage)

    def raw_and_interval(self, X: Array, coverage: float) -> Floats:
        """(rows, outputs + 2 targets): the raw predictions, and then each target's lower and upper end."""
        factors, lowest = self.interval_factors(coverage), self.lowest_targets

        spread, function = cast(Spread, self.spread), self.function
        both = self._of_features(
            lambda x: np.hstack([function.raw(x), spread.of_features(x, function.center)]), X
        )
        raw = self.within_bounds(both[:, : function.n_outputs] + self.schema.offsets(X))
        centres, guides = self.centre_and_guide(raw)
        ends = centres[..., None] + spread.of_rows(both[:, function.n_outputs :], guides)[..., None] * factors
        ends = ends if lowest is None else np.maximum(ends, lowest[:, None])
        return np.hstack([raw, ends.reshape(len(raw), factors.size)])

    def interval(self, X: Array, coverage: float) -> Floats:
        """(rows, 2), or for several targets (rows, targets, 2)."""
        ends = self.raw_and_interval(X, coverage)[:, self.function.n_outputs :]
        return ends if self.n_targets == 1 else ends.reshape(len(ends), self.n_targets, 2)

    def _of_features(self, function: Callable[[Array], Floats], X: Array) -> Floats:
        """The features may be far more than the values, so they are made for a few rows at a time."""
        step = (
            2**16 if self.encoding.is_sparse or hasattr(X, "indptr") else max(2**23 // self.encoding.width, 1)
        )
        return np.concatenate(
            [function(self.encoding(X[i : i + step])) for i in range(0, max(X.shape[0], 1), step)]
        )

    def decision(self, X: Array) -> Floats:
        """The raw predictions: (rows,) for two classes or a flat target, else (rows, outputs)."""
        return self.decision_of(self.raw(X))

    def decision_of(self, raw: Floats) -> Floats:
        return raw[:, 0] if self.flat and raw.shape[1] == 1 else raw

    def predict(self, X: Array) -> NDArray[Any]:
        return self.predictions_of(self.decision(X))

    def probabilities(self, X: Array) -> Floats:
        return self.probabilities_of(self.decision(X))

    def transform(self, X: Array) -> Floats:
        return self._of_features(self.function.transform, X)

    def attributions(self, X: Array) -> Floats:
        """For columns of numbers without curves, the parts are measured from the prediction at the training mean."""
        if not self.decomposition.is_plain or self.schema.has_vectors:
            return self.explanations(X)
        parts = explain.attributions(self.function.shallow, self.encoding(X))
        if isinstance(self.decomposition, DeepDecomposition):
            parts += self.decomposition.stack_parts(X)
        return self._as_parts(parts)

    def explanations(self, X: Array) -> Floats:
        """(rows, source columns + 1), with a third axis where `decision` has a second."""
        parts = self.decomposition.explain(X)
        if (place := self.schema.offset_place) is not None:
            parts[:, place] = self.schema.offsets(X)
        return self._as_parts(parts)

    def _as_parts(self, parts: Floats) -> Floats:
        """Where the floor holds a prediction up, its columns' parts shrink alike, so that they still sum to it."""
        if self.floor is not None:
            parts[:, -1] = np.maximum(base := parts[:, -1].copy(), self.floor)
            total = parts[:, :-1].sum(axis=1)
            wanted = np.maximum(base + total, self.floor) - parts[:, -1]
            parts[:, :-1] *= np.divide(
                wanted, total, out=np.ones_like(total), where=base + np.minimum(total, 0) < self.floor
            )[:, None]
        if len(self.quantiles) > 1:
            parts = np.take_along_axis(parts, parts.sum(axis=1, keepdims=True).argsort(axis=2), 2)
        return parts[..., 0] if self.flat and parts.shape[2] == 1 else parts

    @cached_property
    def decomposition(self) -> Decomposition | DeepDecomposition:
        if self.kind == "vanishing":
            raise DpolyError(
                "This is a VCA model. Only what `dpoly train` writes can be explained by column."
            )
        kind = DeepDecomposition if self.kind == "deep" else Decomposition
        return kind(self.function, self.encoding, self.ranges, self.points)

    @property
    def points(self) -> dict[int, Floats]:
        """By the position of each column of single numbers or dates, its training values at evenly spaced ranks."""
        pairs = enumerate(
            zip(self.schema.all_columns, self.profile.histograms, strict=True) if self.profile else ()
        )
        return {
            j: np.array(own.points)
            for j, (column, own) in pairs
            if isinstance(column, Date | Number) and own and own.points
        }

    def left_out(self, pairs: Sequence[tuple[int, int, float]]) -> float:
        """The share of the raw prediction's variance that the curves and these of `strongest_pairs` leave out."""
        parts = self.decomposition
        sampled = (
            parts
            if isinstance(parts, Sampled)
            else Sampled(self.function, self.encoding, self.ranges, self.points)
        )
        return sampled.left_out([(i, j) for i, j, _ in pairs])

    @property
    def explanation_names(self) -> list[str]:
        """The source columns, and last a name for the baseline that none of them has."""
        names, baseline = [column.name for column in self.schema.all_columns], "baseline"
        while baseline in names:
            baseline += "_"
        return [*names, baseline]

    def importances(self) -> Floats:
        """For each source column, the root mean square of all terms that hold it, as a share."""
        return self.decomposition.by_column(self.decomposition.importances())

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
        """The classes, the quantiles, or the targets' names or numbers: one for each column of the raw prediction."""
        if self.classes is not None:
            return self.classes.tolist()[len(self.classes) == 2 :]
        if len(self.quantiles) > 1:
            return list(self.quantiles)
        targets, count = self.schema.targets or (), self.function.n_outputs
        return list(targets if len(targets) == count else range(count))

    def probabilities_of(self, decision: Floats) -> Floats:
        """(rows, classes)."""
        if self.loss_function is None or not self.has_probabilities:
            raise DpolyError("Only a classifier trained with the logistic loss gives probabilities.")
        return self.loss_function.inverse_link(decision)

    def content(self) -> dict[str, Any]:
        """What the model's file holds."""
        encoding, rest = self.encoding, asdict(replace(self, encoding=Encoding(Schema(0))))
        del rest["encoding"], rest["format"]
        curves = encoding.curves and list(map(asdict, encoding.curves.inputs))
        encoded = {
            "schema": self.schema.to_json(),
            "curves": curves,
            "fills": encoding.fills,
            "limits": encoding.limits,
        }
        return {"function_kind": self.kind, **rest, **encoded}

    @classmethod
    def from_content(cls, data: dict[str, Any]) -> "Model":
        function = FUNCTIONS[data["function_kind"]].from_json(data["function"])
        curves = data["curves"] and Curves(tuple(Input(**each) for each in data["curves"]))
        encoding = Encoding(schema := Schema.from_json(data["schema"]), curves, data["fills"], data["limits"])
        if (claimed := max(schema.width, schema.n_features, encoding.width)) > MAX_FEATURES:
            raise ValueError(f"it claims {claimed:,} features, and the limit is {MAX_FEATURES:,}")
        keys = ("task", "loss", "classes", "flat", "parameters", "result", "ranges", "floor")
        spread, profile = data.get("spread"), data.get("profile")
        parts: dict[str, Any] = {
            "support": data.get("support") and Support(**data["support"]),
            "spread": spread and Spread(**spread),
            "profile": profile and TrainingProfile.from_json(profile),
        }
        model = cls(
            function, encoding, **{key: data[key] for key in keys}, **parts, lineage=data.get("lineage")
        )
        model.transform(np.zeros((1, schema.width)))  # This fails if the arrays do not fit together.
        return model

    def save(self, location: Location, overwrite: bool = True) -> None:
        write_archive(location, "model", FORMAT, self.content(), overwrite)

    def to_bytes(self) -> bytes:
        dump_archive(file := io.BytesIO(), "model", FORMAT, self.content())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        return parse_archive(data, "The pickled estimator", {"model": (FORMAT, _from_file)})


def _from_file(content: dict[str, Any]) -> Model:
    return replace(Model.from_content(migrations.model(content, content["format"])), format=content["format"])


def load_model(location: Location) -> Model:
    """From a model's file, or the best model so far from a checkpoint's file or folder."""

    def from_checkpoint(content: dict[str, Any]) -> Model:
        if (saved := migrations.checkpoint(content, content["format"])["model"]) is None:
            raise DpolyError(
                f"{location} is an early checkpoint, which holds no model. Resume the fit from it with "
                "`dpoly train --checkpoint`; with --max-seconds that is quick."
            )
        return Model.from_content(saved)

    readers = {"model": (FORMAT, _from_file), "checkpoint": (FORMAT, from_checkpoint)}
    return read_archive(model_file(location), readers)


def model_file(location: Location) -> Location:
    """The location itself, or the file in it if it is a checkpoint's folder."""
    fs, path = filesystem(location)
    return f"{location}/{CHECKPOINT_FILE}" if fs.isfile(f"{path}/{CHECKPOINT_FILE}") else location

"""A complete model: a fitted function, the encoding of its columns, and its labels. It can be saved and loaded."""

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
from dpoly.losses import LOSSES, make_loss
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
from dpoly.options import Fractions

# A model file that claims more features than this is refused as damaged, since no fit could hold so many.
MAX_FEATURES = 2**27
CHECKPOINT_FILE = "checkpoint.dpoly"
# The class of each kind of fitted function, by the name that model files store.
FUNCTIONS: dict[str, Any] = {"polynomial": Polynomial, "deep": Deep, "vanishing": Vanishing}


@dataclass(frozen=True)
class Model:
    """A fitted model. Its methods take X as the values of the schema's columns, before they are encoded.

    - `function` is the fitted function of the features: a `Polynomial`, a `Deep` or a `Vanishing`.
    - `encoding` turns the columns' values into the function's features.
    - `task` is "classify", "multilabel", "regress" or "transform", and `loss` is the name of the loss.
    - `classes` are the class labels, if the task is "classify".
    - `flat` tells whether a single output is returned with the shape (rows,) and not (rows, 1).
    - `parameters` are the settings that the fit was given, and `result` the figures that it reported.
    - `ranges` has the lowest and the highest training value of each numeric feature, as (2, numeric features).
    - `floor` has, for each output, a lower bound that is applied to the raw prediction.
    - `spread` is the model of a regression's errors, which gives its prediction intervals.
    - `profile` has histograms of a table's training columns, against which drift is measured.
    - `support` has the number and the weight of the training rows at each knot and category.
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
    # What a later warm start needs to know about this fit, such as the number of rows seen so far.
    lineage: dict[str, Any] | None = None
    # The version of the file format that the model was read from.
    format: int = FORMAT

    @property
    def kind(self) -> str:
        return next(name for name, kind in FUNCTIONS.items() if type(self.function) is kind)

    @property
    def known_rows(self) -> int:
        """The number of rows that the model has learnt from.

        After a warm start on new rows alone, it includes the rows of earlier fits, which synthetic rows
        represented.
        """
        return int((self.lineage or self.result)["rows"])

    @property
    def last_validation(self) -> dict[str, Any] | None:
        """The model's validation scores, or else the latest scores among the models that it was warm-started from."""
        return self.result.get("validation") or (self.lineage or {}).get("validation")

    @property
    def schema(self) -> Schema:
        return self.encoding.schema

    @property
    def curves(self) -> Curves | None:
        return self.encoding.curves

    def has_log_link(self, form: str) -> bool:
        """Whether a regression's link is the logarithm, as opposed to the identity. Any other link is refused.

        The exporters support only these two links. `form` names the export format in the error message.
        """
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
        """Return a copy of the model that reads its offset from the column `name`, or has no offset if that is None."""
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
        """Return the function for export in layered form, and refuse a model with an offset or curves."""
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
        if self.loss is None:
            return None
        if self.loss not in LOSSES[self.task]:
            raise DpolyError(
                f"The model was trained with the loss {self.loss!r}, which is not registered in this process. "
                "Import the module that registers it first."
            )
        return make_loss(self.task, self.loss, self.parameters)

    @property
    def has_probabilities(self) -> bool:
        return self.loss_function is not None and self.loss_function.has_probabilities

    def raw(self, X: Array) -> Floats:
        """Return the raw predictions, of shape (rows, outputs), with any offset and floor applied."""
        return self.within_bounds(self._of_features(self.function.raw, X) + self.schema.offsets(X))

    def within_bounds(self, outputs: Floats) -> Floats:
        """Raise the function's outputs to the floor, if there is one, and sort quantiles so that they do not cross."""
        outputs = outputs if self.floor is None else np.maximum(outputs, self.floor)
        return np.sort(outputs, axis=1) if len(self.quantiles) > 1 else outputs

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self.loss_function.quantiles if self.loss_function else ()

    @property
    def n_targets(self) -> int:
        """The number of targets of a regression. Several quantiles count as one target."""
        return 1 if len(self.quantiles) > 1 else self.function.n_outputs

    def centre_and_guide(self, raw: Floats) -> tuple[Floats, Floats]:
        """Return the centre of each target's prediction interval, and the *guide* from which its width is predicted.

        They are the prediction and the raw prediction. With several quantiles, they are the quantiles' mean
        and the distance between the outermost two. Both have the shape (rows, targets).
        """
        if len(self.quantiles) > 1:
            return raw.mean(axis=1, keepdims=True), raw[:, -1:] - raw[:, :1]
        return self.predictions_of(raw), raw

    @property
    def lowest_targets(self) -> Floats | None:
        """The lower bound on each target's prediction interval: 0 with a log link, and otherwise the floor or None."""
        return np.zeros(1) if self.loss_function and self.loss_function.has_log_link else self.floor

    def interval_factors(self, coverage: float) -> Floats:
        """Return the multiples of a row's spread at which its prediction interval begins and ends, (targets, 2).

        It refuses a model that has no intervals, and a coverage that is not between 0 and 1.
        """
        Fractions().check("The coverage", [coverage])
        if self.task != "regress":
            raise DpolyError("Only a regression has prediction intervals. A classifier has probabilities.")
        if self.spread is None:
            raise DpolyError(
                "This model has no intervals. It is a checkpoint or comes from an earlier dpoly, or its fit had no "
                "validation rows, for want of time or rows or with --no-score. Train it again."
            )
        return self.spread.factors(coverage)

    def raw_and_interval(self, X: Array, coverage: float) -> Floats:
        """Return the raw predictions followed by each target's lower and upper end, as (rows, outputs + 2 targets)."""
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
        """Return the ends of the prediction intervals, of shape (rows, 2), or (rows, targets, 2) for several
        targets.
        """
        ends = self.raw_and_interval(X, coverage)[:, self.function.n_outputs :]
        return ends if self.n_targets == 1 else ends.reshape(len(ends), self.n_targets, 2)

    def _of_features(self, function: Callable[[Array], Floats], X: Array) -> Floats:
        """Encode X and apply `function` to the features.

        The features can take far more memory than X does, so the rows are processed in batches.
        """
        step = (
            2**16 if self.encoding.is_sparse or hasattr(X, "indptr") else max(2**23 // self.encoding.width, 1)
        )
        return np.concatenate(
            [function(self.encoding(X[i : i + step])) for i in range(0, max(X.shape[0], 1), step)]
        )

    def decision(self, X: Array) -> Floats:
        """Return the raw predictions, of shape (rows,) for two classes or a 1-D target, and otherwise (rows,
        outputs).
        """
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
        """Return each column's contribution to the raw prediction, and last a baseline, shaped as in `explanations`.

        For numeric columns without curves, the baseline is the raw prediction at the training mean. For any
        other model the result is that of `explanations`.
        """
        if not self.decomposition.is_plain or self.schema.has_vectors:
            return self.explanations(X)
        parts = explain.attributions(self.function.shallow, self.encoding(X))
        if isinstance(self.decomposition, DeepDecomposition):
            parts += self.decomposition.stack_parts(X)
        return self._as_parts(parts)

    def explanations(self, X: Array) -> Floats:
        """Return each source column's contribution to the raw prediction, and last the baseline.

        The shape is (rows, source columns + 1), with a third axis for the outputs unless `decision` is 1-D.
        """
        parts = self.decomposition.explain(X)
        if (place := self.schema.offset_place) is not None:
            parts[:, place] = self.schema.offsets(X)
        return self._as_parts(parts)

    def _as_parts(self, parts: Floats) -> Floats:
        """Adjust the columns' contributions so that they sum to the final raw prediction.

        Where the floor raises a prediction, all its contributions are scaled by one factor. Quantiles are put
        in rising order, and the axis of a single flat output is dropped.
        """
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
        """The function split into a curve for each input and a surface for each pair, which explanations use."""
        if self.kind == "vanishing":
            raise DpolyError(
                "This is a VCA model. Only what `dpoly train` writes can be explained by column."
            )
        kind = DeepDecomposition if self.kind == "deep" else Decomposition
        return kind(self.function, self.encoding, self.ranges, self.points)

    @property
    def points(self) -> dict[int, Floats]:
        """The training values at evenly spaced quantiles of each number or date column, by the column's position."""
        pairs = enumerate(
            zip(self.schema.all_columns, self.profile.histograms, strict=True) if self.profile else ()
        )
        return {
            j: np.array(own.points)
            for j, (column, own) in pairs
            if isinstance(column, Date | Number) and own and own.points
        }

    def left_out(self, pairs: Sequence[tuple[int, int, float]]) -> float:
        """Return the fraction of the raw prediction's variance that the curves and the given pairs do not explain.

        `pairs` is a result of the decomposition's `strongest_pairs`.
        """
        parts = self.decomposition
        sampled = (
            parts
            if isinstance(parts, Sampled)
            else Sampled(self.function, self.encoding, self.ranges, self.points)
        )
        return sampled.left_out([(i, j) for i, j, _ in pairs])

    @property
    def explanation_names(self) -> list[str]:
        """The names of the source columns, followed by "baseline", with underscores added if a column has that name."""
        names, baseline = [column.name for column in self.schema.all_columns], "baseline"
        while baseline in names:
            baseline += "_"
        return [*names, baseline]

    def importances(self) -> Floats:
        """For each source column, the root mean square of all terms that involve it, scaled so that they sum to 1."""
        return self.decomposition.by_column(self.decomposition.importances())

    def predictions_of(self, decision: Floats, threshold: float | None = None) -> NDArray[Any]:
        """Turn raw predictions into class labels, or into predicted targets by the inverse link.

        With a `threshold`, the second of two classes, or each of several labels, is predicted where its
        probability exceeds that threshold.
        """
        decision = decision - self.cut(threshold)
        if self.classes is not None:
            return self.classes[highest_class(np.atleast_2d(decision.T))]
        if self.task == "multilabel":
            return (decision > 0).astype(np.int64)
        return decision if self.loss_function is None else self.loss_function.inverse_link(decision)

    def cut(self, threshold: float | None) -> float:
        """Return the raw prediction (the logit) that corresponds to the probability `threshold`, or 0 for None."""
        if threshold is None:
            return 0.0
        if not self.has_probabilities or self.classes is not None and len(self.classes) > 2:
            raise DpolyError(
                "A threshold is a probability, for two classes or several labels with the logistic loss. Leave it out."
            )
        return float(logit(threshold))

    @property
    def output_names(self) -> list[Any]:
        """A name for each column of the raw prediction: a class, a quantile, or a target's name or position.

        A model of two classes has one column, which is named after the second class.
        """
        if self.classes is not None:
            return self.classes.tolist()[len(self.classes) == 2 :]
        if len(self.quantiles) > 1:
            return list(self.quantiles)
        targets, count = self.schema.targets or (), self.function.n_outputs
        return list(targets if len(targets) == count else range(count))

    def probabilities_of(self, decision: Floats) -> Floats:
        """Turn raw predictions into class probabilities, of shape (rows, classes)."""
        if self.loss_function is None or not self.has_probabilities:
            raise DpolyError("Only a classifier trained with the logistic loss gives probabilities.")
        return self.loss_function.inverse_link(decision)

    def content(self) -> dict[str, Any]:
        """Return the dictionary of JSON values and arrays that the model's file stores."""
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
        """Build a model from the dictionary that `content` returns."""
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
        # One row is evaluated as a check, which raises an error if the arrays' shapes do not fit together.
        model.transform(np.zeros((1, schema.width)))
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
    """Build a model from a file's content, after migrating that content from its format to the current one."""
    return replace(Model.from_content(migrations.model(content, content["format"])), format=content["format"])


def load_model(location: Location) -> Model:
    """Read a model file, or the best model so far from a checkpoint's file or folder."""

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
    """Return the checkpoint file inside `location` if that is a checkpoint's folder, and otherwise `location`."""
    fs, path = filesystem(location)
    return f"{location}/{CHECKPOINT_FILE}" if fs.isfile(f"{path}/{CHECKPOINT_FILE}") else location

"""GECOClassifier and GECORegressor."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, RegressorMixin, TransformerMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from dpoly.engine.share import one_blas_thread
from dpoly.errors import DpolyError, check_number
from dpoly.estimators import offsets
from dpoly.estimators.arrays import as_array
from dpoly.estimators.base import Classifier, Estimator, backend_for
from dpoly.estimators.containers import plain_features, row_axis_of
from dpoly.estimators.effects import Effects, effects_of, explanation_frame
from dpoly.estimators.inputs import (
    TextOptions,
    as_amounts,
    has_several_columns,
    is_distributed,
    labelled_source,
    training_source,
    values_for,
)
from dpoly.estimators.parameters import public_estimator
from dpoly.export.layered import LayeredNetwork, layered
from dpoly.export.rating import rating_table
from dpoly.export.raw import export_raw
from dpoly.export.sql import to_sql
from dpoly.files import Location
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import USUAL_COVERAGE, drift
from dpoly.jobs.fit import fit
from dpoly.jobs.inspect import interactions
from dpoly.losses import LOSSES, make_loss
from dpoly.models.effects import USUAL_PAIRS
from dpoly.models.model import Model
from dpoly.monitor.progress import Progress
from dpoly.options import OneOf, Option
from dpoly.prepass.offsets import with_offset
from dpoly.sources.shuffles import in_one_order
from dpoly.sources.source import Source

_OWN_PARAMETERS = {
    **TextOptions.declared(),
    "warm_start": Option(
        False, OneOf(True, False), "Go on from the last fit, on all rows so far or on new ones alone."
    ),
    "verbose": Option(False, OneOf(True, False), "Show progress on standard error."),
}
_SHARED_DOC = """
    PARAMETERS

    Attributes
    ----------
    n_neurons_, alpha_, objective_, n_iter_ : what the fit reached, and in how many steps.
    curves_ : whether the model has curves.
    layers_ : the number of its product layers, which is 0 if it has none.
    shares_ : the number of shares of its stochastic descent, or None if it had none.
    linear_alpha_, cube_alpha_ : the other two penalties. The latter is None where no cubes were admitted.
    frequency_power_ : the one that was used, or None if the features are no sparse counts.
    dtype_ : "int8", "float32" or "float64", as the blocks were kept; None for a model that does not say.
    validation_ : the `metric` and its `score` on validation rows, with other scores; None if no rows validated.
    gap_ : a bound on `objective_` minus the global minimum, or None.
    stop_reason_ : "converged", "max_neurons", "max_iter", "max_seconds" or "early_stopping".
    history_ : a dictionary for each step, with its objective, validation scores, rounds and seconds.
    feature_importances_ : for each column, the root mean square of all terms that hold it, as a share.
"""


class _GECO(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    random_state: Any
    warm_start: bool
    verbose: bool

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        offset: Any = None,
        validation_data: tuple[Any, ...] | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit on any array or frame in this process, or on dask or zarr input on the current client.

        Rows of one of `groups` stay on one side of the validation split. `X_val`, `y_val` and `sample_weight_val`
        take that split's place. They may also be given as `validation_data`, which is (X, y) or (X, y, sample_weight).
        `offset` is a known part of each row's raw prediction, or the name of the column of X that holds it.
        `offset_val` is that of the validation rows.
        """
        if any(each is not None for each in (X_val, y_val, sample_weight_val)):
            if X_val is None or y_val is None or validation_data is not None:
                raise DpolyError("Give the validation rows either as X_val and y_val, or as validation_data.")
            validation_data = X_val, y_val, sample_weight_val
        options = self.get_params()
        warm = self.model_ if options.pop("warm_start") and hasattr(self, "model_") else None
        verbose, seed = options.pop("verbose"), self._seed(options.pop("random_state"))
        text = TextOptions(**{name: options.pop(name) for name in TextOptions.declared()})
        task = "multilabel" if self._task == "classify" and has_several_columns(y) else self._task
        if warm:
            X, column = offsets.for_model(warm.schema, X, offset), warm.parameters.get("offset")
        elif offset is None:
            column = None
        else:
            X, column = offsets.for_fit(X, offset, row_axis_of(X, y, sample_weight, groups))
        if offset_val is not None and (validation_data is None or column is None):
            raise DpolyError("offset_val is for a fit with an offset and validation rows. Leave it out.")
        settings = Settings(task=task, seed=seed, offset=column, **options)
        source = training_source(self, X, y, sample_weight, groups, task, warm.schema if warm else None, text)
        held = None if validation_data is None else _held_out(source, settings, validation_data, offset_val)
        backend = backend_for(X, y, sample_weight, groups, *(validation_data or ()))
        with Progress(quiet=not verbose) as progress:
            result = fit(
                backend,
                source,
                settings,
                validation=held,
                warm=warm,
                observers=[progress],
                name=type(self).__name__,
                # A regression needs validation rows for its intervals, which may take a second fit.
                may_refit=None if task == "regress" and not (warm and warm.spread) else False,
            )
        earlier = getattr(self, "history_", []) if warm else []
        by_step = {record.step: asdict(record) for record in result.history if record.step}
        self.history_ = earlier + list(by_step.values())
        return self._adopt(result.model)

    def _adopt(self, model: Model) -> Self:
        self.n_neurons_ = self._n_features_out = model.result["neurons"]
        self.alpha_, self.objective_, self.gap_ = (model.result[key] for key in ("alpha", "objective", "gap"))
        self.linear_alpha_, self.cube_alpha_ = model.result["linear_alpha"], model.result["cube_alpha"]
        self.frequency_power_ = model.result.get("frequency_power")
        self.shares_ = model.result.get("shares")
        self.validation_ = model.result.get("validation")
        self.dtype_ = model.result.get("dtype")
        self.n_iter_, self.stop_reason_ = model.result["steps"], model.result["stop_reason"]
        self.curves_, self.layers_ = model.curves is not None, model.function.n_layers
        self.__dict__.pop("feature_importances_", None)
        return super()._adopt(model)

    @cached_property
    def feature_importances_(self) -> Any:
        check_is_fitted(self)
        with one_blas_thread():
            shares, place = self.model_.importances(), self.model_.schema.offset_place
        return shares if place is None else np.delete(shares, place)

    def transform(self, X: Any) -> Any:
        """The neurons' activations, (n_rows, n_neurons_)."""
        return self._apply_to_columns("transform", self._with_any_offset(X))

    def attributions(self, X: Any, *, offset: Any = None) -> Any:
        """Each feature's part in each raw prediction, and last the prediction at the training mean.

        (n_rows, n_features + 1), with a third axis for several outputs. The sum over axis 1 is
        `decision_function(X)`, or a regressor's `predict(X)`.
        """
        return self._apply("attributions", X, offset=offset)

    def explain(self, X: Any, *, offset: Any = None) -> Any:
        """A frame with each source column's part in each raw prediction, and last the `baseline`. Lazy for dask input.

        A row sums to `decision_function(X)`, or to a regressor's `predict(X)`, or with a log link to its logarithm.
        With several outputs, the frame's columns are (output, source column).
        """
        check_is_fitted(self)
        X = offsets.for_model(self.model_.schema, X, offset)
        X = in_one_order([plain_features(X, self.model_.schema.reading.get("row_axis"))])[0]
        parts = self._apply_to_columns("explanations", X)
        return explanation_frame(self.model_, parts, X)

    def effects(self, n_pairs: int = USUAL_PAIRS) -> Effects:
        """Each column's curve, and the surfaces of the strongest pairs, on the scale of the raw prediction."""
        check_is_fitted(self)
        check_number("n_pairs", n_pairs, numbers.Integral, 0, math.inf)
        with one_blas_thread():
            return effects_of(self.model_, n_pairs)

    def drift(self, X: Any) -> pd.DataFrame:
        """How each column of X differs from the training rows, the most different first.

        The frame has the population stability index `psi`, the counts of `gaps`, of `unseen` categories and of numbers
        `out_of_range`, and whether the column has `moved` by more than chance explains.
        """
        check_is_fitted(self)
        values, given = values_for(self.model_.schema, self._with_any_offset(X))
        found = drift(backend_for(X), self.model_, Source(given, as_array(values)))
        place, columns = self.model_.schema.offset_place, self.model_.schema.all_columns
        offset = [] if place is None else [columns[place].name]  # It has been given as 0.
        return pd.DataFrame(found).set_index("column").drop(index=offset, errors="ignore")

    def to_onnx(
        self,
        path: Location,
        *,
        dtype: str = "float64",
        interval: float | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write one ONNX graph from raw columns to labels and probabilities, or to the prediction.

        With `interval`, a regression's graph also gives the `lower` and `upper` end for that coverage.
        """
        self._check_writing(path, overwrite)
        export_raw(self.model_, path, dtype, overwrite, interval)

    def to_table(self) -> pd.DataFrame:
        """The rating table: a base, and a term for each band, knot, category and pair, with the rows behind it."""
        check_is_fitted(self)
        return rating_table(self.model_)

    def to_sql(
        self,
        dialect: str = "duckdb",
        table: str | Sequence[str] = "data",
        *,
        keep: Sequence[str] = (),
        offset: str | int | None = None,
    ) -> str:
        """One SELECT for "duckdb", "postgresql" or "sqlite", which gives the `prediction` for each row of `table`.

        `table` may be qualified, as "main.policies" or ("main", "policies"). The columns `keep` are copied before the
        prediction. `offset` names the column that holds the offset, if that is not the model's own, or is 0 for none.
        """
        check_is_fitted(self)
        if not (offset is None or isinstance(offset, str) or offset == 0):
            raise DpolyError(f"The offset of a query is the name of a column, or 0 for none, not {offset!r}.")
        model = (
            self.model_
            if offset is None
            else self.model_.with_offset_from(str(offset) if offset != 0 else None)
        )
        return to_sql(model, dialect, table, [keep] if isinstance(keep, str) else keep)

    def _with_any_offset(self, X: Any) -> Any:
        """For a method whose result does not depend on the offset."""
        check_is_fitted(self)
        return X if self.model_.schema.offset_place is None else offsets.for_model(self.model_.schema, X, 0.0)

    def interactions(self, n: int = 10) -> pd.DataFrame:
        """The n pairs of features whose product has the largest coefficient, in standard deviations.

        With curves there is no coefficient, and a pair's strength is the root mean square of its surface.
        With product layers, it is that of all terms that hold both columns.
        """
        check_is_fitted(self)
        with one_blas_thread():
            found = interactions(self.model_, n)
        return pd.DataFrame(found, columns=None if found else ["first", "second", "strength", "coefficient"])

    def to_layered(self) -> LayeredNetwork:
        """The raw prediction as affine maps and squares only. Its `to_onnx(path)` exports it."""
        check_is_fitted(self)
        schema = self.model_.schema
        return replace(
            layered(self.model_.plain_polynomial()), names=schema.labels() if schema.is_named else None
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


def _held_out(source: Source, settings: Settings, data: tuple[Any, ...], offset: Any) -> Source:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise DpolyError("validation_data must be (X, y) or (X, y, sample_weight).")
    X = data[0]
    if settings.offset is not None:
        X = offsets.for_model(with_offset(source, settings)[0].schema, X, offset, "offset_val")
    return labelled_source(source.schema, X, data[1], data[2] if data[2:] else None)


@public_estimator(Settings, "classify", **_OWN_PARAMETERS)
class GECOClassifier(Classifier, _GECO):
    __doc__ = (
        "A polynomial network for two classes, many classes or several labels a row, which share its neurons.\n"
        + _SHARED_DOC
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@public_estimator(Settings, "regress", **_OWN_PARAMETERS)
class GECORegressor(RegressorMixin, _GECO):
    __doc__ = "A polynomial network for one target or several, which share its neurons.\n" + _SHARED_DOC
    loss: str

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """(n_rows,), or with a column for each of several targets or quantiles. Lazy for dask input."""
        return self._apply("predict", X, offset=offset)

    def predict_interval(self, X: Any, coverage: float = USUAL_COVERAGE, *, offset: Any = None) -> Any:
        """The lower and the upper end between which each row's target lies with the chance `coverage`.

        (n_rows, 2), or (n_rows, n_targets, 2). Lazy for dask input.
        """
        check_is_fitted(self)
        self.model_.interval_factors(coverage)
        return self._apply("interval", X, coverage, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """R², computed where the data is. Several quantiles count as their mean."""
        check_is_fitted(self)
        if any(map(is_distributed, (X, y, sample_weight))) or len(self.model_.quantiles) > 1:
            return self._scores(X, y, sample_weight, offset)["r2"]
        return r2_score(
            as_amounts(self._targets(y)), self.predict(X, offset=offset), sample_weight=sample_weight
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        known = isinstance(self.loss, str) and self.loss in LOSSES["regress"]
        tags.target_tags.positive_only = (
            known and make_loss("regress", self.loss, self.get_params()).has_log_link
        )
        return tags

"""What all estimators share: taking any kind of array in, applying a model to it, and saving."""

import pickle
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import dask
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data

from dpoly.data.containers import as_array, frame_values, is_from, require_stores
from dpoly.data.source import Source
from dpoly.encoding.alignment import alignment
from dpoly.engine.connect import current_backend
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.files import Location, check_target
from dpoly.jobs import apply
from dpoly.losses import LOSSES, make_loss
from dpoly.models.model import Model
from dpoly.models.schema import Column, Schema

# dpoly finds NaN itself, and names the row and the column.
CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": False}
EMBED_BYTES = 1_000_000  # a larger model is sent to the cluster once, and not with every graph


def is_distributed(value: Any) -> bool:
    return dask.is_dask_collection(value) or is_from("zarr", value)


def backend_for(*values: Any) -> Backend:
    return current_backend() if any(map(is_distributed, values)) else LocalBackend()


def _column_names(X: Any) -> list[str] | None:
    columns = list(getattr(X, "columns", []))
    return columns if columns and all(isinstance(name, str) for name in columns) else None


class Estimator(BaseEstimator):
    """Subclasses fit a `Model`, and hand it to `_adopt`."""

    model_: Model
    _task: ClassVar[str]
    _defaults: ClassVar[dict[str, Any]]

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write the model to a file or URL, for `dpoly.load` and the command line."""
        check_is_fitted(self)
        try:
            check_target(path, overwrite)
        except DpolyError as error:
            raise DpolyError(str(error).replace("--overwrite", "overwrite=True")) from None
        self.model_.save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bytes of the model's file, so that it names none of dpoly's inner modules."""
        state = dict(self.__dict__)
        if "model_" in state:
            state["model_"] = self.model_.to_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Parameters and attributes that are newer than the pickle get their defaults, or come from its model.

        Pickles of format 1 hold a `Model` and its parts as objects, so those classes keep their modules.
        """
        self.__dict__.update({**self._defaults, **state})
        if model := state.get("model_"):
            self._adopt(Model.from_bytes(model) if isinstance(model, bytes) else model)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _adopt(self, model: Model) -> Self:
        self.model_ = model
        self.n_features_in_ = model.schema.width
        self.__dict__.pop("feature_names_in_", None)
        if model.schema.names is not None:
            self.feature_names_in_ = np.array(model.schema.names, dtype=object)
        if model.classes is not None:
            self.classes_ = model.classes
        return self

    @staticmethod
    def _seed(random_state: Any) -> int:
        if isinstance(random_state, int | np.integer):
            return int(random_state)
        return int(check_random_state(random_state).randint(2**31))

    def _source(self, X: Any, y: Any, weight: Any, groups: Any, classify: bool) -> Source:
        """The data of a fit. What is in memory goes through scikit-learn's checks."""
        names = _column_names(X)
        targets = getattr(y, "columns", [getattr(y, "name", None)])
        targets = (
            tuple(targets)
            if all(isinstance(name, str) for name in targets) and not is_distributed(y)
            else None
        )
        if not is_distributed(X):
            X = validate_data(self, X, **CHECKS)
        if y is None and self.__sklearn_tags__().target_tags.required:
            raise DpolyError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if y is not None and not is_distributed(y):
            y = column_or_1d(y, warn=True) if classify else np.asarray(y)
            if classify and y.dtype.kind == "f" and np.isfinite(y).all():
                check_classification_targets(y)
        if weight is not None and not is_distributed(weight) and not is_distributed(X):
            weight = _check_sample_weight(weight, X)
        features, *rest = (None if value is None else as_array(value) for value in (X, y, weight, groups))
        assert features is not None
        columns = names and tuple(map(Column, names))
        return Source(Schema(features.shape[-1], columns or None, targets), features, *rest)

    def _in_order(self, X: Any) -> Any:
        """A frame's columns in the model's order, by name."""
        if (names := _column_names(X)) is None or self.model_.schema.names is None:
            return X
        order = alignment(self.model_.schema, Schema(len(names), tuple(map(Column, names))))
        return X if order is None else X[[names[i] for i in order]]

    def _apply(self, method: str, X: Any) -> Any:
        """`model.<method>(X)`: lazy for dask input, and otherwise a NumPy array."""
        check_is_fitted(self)
        X = self._in_order(X)
        if dask.is_dask_collection(X):
            return self._lazily(method, frame_values(X) if hasattr(X, "columns") else X)
        if is_distributed(X):
            source = Source(Schema(X.shape[-1]), as_array(X))
            return np.concatenate(list(apply.apply(current_backend(), self.model_, source, method)))
        return apply.predict_rows(method, self.model_, 0, validate_data(self, X, reset=False, **CHECKS))

    def _lazily(self, method: str, X: Any) -> Any:
        if X.ndim != 2:
            raise DpolyError(f"X must be a matrix of rows x features, and has the shape {X.shape}.")
        X = X.rechunk({1: -1}) if X.numblocks[1] > 1 else X
        alignment(self.model_.schema, Schema(X.shape[1]))
        example = getattr(self.model_, method)(np.zeros((1, X.shape[1])))[:0]
        model: Any = self.model_
        backend = current_backend()
        require_stores(X, backend)
        if len(pickle.dumps(model)) > EMBED_BYTES:
            model = backend.share(model)
        return X.map_blocks(
            partial(_predict_block, method),
            dask.delayed(model, traverse=False, name=f"dpoly-{dask.base.tokenize(model)}"),
            chunks=(X.chunks[0], *((size,) for size in example.shape[1:])),
            drop_axis=1 if example.ndim == 1 else [],
            new_axis=2 if example.ndim == 3 else None,
            meta=example,
            token="dpoly-predict",
        )

    def _scores(self, X: Any, y: Any, weight: Any) -> dict[str, Any]:
        check_is_fitted(self)
        arrays = (None if value is None else as_array(value) for value in (y, weight))
        features = as_array(self._in_order(X))
        source = Source(
            replace(self.model_.schema, width=features.shape[-1], columns=None), features, *arrays
        )
        return apply.evaluate(backend_for(X, y, weight), self.model_, source).summary()


def _has_probabilities(classifier: "Classifier") -> bool:
    known = isinstance(classifier.loss, str) and classifier.loss in LOSSES["classify"]
    return known and make_loss("classify", classifier.loss, classifier.get_params()).has_probabilities


class Classifier(ClassifierMixin, Estimator):
    loss = "logistic"

    def predict(self, X: Any) -> Any:
        """One label a row. Lazy for dask input."""
        return self._apply("predict", X)

    def decision_function(self, X: Any) -> Any:
        """(n_rows,), positive for `classes_[1]`; with more than two classes (n_rows, n_classes)."""
        return self._apply("decision", X)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """(n_rows, n_classes), in the order of `classes_`."""
        return self._apply("probabilities", X)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, computed where the data is."""
        if any(map(is_distributed, (X, y, sample_weight))):
            return self._scores(X, y, sample_weight)["accuracy"]
        return super().score(X, y, sample_weight)


def _predict_block(method: str, X: Any, model: Model, block_info: Any = None) -> Any:
    start = block_info[0]["array-location"][0][0]
    return apply.predict_rows(method, model, 0 if np.isnan(start) else int(start), X)

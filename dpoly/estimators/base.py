"""The base classes of all estimators, which accept any kind of array, apply a model to it, and save the model."""

import pickle
from functools import partial
from typing import Any, ClassVar, Self

import dask
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import (
    check_array,
    check_is_fitted,
    validate_data,
)

from dpoly import migrations
from dpoly.columns.offset import Offset
from dpoly.engine.connect import current_backend
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.estimators import offsets
from dpoly.estimators.arrays import as_array, frame_array, require_stores
from dpoly.estimators.containers import targets_in_order
from dpoly.estimators.inputs import CHECKS, is_distributed, labelled_source, values_for
from dpoly.files import Location, check_target
from dpoly.jobs import apply
from dpoly.losses import LOSSES, make_loss
from dpoly.models.model import Model
from dpoly.models.novelty import Novelty
from dpoly.models.schema import Schema
from dpoly.readers.frames import is_frame
from dpoly.sources.matching import Conversion, conversion
from dpoly.sources.source import Source

# A model whose pickle has more bytes than this is sent to the cluster once. A smaller model is embedded in
# each dask graph.
EMBED_BYTES = 1_000_000


def backend_for(*values: Any) -> Backend:
    """Return the current client's backend if any of the values is dask or zarr data, and otherwise a local one."""
    return current_backend() if any(map(is_distributed, values)) else LocalBackend()


class Estimator(BaseEstimator):
    """The base of dpoly's estimators. A subclass's `fit` trains a `Model` and passes it to `_adopt`."""

    model_: Model
    _task: ClassVar[str]
    _defaults: ClassVar[dict[str, Any]]

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write the fitted model to a file, which `dpoly.load` and the command line read.

        Parameters
        ----------
        path : str or path-like
            The file or URL to write.
        overwrite : bool, default=False
            Whether to replace an existing file. Otherwise an existing file raises `DpolyError`.
        """
        self._check_writing(path, overwrite)
        self.model_.save(path, overwrite)

    def _check_writing(self, path: Location, overwrite: bool) -> None:
        """Refuse an unfitted estimator or an unusable path, with messages that name Python's option, not the CLI's."""
        check_is_fitted(self)
        try:
            check_target(path, overwrite)
        except DpolyError as error:
            raise DpolyError(str(error).replace("--overwrite", "overwrite=True")) from None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model as the bytes of its file, so that the pickle refers to none of dpoly's inner modules."""
        state = dict(self.__dict__)
        if "model_" in state:
            state["model_"] = self.model_.to_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled estimator, which may come from an earlier version of dpoly.

        Parameters that the pickle lacks get their defaults, and the fitted attributes are set again from its
        model.
        """
        self.__dict__.update({**self._defaults, **state})
        if model := state.get("model_"):
            self._adopt(
                Model.from_bytes(model)
                if isinstance(model, bytes)
                else Model.from_content(migrations.pickled_model(model))
            )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _adopt(self, model: Model) -> Self:
        """Store a fitted model in the estimator, and set scikit-learn's fitted attributes from it."""
        self.model_ = model
        schema = model.schema
        names = [column.name for column in schema.columns or () if not isinstance(column, Offset)]
        # A wide sparse matrix that was fitted with an offset is stored as a single vector column.
        # `n_features_in_` must then count the matrix's columns, and not the schema's.
        is_matrix = not names or not schema.is_named and schema.offset_place == 1 and schema.has_vectors
        self.n_features_in_ = schema.n_features if is_matrix else len(names)
        self.__dict__.pop("feature_names_in_", None)
        if schema.is_named:
            self.feature_names_in_ = np.array(names, dtype=object)
        if model.classes is not None or model.task == "multilabel":
            self.classes_ = np.arange(len(model.output_names)) if model.classes is None else model.classes
        return self

    @staticmethod
    def _seed(random_state: Any) -> int:
        """Turn scikit-learn's `random_state` (an integer, a `RandomState` or None) into an integer seed."""
        if isinstance(random_state, int | np.integer):
            return int(random_state)
        return int(check_random_state(random_state).randint(2**31))

    def _apply(self, method: str, X: Any, *arguments: Any, offset: Any = None) -> Any:
        """Call `model.<method>(X, *arguments)` after adding any offset to X as a column.

        The result is a lazy dask array for dask input, and otherwise a NumPy array.
        """
        check_is_fitted(self)
        return self._apply_to_columns(method, offsets.for_model(self.model_.schema, X, offset), arguments)

    def _apply_to_columns(self, method: str, X: Any, arguments: tuple[Any, ...] = ()) -> Any:
        """Call `model.<method>(X, *arguments)` on an X that already holds the model's offset column, if any."""
        model = self.model_
        was_array = isinstance(X, np.ndarray | list) or scipy.sparse.issparse(X)
        X, given = values_for(model.schema, X)
        if dask.is_dask_collection(X):
            return self._lazily(method, arguments, frame_array(X) if is_frame(X) else X, given)
        if is_distributed(X):
            results = apply.apply(
                current_backend(), model, Source(given, as_array(X)), method, Novelty(), *arguments
            )
            return np.concatenate(list(results))
        if given.columns is None and was_array and model.schema.is_plain and not model.schema.has_vectors:
            X = validate_data(self, X, reset=False, **CHECKS)
        else:
            X = check_array(X, **CHECKS)
        return apply.predict_rows(method, arguments, model, conversion(model.schema, given), 0, X)

    def _lazily(self, method: str, arguments: tuple[Any, ...], X: Any, given: Schema) -> Any:
        """Map the model's method over the row blocks of the dask array X, whose columns `given` describes."""
        if X.ndim != 2:
            raise DpolyError(f"X must be a matrix of rows x features, and has the shape {X.shape}.")
        X = X.rechunk({1: -1}) if X.numblocks[1] > 1 else X
        convert = conversion(self.model_.schema, given)
        example = getattr(self.model_, method)(np.zeros((1, self.model_.schema.width)), *arguments)[:0]
        model: Any = self.model_
        backend = current_backend()
        require_stores(X, backend)
        if len(pickle.dumps(model)) > EMBED_BYTES and hasattr(backend, "as_future"):
            model = backend.as_future(model)
        return X.map_blocks(
            partial(_predict_block, method, arguments, convert),
            dask.delayed(model, traverse=False, name=f"dpoly-{dask.base.tokenize(model)}"),
            chunks=(X.chunks[0], *((size,) for size in example.shape[1:])),
            drop_axis=1 if example.ndim == 1 else [],
            new_axis=2 if example.ndim == 3 else None,
            meta=example,
            token="dpoly-predict",
        )

    def _targets(self, y: Any) -> Any:
        """Return y with its columns in the order of the model's targets."""
        check_is_fitted(self)
        return targets_in_order(y, self.model_.schema.targets)

    def _scores(self, X: Any, y: Any, weight: Any, offset: Any) -> dict[str, Any]:
        """Evaluate the model block by block, on the cluster for distributed data, and return all metrics by name."""
        check_is_fitted(self)
        X = offsets.for_model(self.model_.schema, X, offset)
        source = labelled_source(self.model_.schema, X, y, weight)
        return apply.evaluate(backend_for(X, y, weight), self.model_, source).summary()


def _has_probabilities(classifier: "Classifier") -> bool:
    """Whether the classifier's `loss` parameter names a loss that gives probabilities, as the logistic one does."""
    known = isinstance(classifier.loss, str) and classifier.loss in LOSSES["classify"]
    return known and make_loss("classify", classifier.loss, classifier.get_params()).has_probabilities


class Classifier(ClassifierMixin, Estimator):
    """The methods for prediction and scoring that `GECOClassifier` and `VCAClassifier` share."""

    loss = "logistic"

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_labels)
            One of `classes_` for each row, or with several labels a 0 or 1 for each label.
            For dask input, the result is a lazy dask array.
        """
        return self._apply("predict", X, offset=offset)

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """Compute the raw predictions, which with the logistic loss are logits.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            With two classes, one score that is positive for `classes_[1]`. Otherwise a score for each class or
            label. For dask input, the result is a lazy dask array.
        """
        return self._apply("decision", X, offset=offset)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the probability of each class. This method exists only with the logistic loss.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`. With several labels, each label has a probability of
            its own. For dask input, the result is a lazy dask array.
        """
        return self._apply("probabilities", X, offset=offset)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the logarithm of each class's probability. This method exists only with the logistic loss.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The natural logarithm of `predict_proba(X)`.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset=offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Compute the accuracy. Distributed data is scored on the workers.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        y : array-like of shape (n_rows,) or (n_rows, n_labels)
            The true labels.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        float
            The weighted fraction of the rows that are classified correctly.
        """
        if any(map(is_distributed, (X, y, sample_weight))):
            return self._scores(X, y, sample_weight, offset)["accuracy"]
        return accuracy_score(self._targets(y), self.predict(X, offset=offset), sample_weight=sample_weight)


def _predict_block(
    method: str,
    arguments: tuple[Any, ...],
    convert: Conversion | None,
    X: Any,
    model: Model,
    block_info: Any = None,
) -> Any:
    """Apply the model's method to one block of a dask array.

    The number of the block's first row is passed on, so that error messages can name rows of the whole array.
    """
    start = block_info[0]["array-location"][0][0]
    return apply.predict_rows(method, arguments, model, convert, 0 if np.isnan(start) else int(start), X)

"""What users pass to an estimator, as a `Source` or as features: arrays of any kind, and frames of raw rows."""

from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, column_or_1d, validate_data

from dpoly.data.containers import as_array, is_from
from dpoly.data.frames import features_of, schema_of
from dpoly.data.source import Source
from dpoly.encoding.alignment import alignment
from dpoly.encoding.counting import MAX_VALUES
from dpoly.encoding.frames import (
    arrow_columns,
    column_names,
    is_all_numbers,
    is_frame,
    raw_places,
    refuse_repeated,
)
from dpoly.encoding.labels import label_order, label_texts, labelled_schema, labels_of
from dpoly.encoding.vectors import entry_type
from dpoly.encoding.vocabulary import MAX_WIDTH, Rules
from dpoly.errors import DpolyError
from dpoly.estimators.containers import (
    Labelled,
    paired,
    plain_features,
    plain_values,
    row_axis_of,
    targets_in_order,
)
from dpoly.models.schema import Column, Schema
from dpoly.options import ByName, Number, Options, option

# dpoly finds NaN itself, and names the row and the column.
CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": False}


@dataclass(frozen=True)
class TextOptions(Options):
    """How the text columns of a frame become features."""

    min_count: int | None = option(
        None,
        Number(1, whole=True, words=(None,)),
        "Values that occur less often are pooled; by default, single ones in a column of over 100 values.",
    )
    max_categories: int | None = option(
        None,
        Number(1, MAX_VALUES, whole=True, words=(None,)),
        "The most values of a column that keep a feature of their own. The rest are pooled.",
    )
    hashed: Any = option(
        None, ByName(Number(2, MAX_WIDTH, whole=True)), "The buckets for each column that is to be hashed."
    )


def is_distributed(value: Any) -> bool:
    value = value.X if is_from("anndata", value) else value
    return dask.is_dask_collection(value) or is_from("zarr", value)


def features_for(schema: Schema, X: Any, gaps: bool) -> Any:
    """X as the schema's features. Raw rows are encoded, and labelled features are put in order by their labels."""
    plain = not schema.is_encoded and not schema.reading.get("missing")
    X = _as_frame(plain_features(X), raw=not plain)
    if isinstance(X, Labelled):
        order = alignment(schema, labelled_schema(len(X.labels), X.labels, None, {}))
        return X.array if order is None else X.array[:, order]
    if not is_frame(X):
        return X
    if plain and not schema.is_named and _holds_vectors(X):
        return features_of(X, range(len(X.columns)), schema_of(X, None, Rules("Drop it.", "keep"), {}), gaps)
    if not (plain and is_all_numbers(X)) and (places := raw_places(schema, X)) is not None:
        return features_of(X, places, schema, gaps)
    if (names := column_names(X)) is None or not schema.is_named:
        order = (
            None
            if schema.is_encoded
            else label_order(schema, label_texts(list(X.columns)), names is not None)
        )
        return (
            X
            if order is None
            else X.iloc[:, order].rename(
                columns=dict(zip(X.columns[order], schema.names or (), strict=False))
            )
        )
    refuse_repeated(names, schema.labels())
    order = alignment(schema, Schema(len(names), tuple(map(Column, names))))
    return X if order is None else X[[X.columns[i] for i in order]]


def _holds_vectors(frame: Any) -> bool:
    if not isinstance(frame, pd.DataFrame) or is_all_numbers(frame):
        return False
    return any(entry_type(each.type) for each in arrow_columns(frame.head(100)))


def _as_frame(X: Any, raw: bool) -> Any:
    """An array of objects counts as a frame if it has text, or must be `raw`."""
    if raw and getattr(X, "ndim", 2) == 1:
        raise DpolyError(
            "X has one dimension, and must be a frame of rows. One row of a frame is X.iloc[[i]]."
        )
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OU":
        return pd.DataFrame(X) if raw or any(isinstance(value, str) for value in X.flat) else X
    return X


def training_source(
    estimator: Any,
    X: Any,
    y: Any,
    weight: Any,
    groups: Any,
    task: str,
    gaps: bool = False,
    like: Schema | None = None,
    text: TextOptions | None = None,
) -> Source:
    """The data of a fit. Arrays in memory go through scikit-learn's checks. `like` is an earlier fit's schema."""
    targets = None if is_distributed(y) and not hasattr(y, "to_dask_array") else _target_names(y)
    row_axis = row_axis_of(X, y, weight, groups)
    X, y, weight, groups = paired(X, y, weight, groups, row_axis=row_axis)
    X, text = _as_frame(X, raw=False), text or TextOptions()
    if like is not None and (like.columns is not None or labels_of(like)):
        X, schema = features_for(like, X, gaps), like
        X = X.to_numpy() if isinstance(X, pd.DataFrame) else X
        alignment(like, Schema(np.shape(X)[-1]))
    elif is_frame(X) and (text.hashed or not is_all_numbers(X)):
        rules = Rules("Drop it, or name it in hashed.", "keep", text.max_categories, text.min_count)
        schema = schema_of(X, targets, rules, text.hashed or {})
        X = features_of(X, range(len(X.columns)), schema, gaps, training=True)
    else:
        for name in (name for name, value in text.parameters().items() if value is not None):
            raise DpolyError(f"{name} is for the text columns of a frame, and X has none. Leave it out.")
        names, labels = (
            column_names(X),
            X.labels if isinstance(X, Labelled) else list(X.columns) if is_frame(X) else None,
        )
        X = X.array if isinstance(X, Labelled) else X
        X = X if is_distributed(X) else validate_data(estimator, X, **CHECKS)
        schema = (
            Schema(0, tuple(map(Column, names)), targets)
            if names
            else labelled_schema(0, labels, targets, {})
        )
    features = as_array(X)
    if y is None and estimator.__sklearn_tags__().target_tags.required:
        raise DpolyError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if y is not None and not is_distributed(y):
        y = y.toarray() if scipy.sparse.issparse(y) and task == "multilabel" else y
        y = column_or_1d(y, warn=True) if task == "classify" else np.asarray(y)
        if task == "classify" and y.dtype.kind == "f" and np.isfinite(y).all():
            check_classification_targets(y)
    if weight is not None and not is_distributed(weight) and not is_distributed(X):
        weight = _check_sample_weight(weight, np.empty((features.shape[0], 0)))
    rest = (None if value is None else as_array(value) for value in (y, weight, groups))
    if schema.columns is None and features.cells < features.shape[-1]:
        schema = replace(schema, reading={**schema.reading, "sparse": True})
    if isinstance(row_axis, str):
        schema = replace(schema, reading={**schema.reading, "row_axis": row_axis})
    return Source(replace(schema, width=features.shape[-1]), features, *rest)


def labelled_source(schema: Schema, X: Any, y: Any, weight: Any, gaps: bool) -> Source:
    """Rows to validate or score on, with the schema's features."""
    X, y, weight = paired(
        X, targets_in_order(y, schema.targets), weight, row_axis=schema.reading.get("row_axis")
    )
    features = as_array(features_for(schema, X, gaps))
    y = y.toarray() if scipy.sparse.issparse(y) else y
    rest = (None if value is None else as_array(value) for value in (y, weight))
    return Source(replace(schema, width=features.shape[-1], columns=None), features, *rest)


def has_several_columns(y: Any) -> bool:
    y = plain_values(y)
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, dtype=object).shape
    return len(shape) == 2 and shape[1] > 1


def _target_names(y: Any) -> tuple[str, ...] | None:
    names: list[Any] = column_names(plain_values(y)) or [getattr(y, "name", None)]
    return tuple(names) if all(isinstance(name, str) and name for name in names) else None

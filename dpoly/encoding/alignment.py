"""Matching the features of new data to those of a model."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.encoding.labels import label_order, labels_of, lacking
from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names, name_key


def alignment(wanted: Schema, given: Schema) -> Any:
    """For each of a model's features its column in the data, or -1 for zeros. None if they are in place.

    Features match by name, or by libsvm index. The data may lack categories and indices, but no column. Where the
    model pools values, several features may go to one, so the result is instead a sparse matrix to multiply by.
    """
    if (
        len(windows := {(w["height"], w["width"]) for s in (wanted, given) if (w := s.reading.get("window"))})
        > 1
    ):
        raise DpolyError(
            f"The windows differ: {' and '.join(f'{h}x{w}' for h, w in sorted(windows))}. Give both one --window."
        )
    bases = [schema.reading.get("index_base") for schema in (wanted, given)]
    named = wanted.is_named and given.is_named
    if None not in bases:
        places = np.arange(wanted.width) + bases[0] - bases[1]  # type: ignore[operator]
        places[places >= given.width] = -1
    elif not (named or wanted.is_encoded or given.is_encoded) and (
        order := label_order(wanted, labels_of(given), given.is_named)
    ):
        places = np.array(order)
    elif wanted.columns and given.columns and (named or len(wanted.columns) == len(given.columns)):
        ours, theirs = (
            [(c.name if named else f"x{i}", c) for i, c in enumerate(s.columns or ())]
            for s in (wanted, given)
        )
        places, pools = _places(ours, theirs)
        if wanted.many_values and not np.array_equal(places, np.arange(given.width)):
            pools[places[places >= 0]] = np.flatnonzero(places >= 0)
            kept = np.flatnonzero(pools >= 0)
            entries = np.ones(len(kept), np.float32), (kept.astype(np.int32), pools[kept].astype(np.int32))
            return scipy.sparse.csr_array(entries, (given.width, wanted.width))
    elif wanted.width != given.width:
        raise DpolyError(f"The model takes {wanted.width} features, and the data has {given.width}.")
    else:
        return None
    return None if np.array_equal(places, np.arange(given.width)) else places


def aligned(X: Any, places: Any) -> Any:
    """The dense or CSR features of the data, in the places that `alignment` gave."""
    if places is None:
        return X
    if scipy.sparse.issparse(places):
        return scipy.sparse.csr_array(X) @ places
    X = X[:, np.maximum(places, 0)]
    if hasattr(X, "indptr"):
        return X if places.min() >= 0 else (X * (places >= 0)).tocsr()
    X[:, places < 0] = 0
    return X


def _places(wanted: list[tuple[str, Column]], given: list[tuple[str, Column]]) -> tuple[Any, Any]:
    """The place of each wanted feature, and for each given one the wanted pool of its column. -1 stands for none.

    Columns of one name and kind are matched directly. Any other is looked for by its features' names.
    """
    starts = np.cumsum([0, *(column.width for _, column in given)])
    partners = match_names([name for name, _ in wanted], [name for name, _ in given])
    places: list[Any] = []
    missing, features, pools = [], None, np.full(starts[-1], -1)
    for (name, column), partner in zip(wanted, partners, strict=True):
        if partner is not None and (other := given[partner][1]).kind == column.kind:
            places += [-1 if place is None else starts[partner] + place for place in _matches(column, other)]
            if column.pooled:
                pools[starts[partner] : starts[partner + 1]] = len(places) - 1
            continue
        if features is None:
            labels = ([f for name, column in side for f in column.features(name)] for side in (wanted, given))
            features = match_names(*labels)
        own_features = features[len(places) : len(places) + column.width]
        if None in own_features and partner is not None:
            raise DpolyError(
                f"The column {name!r} is {other.kind} in the data, and {column.kind} in the model. Import the data "
                "with --like."
            )
        missing += [name] * (None in own_features)
        places += own_features
    if missing:
        raise lacking(missing)
    return np.array(places), pools


def _matches(wanted: Column, given: Column) -> Sequence[int | None]:
    if (wanted.categories, wanted.pooled) == (given.categories, given.pooled):
        return range(wanted.width)
    if not wanted.pooled:
        return match_names(wanted.categories or (), given.categories or ())
    return [*map(given.index.get, wanted.categories or ()), given.width - 1 if given.pooled else None]


def warn_of_other_pools(wanted: Schema, given: Schema) -> None:
    """A value that a store has pooled cannot be found again, though the model may know it."""
    ours = {name_key(column.name): column for column in wanted.columns or ()}
    for column in (column for column in given.columns or () if column.pooled):
        if set(ours.get(name_key(column.name), column).categories or ()).difference(column.categories or ()):
            warnings.warn(
                f"The data was imported with a vocabulary of its own, so the values of {column.name!r} that are rare "
                "in it count as unknown to the model. Import it with --like, or give its files.",
                stacklevel=1,
            )
            return

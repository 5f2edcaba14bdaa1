"""Rewrites a model's function for the features of a warm start, which may have more categories and more knots."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.models.curves import Curves, Input
from dpoly.models.encoding import Encoding
from dpoly.models.model import Model
from dpoly.models.polynomial import Polynomial

Indices = Any


def without_forecasts(model: Model) -> Model:
    """Return the model without the knots that its forecasts added, so later dates count as the last training date.

    The model's `spread` is not changed, and still has weights for the removed knots.
    """
    if model.curves is None or model.ranges is None:
        return model
    inputs, kept, highest = [], [], iter(model.ranges[1])
    for each in model.curves.inputs:
        own = np.ones(each.levels, bool)
        if each.knots is not None:
            own[1:-1] = (each.knots[1:] <= next(highest)) | each.banded
            each = replace(each, knots=each.knots[own[:-1]], common=int(own[: each.common].sum()))
        inputs.append(each)
        kept.append(own)
    function, used = model.function, np.concatenate(kept)
    function = function.with_features(
        function.layer[:, used], function.center[used], function.deviation[used]
    )
    return replace(model, function=function, encoding=replace(model.encoding, curves=Curves(tuple(inputs))))


def covering(curves: Curves, model: Model, schema: Any) -> Curves:
    """Adjust a warm start's new `curves` so that they can represent the earlier `model`'s function exactly.

    `schema` is the new data's, and has the model's columns. A number keeps the model's knots, and gains the
    new knots that lie outside their range, or all new knots if those include the model's. Each input leaves
    the same level out of its features as the model does.
    """
    assert model.curves is not None
    inputs = []
    for old, new, (before, after) in zip(
        model.curves.inputs, curves.inputs, _input_columns(model, schema), strict=True
    ):
        if old.knots is None or new.knots is None:
            inputs.append(
                new
                if new.common == new.width
                else replace(new, common=int(_levels(before, after)[old.common]))
            )
            continue
        if old.banded:
            inputs.append(old)
            continue
        margin = 1e-6 * np.ptp(new.knots)
        is_new = (new.knots < old.knots[0] - margin) | (new.knots > old.knots[-1] + margin)
        has_a_knot_at_each_value = len(old.knots) > 2 and np.isin(old.knots, new.knots).all()
        knots = np.union1d(old.knots, new.knots[is_new | has_a_knot_at_each_value])
        inputs.append(Input(1, knots, int(_knot_levels(old, Input(1, knots, 0))[old.common])))
    return Curves(tuple(inputs))


def transferred(model: Model, encoding: Encoding) -> tuple[Polynomial, Indices]:
    """Rewrite the model's function for the features of a new `encoding`, without changing its predictions.

    It also returns the index of each of the model's features among the new ones, or -1 if it has no
    counterpart. A new category gets the weights that the model applies to unknown categories, and a new knot
    gets the weights that the model interpolates at that value.
    """
    function, found, blocks = model.function, [], []
    if model.curves is None and encoding.schema.is_plain:
        return function, np.arange(encoding.width)
    pairs, first = _input_columns(model, encoding.schema), 0
    olds, news = (each.inputs if each else [None] * len(pairs) for each in (model.curves, encoding.curves))
    for (before, after), old, new in zip(pairs, olds, news, strict=True):
        if before.is_coded:
            own, sources = _levels(before, after), _levels(after, before)
            block = scipy.sparse.csr_array(
                (np.ones(len(sources)), (sources, np.arange(len(sources)))), (len(own), len(sources))
            )
            # Without curves, the last level (the missing value) has no feature, so it is dropped.
            own, block = (own, block) if old else (np.where(own < after.width, own, -1)[:-1], block[:-1, :-1])
        elif old and new:
            own, block = (
                _knot_levels(old, new),
                Curves((replace(old, common=-1),))
                .expand([np.append(np.asarray(new.knots), np.nan)], float)
                .T,
            )
        else:
            own, block = np.zeros(1, np.intp), scipy.sparse.eye_array(1)
        found.append(np.where(own < 0, -1, first + own))
        blocks.append(block)
        first += block.shape[1]
    layer, places = function.layer.copy(), np.concatenate(found)
    if model.curves:
        layer[:, model.curves.common] = 0
    center, deviation = (
        np.bincount(places + 1, each, first + 1)[1:] for each in (function.center, function.deviation)
    )
    return function.with_features(layer @ scipy.sparse.block_diag(blocks, "csr"), center, deviation), places


def _input_columns(model: Model, schema: Any) -> list[tuple[Any, Any]]:
    """For each input, return its column in the model's schema and the corresponding column in the new `schema`."""
    pairs = zip(model.schema.all_columns, schema.all_columns, strict=True)
    return [pair for pair in pairs for _ in range(1 if pair[0].is_coded else pair[0].width)]


def _levels(given: Any, wanted: Any) -> Indices:
    """Map each level of the categorical column `given`, and last its missing value, to the level in `wanted`."""
    given, wanted = (getattr(column, "tag", column) for column in (given, wanted))
    return wanted.levels(given.recoding(wanted))[[*range(given.width), -1]]


def _knot_levels(old: Input, new: Input) -> Indices:
    """Map each knot of the input `old`, and last its missing value, to the index of that level in `new`."""
    return np.append(np.searchsorted(np.asarray(new.knots), np.asarray(old.knots)), new.levels - 1)

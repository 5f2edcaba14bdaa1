"""A model's function on the features of a later fit, which may have more categories and more knots."""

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
    """The model with only the knots that it was trained with. Later dates then count as the last one.

    Its spread still has the weights of all knots.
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
    """New `curves` for a schema with the model's columns, changed so that they can hold the model's function exactly.

    A number keeps the model's knots, and takes the new ones beyond them. Each input leaves out the same level as
    before.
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
    """The same function of the encoding's features, and the place of each of the model's features among those.

    A new category acts as the model's unknown ones do, and a new knot as its value does. A place is -1 if there is
    none.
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
            # Without curves, the last level has no feature.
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
    """For each input, its column in the model and in the schema."""
    pairs = zip(model.schema.all_columns, schema.all_columns, strict=True)
    return [pair for pair in pairs for _ in range(1 if pair[0].is_coded else pair[0].width)]


def _levels(given: Any, wanted: Any) -> Indices:
    """For each level of a column with codes, and last for its gap, the level that it has in another column."""
    given, wanted = (getattr(column, "tag", column) for column in (given, wanted))
    return wanted.levels(given.recoding(wanted))[[*range(given.width), -1]]


def _knot_levels(old: Input, new: Input) -> Indices:
    return np.append(np.searchsorted(np.asarray(new.knots), np.asarray(old.knots)), new.levels - 1)

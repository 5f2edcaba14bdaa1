"""The report's data on a model's effects: each column's curve, its row counts, and heat maps of pairs.

Effects are additive parts of the raw prediction. Under a log or logit link, the page shows them as factors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.linalg.krylov import Floats
from dpoly.models.axes import Axis
from dpoly.models.curves import band_labels
from dpoly.models.effects import USUAL_PAIRS
from dpoly.models.model import Model
from dpoly.monitor.bands import Bands
from dpoly.monitor.comparison import by_group
from dpoly.monitor.evidence import Evidence
from dpoly.monitor.numbers import rounded
from dpoly.monitor.uncertainty import standard_errors

# The report shows the effects of at most this many columns, the most important first.
SHOWN_CURVES = 30
# The most curves in a report, counting one for each column and output. A model with many outputs therefore
# shows fewer columns.
MOST_SERIES = 3000
# An axis of a heat map shows at most HEAT_CATEGORIES categories. HEAT_VALUES has the lower and the upper
# limit on the number of values that an axis is allowed.
HEAT_CATEGORIES, HEAT_VALUES = 16, (6, 40)
# The heat maps of one pair of columns have about this many cells for all outputs together, as far as
# HEAT_VALUES allows.
HEAT_CELLS = 15_000


def has_effects(model: Model) -> bool:
    """Whether the report shows the effect of each column.

    It does not for pixels or the entries of vectors, which are too many to draw and mean little one by one.
    """
    schema = model.schema
    return model.curves is not None or 0 < len(schema.columns or ()) <= 256 and not schema.has_vectors


def effects_figures(model: Model, evidence: Evidence) -> dict[str, Any]:
    """The JSON data for the report's sections on the columns' effects and on pairs of columns."""
    parts, training = model.decomposition, evidence.training
    shares, strongest_pairs = parts.importances(), parts.strongest_pairs(USUAL_PAIRS)
    shown = np.argsort(-shares, kind="stable")[
        : np.clip(MOST_SERIES // model.function.n_outputs, 1, SHOWN_CURVES)
    ]
    trained, checked = (model.encoding.inputs(rows.X) for rows in (training, evidence.checked))
    bands = [Bands.of(parts.axes[j], trained[j]) for j in shown]
    members = [own.members(trained[j]) for j, own in zip(shown, bands, strict=True)]
    actual, expected = evidence.actual_and_expected(model, evidence.raw)
    curves = [
        {
            "importance": shares[j],
            **_curve(parts.axes[j], own, _centred(model, parts.curve(j))),
            **_counts(model, evidence, j, own, rows),
            "errors": rounded(errors.T, 3),
            "checked": by_group(own.members(checked[j]), actual, expected, evidence.checked.weight),
        }
        for j, own, rows, errors in zip(
            shown, bands, members, standard_errors(model, evidence, members), strict=True
        )
    ]
    return {
        "baseline": parts.baseline.tolist(),
        "inputs": len(parts.axes),
        "rows": len(training),
        "total": training.total,
        "curves": curves,
        "pairs": [_pair(model, i, j) for i, j, _ in strongest_pairs],
        "left_out": model.left_out(strongest_pairs),
    }


def _centred(model: Model, effects: Floats) -> Floats:
    """For a softmax model, subtracts the effects' mean over the classes, which are the last axis.

    The softmax ignores a shift that all classes share. Other models' effects are returned unchanged.
    """
    is_softmax = model.task == "classify" and model.has_probabilities and effects.shape[-1] > 1
    return effects - effects.mean(axis=-1, keepdims=True) if is_softmax else effects


def _curve(axis: Axis, bands: Bands, effects: Floats) -> dict[str, Any]:
    """The JSON data of one column's effect chart.

    A categorical column gets `labels`. A numeric column gets the `values` of the curve's points and the
    `edges` of its bands, which are None if each distinct value is a band.
    """
    values, places, effects = bands.curve(axis, effects)
    found = {
        "name": axis.name,
        "kind": axis.kind,
        "levels": len(axis.values),
        "has_gap": bands.has_gap,
        "places": places.round(4).tolist(),
        "effects": rounded(effects.T),
    }
    if bands.levels is not None:
        return found | {"labels": _labels(axis, bands.levels)}
    edges = (
        None
        if bands.edges is None
        else [edge if np.isfinite(edge) else None for edge in bands.edges.tolist()]
    )
    return found | {"values": None if values is None else values.tolist(), "edges": edges}


def _counts(model: Model, evidence: Evidence, j: int, bands: Bands, members: Any) -> dict[str, Any]:
    """The number of training rows, and their total weight, in each band of the column j.

    If the report has only a sample of the rows, the exact counts stored in the model are used where it has
    them. Otherwise the sample's counts are scaled up.
    """
    training, support, curves = evidence.training, model.support, model.curves
    is_whole = len(training) == training.total
    if not is_whole and support and support.is_exact and curves:
        own = curves.inputs[j]
        if own.banded or own.knots is None and not own.tags:
            levels = np.arange(len(bands)) if own.banded else bands.levels
            rows, weight = support.levels[:, curves.edges[j] + levels]
            return {"rows": rows.round().tolist(), "weight": rounded(weight, 7), "is_exact": True}
    factor = training.total / len(training)
    return {
        "rows": np.round(factor * members.sum(axis=1)).tolist(),
        "weight": rounded(factor * (members @ training.weight), 7),
        "is_exact": is_whole,
    }


def _pair(model: Model, i: int, j: int) -> dict[str, Any]:
    """The JSON data of the heat map of the interaction between the columns i and j."""
    parts = model.decomposition
    most = min(int(np.clip(np.sqrt(HEAT_CELLS / model.function.n_outputs), *HEAT_VALUES)), parts.pair_values)
    first, second = parts.axes[i], parts.axes[j]
    rows, columns = (
        axis.spaced(min(HEAT_CATEGORIES, most) if axis.kind == "category" else most)
        for axis in (first, second)
    )
    surfaces = _centred(model, parts.surface(i, j, rows, columns).T).T
    return {
        "first": {"name": first.name, "kind": first.kind, "values": _labels(first, rows)},
        "second": {"name": second.name, "kind": second.kind, "values": _labels(second, columns)},
        "effects": rounded(surfaces, 3),
    }


def _labels(axis: Axis, places: NDArray[np.intp]) -> list[Any]:
    """The column's values at the indices `places`. For a step curve, each band's range is given as text."""
    values = axis.values
    if axis.kind == "band":
        values = [*band_labels(np.array([value for value in values if value is not None])), None]
    return [values[i] for i in places]

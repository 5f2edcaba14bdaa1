"""What the report draws of a model: each column's curve with the rows behind it, and heat maps of the strongest pairs.

Effects are parts of the raw prediction. The page turns them into factors where the link calls for that.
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

SHOWN_CURVES = 30
MOST_SERIES = 3000  # With many outputs, fewer columns are shown, so that all have at most this many curves.
HEAT_CATEGORIES, HEAT_VALUES = 16, (6, 40)
HEAT_CELLS = (
    15_000  # A pair has about this many cells for all outputs together, within the limits of HEAT_VALUES.
)


def has_effects(model: Model) -> bool:
    """Pixels and the entries of vectors are too many to draw, and mean little one by one."""
    schema = model.schema
    return model.curves is not None or 0 < len(schema.columns or ()) <= 256 and not schema.has_vectors


def effects_figures(model: Model, evidence: Evidence) -> dict[str, Any]:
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
    """The softmax ignores a shift of all outputs, so along the last axis its effects are given the mean 0."""
    is_softmax = model.task == "classify" and model.has_probabilities and effects.shape[-1] > 1
    return effects - effects.mean(axis=-1, keepdims=True) if is_softmax else effects


def _curve(axis: Axis, bands: Bands, effects: Floats) -> dict[str, Any]:
    """Categories have `labels`. Numbers have their points' `values`, and `edges` unless each value is a band."""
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
    """The training rows and their weight in each band. Where those are a sample, the model may have counted all."""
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
    """The axis's values at these places, with the bands of a step curve in words."""
    values = axis.values
    if axis.kind == "band":
        values = [*band_labels(np.array([value for value in values if value is not None])), None]
    return [values[i] for i in places]

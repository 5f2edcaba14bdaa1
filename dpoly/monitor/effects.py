"""What the report draws of a model: each column's curve, and heat maps of the strongest pairs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.models.axes import Axis
from dpoly.models.effects import USUAL_PAIRS
from dpoly.models.model import Model

SHOWN_CURVES, SHOWN_OUTPUTS = 30, 6
SHOWN_CATEGORIES, HEAT_CELLS = 16, 40


def effects_figures(model: Model) -> dict[str, Any]:
    parts, outputs, loss = model.decomposition, list(map(str, model.output_names)), model.loss_function
    shares, curves, pairs = parts.importances(), [], []
    for j in np.argsort(-shares, kind="stable")[:SHOWN_CURVES]:
        axis, effects = parts.axes[j], parts.curve(j)
        shown = _shown(axis, len(axis.values))
        strongest = np.sort(np.argsort(-np.ptp(effects, axis=0), kind="stable")[:SHOWN_OUTPUTS])
        series = [{"label": outputs[k], "effects": effects[shown, k].tolist()} for k in strongest]
        curves.append({**_described(axis, shown), "importance": shares[j], "series": series})
    for i, j, strength in (strongest_pairs := parts.strongest_pairs(USUAL_PAIRS)):
        rows, columns = (_shown(parts.axes[n], min(HEAT_CELLS, parts.pair_values)) for n in (i, j))
        surfaces = parts.surface(i, j, rows, columns)
        k = int(np.argmax(np.sum(surfaces**2, axis=(1, 2))))
        pairs.append(
            {
                "first": _described(parts.axes[i], rows),
                "second": _described(parts.axes[j], columns),
                "strength": strength,
                "output": outputs[k] if len(outputs) > 1 else None,
                "effects": surfaces[k].tolist(),
            }
        )
    scale = "the logarithm of the prediction" if loss and loss.has_log_link else "the prediction"
    if model.task != "regress":
        scale = "the log odds" if model.has_probabilities else "the score"
        scale += f" of {outputs[0]}" if len(outputs) == 1 else " of each class or label"
    return {
        "scale": scale,
        "inputs": len(parts.axes),
        "several": len(outputs) > 1,
        "curves": curves,
        "pairs": pairs,
        "left_out": model.left_out(strongest_pairs),
    }


def _shown(axis: Axis, most: int) -> NDArray[np.intp]:
    return axis.spaced(SHOWN_CATEGORIES if axis.kind == "category" else most)


def _described(axis: Axis, shown: NDArray[np.intp]) -> dict[str, Any]:
    values = [axis.values[i] for i in shown]
    if axis.kind == "date":
        values = [None if days is None else str(np.datetime64(int(np.floor(days)), "D")) for days in values]
    shares = None if axis.shown_shares is None else axis.shown_shares[shown].tolist()
    return {
        "name": axis.name,
        "kind": axis.kind,
        "values": values,
        "shares": shares,
        "levels": len(axis.values),
    }

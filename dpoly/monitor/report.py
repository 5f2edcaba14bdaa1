"""A finished fit as one self-contained page."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dpoly.files import Location, atomic_write
from dpoly.models.model import Model
from dpoly.monitor.effects import effects_figures
from dpoly.monitor.page import render
from dpoly.monitor.record import Record
from dpoly.scores import LabelScores, Ranking, RegressionScores, Scores

ROC_POINTS = 300
SHOWN_CLASSES = 30


def write_report(
    location: Location,
    name: str,
    model: Model,
    records: Sequence[Record],
    holdout: tuple[Scores, str] | None,
    overwrite: bool,
) -> None:
    run = {
        "name": name,
        "status": f"finished: {model.result['stop_reason']}",
        "settings": model.parameters,
        "records": [asdict(record) for record in records],
        "validation": holdout and _validation(model, *holdout),
        "effects": effects_figures(model) if model.curves or model.schema.is_table else None,
    }
    with atomic_write(location, overwrite) as file:
        file.write(render(run).encode())


def _validation(model: Model, scores: Scores, method: str) -> dict[str, Any]:
    found: dict[str, Any] = {"method": method, "scores": scores.summary()}
    found["scores"].pop("unknown_labels", None)
    if isinstance(scores, RegressionScores):
        return {**found, "residuals": scores.sample[:, 1:].tolist()}
    if isinstance(scores, LabelScores):
        labels = zip(model.output_names[:SHOWN_CLASSES], scores.labels, strict=False)
        return {
            **found,
            "roc": [curve for name, each in labels for curve in _roc(str(name), each.rankings[0])],
        }
    classes = np.asarray(model.classes).astype(str)
    shown = np.sort(np.argsort(-scores.confusion.sum(axis=1), kind="stable")[:SHOWN_CLASSES])
    rankings = enumerate(scores.rankings, len(classes) - len(scores.rankings))
    curves = [curve for k, ranking in rankings if k in shown for curve in _roc(classes[k], ranking)]
    confusion = scores.confusion[np.ix_(shown, shown)].round(1).tolist()
    return {
        **found,
        "classes": classes[shown].tolist(),
        "all_classes": len(classes),
        "confusion": confusion,
        "roc": curves,
    }


def _roc(label: str, ranking: Ranking) -> list[dict[str, Any]]:
    """One curve, or none if the rows are all on one side."""
    if (roc := ranking.roc()) is None:
        return []
    along = np.unique(
        np.searchsorted(roc.sum(axis=0), np.linspace(0, 2, ROC_POINTS)).clip(max=roc.shape[1] - 1)
    )
    return [{"label": label, "points": roc.T[along].round(5).tolist()}]

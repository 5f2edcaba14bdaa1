"""A finished fit as one self-contained page."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dpoly.files import Location, atomic_write
from dpoly.models.model import Model
from dpoly.monitor.page import render
from dpoly.monitor.record import Record
from dpoly.scores import ClassScores, Scores

ROC_POINTS = 300
SHOWN_CLASSES = 30


def write_report(
    location: Location, name: str, model: Model, records: Sequence[Record], holdout: tuple[Scores, str] | None
) -> None:
    run = {
        "name": name,
        "status": f"finished: {model.result['stop_reason']}",
        "settings": model.parameters,
        "records": [asdict(record) for record in records],
        "validation": holdout and _validation(model, *holdout),
    }
    with atomic_write(location) as file:
        file.write(render(run).encode())


def _validation(model: Model, scores: Scores, method: str) -> dict[str, Any]:
    found: dict[str, Any] = {"method": method, "scores": scores.summary()}
    found["scores"].pop("unknown_labels", None)
    if not isinstance(scores, ClassScores):
        return {**found, "residuals": scores.sample[:, 1:].tolist()}
    classes = np.asarray(model.classes).astype(str)
    shown = np.sort(np.argsort(-scores.confusion.sum(axis=1), kind="stable")[:SHOWN_CLASSES])
    curves = []
    for k, ranking in enumerate(scores.rankings, len(classes) - len(scores.rankings)):
        if k in shown and (roc := ranking.roc()) is not None:
            along = np.unique(
                np.searchsorted(roc.sum(axis=0), np.linspace(0, 2, ROC_POINTS)).clip(max=roc.shape[1] - 1)
            )
            curves.append({"label": classes[k], "points": roc.T[along].round(5).tolist()})
    confusion = scores.confusion[np.ix_(shown, shown)].round(1).tolist()
    return {
        **found,
        "classes": classes[shown].tolist(),
        "all_classes": len(classes),
        "confusion": confusion,
        "roc": curves,
    }

"""What the report shows of a fit's validation: scores and curves by class, or residuals by target."""

from typing import Any

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.model import Model
from dpoly.scores.breakdown import Breakdown
from dpoly.scores.ranking import Ranking
from dpoly.scores.totals import ClassScores, LabelScores, RegressionScores

# The number of points that the classes' ROC curves share, and likewise their precision-recall curves. Each
# curve still gets between 30 and 300 points.
CURVE_POINTS = 3000
# The confusion matrix shows at most MATRIX_CLASSES classes, and the table of the most frequent mistakes has
# at most MISTAKES lines.
MATRIX_CLASSES, MISTAKES = 30, 12
# The calibration chart has up to about CALIBRATION_POINTS points, each from at least CALIBRATION_ROWS rows.
CALIBRATION_POINTS, CALIBRATION_ROWS = 12, 20


def validation_figures(model: Model, found: Breakdown) -> dict[str, Any]:
    """The JSON data for the report's validation section."""
    if isinstance(scores := found.scores, RegressionScores):
        return {"targets": _targets(model, scores, found)}
    if isinstance(scores, LabelScores):
        names, more = list(map(str, model.output_names)), {}
        rankings = [label.rankings[0] for label in scores.labels]
        shares = np.array([label.precisions_and_recalls()[:, 1] for label in scores.labels]).T
    else:
        names, shares = np.asarray(model.classes).astype(str).tolist(), scores.precisions_and_recalls()
        rankings, more = _by_class(scores), _confusion(names, found.counts.toarray())
    bins = found.calibration
    if (
        bins is not None
        and "confusion" in more
        and len(names) == 2
        and np.argmin(found.counts.sum(axis=1)) == 0
    ):
        # With two classes, the chart shows the rarer one. The bins describe the second class, so they are
        # mirrored here, where the first is the rarer.
        bins = np.vstack([bins[:2], bins[1] - bins[2:]])[:, ::-1]
    points = int(np.clip(CURVE_POINTS // len(names), 30, 300))
    classes = [
        {"name": name, "rows": int(rows), **_class_figures(ranking, precision, recall, points)}
        for name, rows, ranking, precision, recall in zip(
            names, found.counts.sum(axis=1), rankings, *shares, strict=True
        )
    ]
    return {"classes": classes, "calibration": _calibration(bins), **more}


def _by_class(scores: ClassScores) -> list[Ranking]:
    """One ranking for each class. With two classes, the first's is the reverse of the second's."""
    return (
        [scores.rankings[0].reversed(), *scores.rankings]
        if len(scores.rankings) == 1
        else list(scores.rankings)
    )


def _class_figures(ranking: Ranking, precision: float, recall: float, points: int) -> dict[str, Any]:
    """One class's scores, and its ROC and precision-recall curves with at most `points` points each.

    The precision is None for a class that is never predicted, and the recall is None for a class without
    rows.
    """
    known = {
        "precision": precision,
        "recall": recall,
        "f1": 2 * precision * recall / (precision + recall or 1),
    }
    return {
        **{name: None if np.isnan(value) else float(value) for name, value in known.items()},
        "auc": ranking.area(),
        "average_precision": ranking.average_precision(),
        "roc": _evenly_along(ranking.roc(), points),
        "precision_recall": _evenly_along(ranking.precision_recall(), points),
    }


def _evenly_along(curve: Floats | None, points: int) -> list[list[float]]:
    """At most `points` (x, y) points of a (2, n) curve, evenly spaced along its length."""
    if curve is None:
        return []
    length = np.append(0, np.cumsum(np.abs(np.diff(curve)).sum(axis=0)))
    kept = np.unique(np.searchsorted(length, np.linspace(0, length[-1], points)).clip(max=len(length) - 1))
    return curve.T[kept].round(4).tolist()


def _confusion(names: list[str], counts: Any) -> dict[str, Any]:
    """The confusion matrix and the most frequent mistakes.

    If there are too many classes, the matrix shows those that are involved in the most mistakes.
    """
    wrong = counts - np.diag(np.diag(counts))
    shown = np.sort(np.argsort(-wrong.sum(axis=0) - wrong.sum(axis=1), kind="stable")[:MATRIX_CLASSES])
    worst = zip(
        *np.unravel_index(np.argsort(-wrong, axis=None, kind="stable")[:MISTAKES], wrong.shape), strict=True
    )
    return {
        "confusion": {"classes": shown.tolist(), "rows": counts[np.ix_(shown, shown)].tolist()},
        "mistakes": [
            {"true": names[i], "predicted": names[j], "rows": int(wrong[i, j])}
            for i, j in worst
            if wrong[i, j]
        ],
    }


def _calibration(bins: Floats | None) -> list[dict[str, float]] | None:
    """The points of the calibration chart, made by merging neighbouring probability bins.

    A point is complete once it has `CALIBRATION_ROWS` rows, and its fractions of the total weight and of the
    total predicted probability average 1 / `CALIBRATION_POINTS`.
    """
    if bins is None:
        return None
    groups, share = [np.zeros(4)], 1 / CALIBRATION_POINTS
    for own in bins.T:
        rows, weight, predicted, _ = groups[-1]
        if rows >= CALIBRATION_ROWS and (weight / bins[1].sum() + predicted / bins[2].sum()) / 2 >= share:
            groups.append(np.zeros(4))
        groups[-1] += own
    if len(groups) > 1 and groups[-1][0] < CALIBRATION_ROWS:
        groups[-2:] = [groups[-2] + groups[-1]]
    return [
        {"rows": int(rows), "predicted": p / weight, "observed": hits / weight}
        for rows, weight, p, hits in groups
    ]


def _targets(model: Model, scores: RegressionScores, found: Breakdown) -> list[dict[str, Any]]:
    """Each regression target's scores, with a sample of its predicted and true values for the scatter charts."""
    predictions, true = np.split(found.sample[:, 1:].T, 2)
    return [
        {
            "name": str(name),
            "r2": r2,
            "rmse": rmse,
            "mean": mean,
            "predicted": own.tolist(),
            "true": y.tolist(),
        }
        for name, r2, rmse, mean, own, y in zip(
            model.output_names if len(model.quantiles) < 2 else model.schema.targets or [0],
            scores.r2s(),
            np.sqrt(scores.error / scores.weight),
            scores.mean,
            predictions,
            true,
            strict=True,
        )
    ]

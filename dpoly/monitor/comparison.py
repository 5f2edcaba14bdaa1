"""The report's comparisons of predictions with targets: lift, Gini coefficients, and the gain of the layers."""

from typing import Any

import numpy as np
import scipy.sparse

from dpoly.linalg.krylov import Floats
from dpoly.losses.coding import highest_class
from dpoly.models.model import Model
from dpoly.monitor.evidence import Evidence
from dpoly.monitor.numbers import rounded
from dpoly.scores.totals import ClassScores, LabelScores, RegressionScores

# The lift chart cuts the rows, in order of their prediction, into at most this many groups.
LIFT_GROUPS = 10
# The Lorenz curve is drawn with this many segments.
LORENZ_POINTS = 50


@np.errstate(divide="ignore", invalid="ignore")
def by_group(members: Any, actual: Floats, expected: Floats, weight: Floats) -> dict[str, Any]:
    """Each group's row count and total weight, and its weighted means of `actual` and `expected`.

    `members` is a (groups, rows) matrix with 1 where a row is in a group. The means are (outputs, groups).
    """
    weighted, totals = members * weight, members @ weight
    return {
        "rows": members.sum(axis=1).tolist(),
        "weight": rounded(totals, 7),
        "actual": rounded((weighted @ actual).T / totals),
        "expected": rounded((weighted @ expected).T / totals),
    }


def comparison_figures(model: Model, evidence: Evidence) -> dict[str, Any]:
    """The JSON data for the report's sections on lift and on the gain of the product layers."""
    checked, outcomes = evidence.checked, evidence.outcomes(model)
    actual, expected = evidence.actual_and_expected(model, evidence.raw)
    scores, lifts = _ranking_scores(model, evidence, evidence.raw), []
    for k, score in enumerate(scores.T):
        groups = by_group(
            _lift_groups(score, checked.weight), actual[:, [k]], expected[:, [k]], checked.weight
        )
        lifts.append(groups | _ginis_and_lorenz(score, outcomes[:, k], checked.weight))
    return {
        "kind": evidence.kind,
        "rows": len(checked),
        "total": checked.total,
        "actual": rounded(np.average(actual, axis=0, weights=checked.weight)),
        "expected": rounded(np.average(expected, axis=0, weights=checked.weight)),
        "lifts": lifts,
        "layers": _gain_of_layers(model, evidence),
    }


def _ranking_scores(model: Model, evidence: Evidence, raw: Floats) -> Floats:
    """Scores from 0 to 1, (rows, outputs), that rank the rows by their prediction.

    They are rounded, so that predictions which differ only by rounding errors tie. With a softmax they come
    from the probabilities, because one class's logit alone does not rank the rows by that class's
    probability.
    """
    is_softmax = model.has_probabilities and model.task == "classify" and raw.shape[1] > 1
    scores = evidence.actual_and_expected(model, raw)[1] if is_softmax else raw
    ranges = np.ptp(scores, axis=0)
    return np.round((scores - scores.min(axis=0)) / np.where(ranges > 0, ranges, 1), 12)


def _mid_ranks(score: Floats, weight: Floats) -> Floats:
    """Each row's weighted mid-rank: the fraction of all weight with a lower score, plus half of that tied."""
    index = np.unique(score, return_inverse=True)[1]
    weights = np.bincount(index, weight)
    return ((np.cumsum(weights) - weights / 2) / weights.sum())[index]


def _lift_groups(score: Floats, weight: Floats) -> Any:
    """A (groups, rows) membership matrix, for groups of about equal weight in order of rising score.

    Rows with equal scores stay in the same group.
    """
    parts = np.minimum(LIFT_GROUPS * _mid_ranks(score, weight), LIFT_GROUPS - 1).astype(np.intp)
    group = np.cumsum(np.bincount(parts) > 0)[parts] - 1
    return scipy.sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group)))))


def _rank_covariance(score: Floats, outcome: Floats, weight: Floats) -> float:
    """Twice the weighted covariance of the outcome with the score's rank, for ranks from 0 to 1.

    Divided by the mean outcome, this is the Gini coefficient.
    """
    return float(np.average(outcome * (2 * _mid_ranks(score, weight) - 1), weights=weight))


def _ginis(score: Floats, outcome: Floats, weight: Floats) -> dict[str, float | None]:
    """The Gini coefficient and the normalised Gini coefficient, each None where it is undefined.

    The normalised one is divided by the coefficient of a perfect ranking, and exists for negative outcomes
    too.
    """
    ordering, mean = _rank_covariance(score, outcome, weight), float(np.average(outcome, weights=weight))
    return {
        "gini": ordering / mean if outcome.min() >= 0 and mean > 0 else None,
        "normalised_gini": ordering / _rank_covariance(outcome, outcome, weight) if np.ptp(outcome) else None,
    }


def _ginis_and_lorenz(score: Floats, outcome: Floats, weight: Floats) -> dict[str, Any]:
    """The Gini coefficients, and the Lorenz curve at evenly spaced fractions of the total weight."""
    if (found := _ginis(score, outcome, weight))["gini"] is None:
        return found | {"lorenz": None}
    index = np.unique(score, return_inverse=True)[1]
    x, y = (np.append(0, np.cumsum(np.bincount(index, each))) for each in (weight, weight * outcome))
    return found | {"lorenz": rounded(np.interp(np.linspace(0, x[-1], LORENZ_POINTS + 1), x, y) / y[-1])}


def _gain_of_layers(model: Model, evidence: Evidence) -> dict[str, Any] | None:
    """The scores of GECO's network alone beside those of the model with its product layers, or None."""
    if evidence.raw_without_layers is None:
        return None
    alone, whole = (_scores(model, evidence, raw) for raw in (evidence.raw_without_layers, evidence.raw))
    return {
        "depth": 3 if model.function.network.n_cubes else 2,
        "scores": [
            {"name": name, "alone": alone[name], "whole": whole[name]}
            for name in whole
            if None not in (alone[name], whole[name])
        ],
    }


def _scores(model: Model, evidence: Evidence, raw: Floats) -> dict[str, Any]:
    """The scores, by name, that the raw predictions `raw` achieve on the report's comparison rows."""
    outcomes, weight, loss = evidence.outcomes(model), evidence.checked.weight, model.loss_function
    assert loss is not None
    if model.task == "regress":
        found = RegressionScores.of(raw, outcomes, weight, loss).summary()
    elif model.task == "multilabel":
        found = LabelScores.of(raw, outcomes, weight, loss.has_probabilities).summary()
    else:
        found = ClassScores.of(raw, highest_class(outcomes.T), weight, loss.has_probabilities).summary()
    names = (loss.headline, "rmse") if model.task == "regress" else ("accuracy", "auc", "log_loss")
    scores = {name: found[name] for name in names}
    if raw.shape[1] == 1:
        scores |= _ginis(_ranking_scores(model, evidence, raw)[:, 0], outcomes[:, 0], weight)
    return scores

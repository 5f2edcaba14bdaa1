"""Compare a fit that has curves with its rival, the same model without curves.

A curve is a learnt piecewise-linear function of one column. The rival uses the plain values instead, and is
fitted in this process on a sample of the rows.
"""

import operator
from typing import Any

import numpy as np

from dpoly.blocks.block import Block
from dpoly.columns.date import Date
from dpoly.engine.share import to_host
from dpoly.geco import loop
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.plan import PATIENCE, RIVAL_MARGIN, RIVAL_SAMPLE_MARGIN
from dpoly.geco.state import State, Trial
from dpoly.geco.validation import splits
from dpoly.jobs.holdout import trial_loss
from dpoly.jobs.load import Loaded, Loading
from dpoly.jobs.log import Log
from dpoly.jobs.prepared import Prepared


def straighter_fit(data: Loaded, state: State, ratio: float = 1.0) -> Prepared | None:
    """Return the preparation of the same fit without curves if that validates better, or else None.

    The rival is compared with the best trial of the search for alpha, whose validation loss is multiplied by
    `ratio` to include the gain from any product layers. A linear rival is simpler than curves, and wins by
    any margin. A rival with neurons, or one fitted on only some of the rows, must win clearly.

    If the user asked for curves or the columns need them, the result keeps them as straight lines with two
    knots.
    """
    prepared, searched, curves = data.prepared, state.searched, data.prepared.coding.encoding.curves
    has_codes = any(getattr(column, "numbered", False) for column in prepared.source.schema.columns or ())
    # A forecast for later dates is stored in the date's curve, so a table with a date or time column must
    # keep its curves, if only as straight lines.
    has_time = data.settings.time is not None or any(
        isinstance(c, Date) for c in prepared.source.schema.columns or ()
    )
    keeps_curves = data.settings.curves is True or has_codes or has_time
    if searched is None or searched.validation is None or curves is None or data.settings.is_constrained:
        return None
    if keeps_curves and all(each.knots is None or len(each.knots) <= 2 for each in curves.inputs):
        return None
    plain = prepared.with_encoding(prepared.encoded.without_curves())
    is_whole = (rival := plain.on_sample()).source.rows == prepared.survey.rows == prepared.source.rows
    bar = ratio * trial_loss(searched.validation) * (1 if is_whole else 1 - RIVAL_SAMPLE_MARGIN)
    with Loading(Log([]), data.problem.deadline) as loading:
        own = loading.load(rival, may_refit=False)
        if (best := _first_below(own, bar)) is None:
            return None
        if is_whole and best.network.n_units and not _is_clearly_better(own, best, data, searched):
            return None
    return prepared.with_encoding(prepared.encoded.with_curves(2, data.settings)) if keeps_curves else plain


def _first_below(data: Loaded, bar: float) -> Trial | None:
    """Run the rival's search for alpha, and return a trial whose relative validation loss is below `bar`, or None.

    The linear model is returned as soon as it is below `bar`. Otherwise the search's final choice is returned
    if it is below `bar`, by `RIVAL_MARGIN` if it has neurons. The search stops early once it improves too
    slowly to reach `bar`.
    """
    for state in loop.run(data.problem, data.plan, data.settings):
        if state.phase != "search" or state.chosen.validation is None:
            break
        loss, has_units = trial_loss(state.chosen.validation), state.chosen.network.n_units > 0
        if data.plan.stages[state.stage].phase != "search" or loss < bar and not has_units:
            return state.chosen if loss < (bar * (1 - RIVAL_MARGIN) if has_units else bar) else None
        if has_units and state.last_gain and loss * (1 - state.last_gain) ** (2 * PATIENCE) > bar:
            break
    return None


def _is_clearly_better(data: Loaded, trial: Trial, other: Loaded, other_trial: Trial) -> bool:
    """Return whether `trial` beats `other_trial` by more than one standard error of their paired differences.

    The comparison uses the validation rows that both trials have, matched by each row's sampling key.
    """
    (keys, weight, own), (other_keys, _, theirs) = _by_row(data, trial), _by_row(other, other_trial)
    _, first, second = np.intersect1d(keys, other_keys, return_indices=True)
    gains = weight[first] * (theirs[second] - own[first])
    return bool(gains.sum() > np.sqrt(len(gains)) * gains.std()) if len(gains) else False


def _by_row(data: Loaded, trial: Trial) -> Any:
    """Return the sampling key, weight and metric of each of a trial's validation rows, with shape (3, rows)."""
    problem, parts = data.problem, []
    for network, (_, held) in zip(trial.networks, splits(problem.summary), strict=False):
        parts += problem.engine.reduce(
            row_metrics, problem.point(network), rows=held, combine=operator.iconcat
        )
    return np.hstack(parts)


def row_metrics(block: Block, point: Point) -> list[Any]:
    """Return a list of one array, (3, rows), with the sampling key, weight and validation metric of a block's rows."""
    metric = point.loss.metric(raw_prediction(block, point), block.y)
    return [np.array(to_host((block.key, block.weight, metric)), np.float64)]

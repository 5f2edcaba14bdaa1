"""The model without curves, which a fit with them is held against. It is fitted in this process, on a sample."""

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
from dpoly.jobs.prepare import Prepared


def straighter_fit(data: Loaded, state: State, ratio: float = 1.0) -> Prepared | None:
    """The same fit without its curves, if that validates better than the choice of the search with them.

    Product layers have multiplied that choice's score by `ratio`.
    A linear model is simpler than curves, and wins by any margin. One with units must win clearly.
    Where the user asked for curves, they become straight lines instead.
    """
    prepared, searched, curves = data.prepared, state.searched, data.prepared.coding.encoding.curves
    has_codes = any(getattr(column, "numbered", False) for column in prepared.source.schema.columns or ())
    # A forecast is stored in a curve, so a table with a time keeps at least straight ones.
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
    """The linear model if its relative loss is below the `bar`, or else the search's choice if that is.

    The search is given up once its gains cannot get there.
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
    """Whether the first trial gains a standard error on the validation rows that both have, which their keys pair."""
    (keys, weight, own), (other_keys, _, theirs) = _by_row(data, trial), _by_row(other, other_trial)
    _, first, second = np.intersect1d(keys, other_keys, return_indices=True)
    gains = weight[first] * (theirs[second] - own[first])
    return bool(gains.sum() > np.sqrt(len(gains)) * gains.std()) if len(gains) else False


def _by_row(data: Loaded, trial: Trial) -> Any:
    problem, parts = data.problem, []
    for network, (_, held) in zip(trial.networks, splits(problem.summary), strict=False):
        parts += problem.engine.reduce(
            row_metrics, problem.point(network), rows=held, combine=operator.iconcat
        )
    return np.hstack(parts)


def row_metrics(block: Block, point: Point) -> list[Any]:
    """Each row's key, weight and validation metric."""
    metric = point.loss.metric(raw_prediction(block, point), block.y)
    return [np.array(to_host((block.key, block.weight, metric)), np.float64)]

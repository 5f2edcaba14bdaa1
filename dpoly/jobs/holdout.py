"""Scores on validation rows, which give a run's validation score and the figures in its report.

The saved model is usually trained on all rows, so it cannot be scored on any of them. The scores come from a
twin instead: a model with the same settings that was fitted without the validation rows. If the saved model
was itself fitted without those rows, it is its own twin.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from dpoly.blocks.block import Block
from dpoly.blocks.products import project
from dpoly.engine.share import to_host
from dpoly.geco.kernels.network import raw_prediction
from dpoly.geco.loop import constant_state, run
from dpoly.geco.plan import HISTORY, SEARCH_CELLS
from dpoly.geco.planner import plan
from dpoly.geco.state import State, Validation
from dpoly.geco.validation import splits
from dpoly.jobs.load import Loaded
from dpoly.layers.mixing import Mixed
from dpoly.losses.base import Loss
from dpoly.losses.coding import ClassCoding, LabelCoding
from dpoly.models.deep import Deep
from dpoly.models.encoding import Encoding
from dpoly.models.network import Array, Network
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema
from dpoly.scores.breakdown import Breakdown
from dpoly.scores.totals import ClassScores
from dpoly.sources.blocks import Coding

# Scores are computed on at most about this many validation rows. A user's own validation set is scored in
# full.
SCORED_ROWS = 100_000
# These sentences tell the user how a validation score was obtained.
_SAVED = "The saved model, on validation rows that it was not trained on."
_TWIN = "The saved model uses all rows. The scores are of a model with the same settings, fitted without these rows."
FRESH_TWIN = (
    "The saved model went on from an earlier one. The scores are of a fresh fit, on its validation rows."
)
_LATEST = " They are the latest rows."
_CHOSE = " These rows also chose alpha."
_CHOSE_LAYERS = " These rows also chose when the product layers stopped training, and their weight."


@dataclass(frozen=True)
class Holdout:
    """The validation scores of a fit, computed with the first of its `twins` (models fitted without those rows).

    `method` tells the user which model and rows were scored. `constant_score` is the score of a constant
    prediction on the same rows, if that was computed.
    """

    data: Loaded
    twins: "Twins"
    breakdown: Breakdown
    method: str
    weighted: bool
    constant_score: float | None = None

    def validation(self) -> dict[str, Any]:
        """Return all validation scores, with the main one as `score` and its name as `metric`.

        `baseline` is the main score of a model that predicts a constant plus any offset.
        """
        scores = self.breakdown.scores
        found = {name: value for name, value in scores.summary().items() if name != "unknown_labels"}
        found = {
            name: value if value is not None and math.isfinite(value) else None
            for name, value in found.items()
        }
        metric = next(
            name for name in ("label_accuracy", "accuracy", "deviance", "pinball", "r2") if name in found
        )
        if self.constant_score is not None:
            found["baseline"] = self.constant_score
        elif isinstance(scores, ClassScores):
            found["baseline"] = float(scores.confusion.sum(axis=1).max() / scores.weight)
        elif metric != "label_accuracy":
            found["baseline"] = 0.0 if metric == "r2" else None
        return {
            "metric": metric,
            "score": found[metric],
            **found,
            "weighted": self.weighted,
            "method": self.method,
        }


def trial_score(found: Validation) -> float:
    """Return a trial's validation accuracy for classification, and otherwise 1 minus its relative loss."""
    if found.error is not None:
        return 1 - found.error
    return 1 - trial_loss(found)


def trial_loss(found: Validation) -> float:
    """Return a trial's relative loss: its validation metric divided by that of a constant prediction."""
    return found.score / found.constant_score if found.constant_score else 1.0


def trial_validation(data: Loaded, found: Validation) -> dict[str, Any]:
    """Return a provisional validation score, from the best trial so far, in the form of `Holdout.validation`.

    It is shown while the fit runs, and remains the result if the fit runs out of time before it is scored.
    """
    metrics = {"classify": "accuracy", "multilabel": "label_accuracy"}
    metric = metrics.get(
        str(data.settings.task), "r2" if data.settings.loss == "squared" else "explained_loss"
    )
    weighted = data.prepared.has_weights or data.settings.class_weight is not None
    method = "The best trial so far, on validation rows that it was not trained on."
    return {"metric": metric, "score": trial_score(found), "weighted": weighted, "method": method}


@dataclass(frozen=True)
class Twins:
    """Models like the final one, each fitted without the validation rows of one of the first few splits.

    `networks` has one GECO network for each split, and `layers` has any product layers. `method` tells the
    user how the score was obtained. `scores` is False if the validation score is to be skipped for lack of
    time.
    """

    networks: tuple[Network, ...]
    layers: Mixed | None
    method: str
    scores: bool = True

    def mixed(self, fold: int) -> Mixed | None:
        """Return the product layers that were trained without the validation rows of split `fold`, if any."""
        return self.layers and replace(self.layers, stacks=self.layers.twins[fold])


def network_twins(
    data: Loaded, state: State, may_refit: bool, iterations: int, has_seen: bool
) -> Twins | None:
    """Return the twins (models fitted without the validation rows) of a fit that has no product layers.

    Return None if the rows cannot be split, or if a second fit is needed and `may_refit` forbids it.
    `iterations` is the number of solver iterations that the fit took. `has_seen` says that the fit started
    from weights that may have been trained on the validation rows.
    """
    if not splits(data.problem.summary) or not (
        networks := twin_networks(data, state, may_refit, iterations, has_seen)
    ):
        return None
    method = (_SAVED if networks[0] is state.chosen.network else _TWIN) + _CHOSE * (
        state.searched is not None
    )
    return Twins(networks, None, method, may_refit or monotonic() <= data.problem.deadline)


def deep_twins(state: State, networks: tuple[Network, ...], mixed: Mixed) -> Twins:
    """Return the twins of a fit with product layers. `networks` is the result of `twin_networks`."""
    method = (_SAVED if networks[0] is state.chosen.network else _TWIN) + _CHOSE_LAYERS
    return Twins(networks[: len(mixed.twins)], mixed, method)


def holdout(data: Loaded, twins: Twins) -> Holdout | None:
    """Score the first twin on its validation rows. The scores are computed on the workers that hold those rows."""
    problem, network = data.problem, twins.networks[0]
    predict: Callable[[Block], Array] = partial(raw_prediction, point=data.point(network))
    if mixed := twins.mixed(0):
        shallow = Polynomial(problem.whitening.mean, problem.to_x(network), data.deviation)
        predict = partial(deep_prediction, function=mixed.added_to(shallow))
    held, coding = (
        splits(problem.summary)[0][1],
        replace(data.prepared.coding, encoding=Encoding(Schema(0)), latest=None),
    )
    if not problem.summary.held_out_rows:
        held = replace(held, fraction=min(SCORED_ROWS / problem.summary.count(held), 1.0))
    found, constant = problem.engine.reduce(score_block, predict, data.prepared.loss, coding, rows=held), None
    if _must_score_constant(data):
        predict = partial(raw_prediction, point=problem.point(constant_state(problem).chosen.network))
        constant = problem.engine.reduce(score_block, predict, data.prepared.loss, coding, rows=held)
    return _holdout(data, twins, found, constant, twins.method)


def scores_of_rows(data: Loaded, twins: Twins, raw: Array, y: Array, weight: Array) -> Holdout | None:
    """Return the validation scores of a fit with a time column, computed on the latest rows of the driver's sample.

    `raw` and `y` are the twin's raw predictions and the coded targets for those rows, with shape (outputs,
    rows).
    """
    loss, keys = data.prepared.loss, np.random.default_rng(0).random(len(weight))
    constant = np.zeros_like(raw) + constant_state(data.problem).chosen.network.intercept[:, None]
    found, plain = (_breakdown(each, y, weight, keys, loss, data.prepared.coding) for each in (raw, constant))
    method = twins.method + _LATEST
    return _holdout(data, twins, found, plain if _must_score_constant(data) else None, method)


def _must_score_constant(data: Loaded) -> bool:
    """Return whether the baseline score must be computed by scoring a constant prediction.

    That is unnecessary if the main metric is R² or accuracy and there is no offset. A constant's R² is then
    0, and its accuracy is the frequency of the largest class.
    """
    return data.prepared.loss.headline != "r2" or data.settings.offset is not None


def _holdout(
    data: Loaded, twins: Twins, found: Breakdown, constant: Breakdown | None, method: str
) -> Holdout | None:
    """Build a `Holdout` from the scores of the twin and of any constant. Return None if the rows have no weight."""
    if not found.scores.weight:
        return None
    weighted = (
        data.prepared.has_weights
        if data.prepared.validation is None
        else data.prepared.validation.weight is not None
    )
    metric = "accuracy" if data.settings.task == "classify" else data.prepared.loss.headline
    baseline = constant.scores.summary()[metric] if constant else None
    return Holdout(data, twins, found, method, weighted, baseline)


def twin_networks(
    data: Loaded, state: State, may_refit: bool, iterations: int, has_seen: bool
) -> tuple[Network, ...]:
    """Return networks that have not seen the validation rows. The i-th network has not seen those of split i.

    The final network is used if it was trained without those rows, or else the networks from the search for
    alpha. Failing both, one network is refitted if `may_refit` allows it. Otherwise the result is empty.
    """
    if data.plan.stages[-1].folds and not has_seen:
        return (state.chosen.network,)
    if state.searched:
        return state.searched.networks
    twin = _refitted(data, state, iterations) if may_refit else None
    return (twin,) if twin else ()


def _refitted(data: Loaded, state: State, iterations: int) -> Network | None:
    """Repeat the fit with the chosen penalties, leaving out the validation rows of the first split.

    The repeat could converge far more slowly than the original, so it is limited to about the original's
    `iterations`. Return None if the time limit stops it.
    """
    problem, result = data.problem, data.model(state).result
    rest = replace(problem, rows=splits(problem.summary)[0][0]).on_at_most(
        SEARCH_CELLS / (data.shape.cells_per_row + 1)
    )
    names = ("alpha", "linear_alpha", "cube_alpha", "frequency_power")
    given = {name: result[name] for name in names if result[name] is not None}
    max_iter = min(data.settings.max_iter, max(iterations, HISTORY))
    settings = replace(data.settings, certify=False, max_iter=max_iter, **given)
    planned = plan(replace(data.shape, rows=round(rest.n_rows)), settings, data.residency)
    (last,) = deque(run(rest, planned, settings), maxlen=1)
    return None if last.stop_reason == "max_seconds" else last.chosen.network


def deep_prediction(block: Block, function: Deep) -> Array:
    """Return the raw predictions of a model with product layers for a block, with shape (outputs, rows)."""
    raw = np.empty_like(block.y[: function.n_outputs])
    for part, _, projections in project(block, function.layer, function.center):
        raw[:, part] = function.of_projections(projections, block.dtype).T
    return raw


def score_block(block: Block, predict: Callable[[Block], Array], loss: Loss, coding: Coding) -> Breakdown:
    """Return the scores of one block's rows, in a form that can be added up over blocks."""
    raw, y, weight, keys = (
        to_host(a).astype(float) for a in (predict(block), block.y, block.weight, block.key)
    )
    return _breakdown(raw, y, weight, keys, loss, coding)


def _breakdown(raw: Array, y: Array, weight: Array, keys: Array, loss: Loss, coding: Coding) -> Breakdown:
    """Return the scores of raw predictions against coded targets, in the user's units and labels.

    Rows count by the user's row weights. Class weights affect only training, so they are divided out here.
    """
    targets = coding.targets
    assert targets is not None
    # If the data has offsets, they are an extra last row of `y`. They are moved to the raw predictions.
    raw, y = raw + y[len(raw) :].sum(axis=0), y[: len(raw)]
    true, weight = targets.decode(y), weight * coding.weight_scale
    if isinstance(targets, LabelCoding):
        return Breakdown.of_labels(raw.T, true, weight, loss)
    if not isinstance(targets, ClassCoding):
        raw = np.fmax(
            raw.T * targets.scale + targets.offset, -np.inf if targets.floor is None else targets.floor
        )
        return Breakdown.of_amounts(loss.ordered(raw), true, weight, loss, keys)
    class_weight = np.ones(len(targets.classes)) if targets.class_weight is None else targets.class_weight
    return Breakdown.of_classes(raw.T, true, weight / class_weight[true], loss)

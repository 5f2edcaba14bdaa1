"""The mixing weights with which GECO's network and the stacks are added up, fitted on validation rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize

from dpoly.blocks.block import EARLIER_FOLD, FOLDS
from dpoly.geco.plan import VALIDATION_ROWS
from dpoly.geco.validation import level_shifts
from dpoly.layers import plan
from dpoly.layers.plan import coarse
from dpoly.linalg.krylov import Floats
from dpoly.losses.base import Loss
from dpoly.models.deep import Deep
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack


@dataclass(frozen=True)
class ValidationRows:
    """Held-out validation rows, with the outputs of several models on them.

    `outputs` is (models, outputs, rows), with GECO's network first. A raw prediction is `constant` plus a
    weighted sum of the models' outputs.

    If a time column chose the validation rows, `periods` has each row's period of time. Each model's mean
    level is then corrected within each period, as in GECO's own search.
    """

    outputs: Floats
    y: Floats
    weight: Floats
    constant: Floats
    loss: Loss
    periods: Any = None

    @cached_property
    def levelled(self) -> tuple[Floats, Floats]:
        """`outputs` and `constant`, with each model's mean level corrected in each of any `periods`.

        The constant has the shape (outputs, rows) if there are periods, and otherwise (outputs, 1).
        """
        constant = self.constant[:, None]
        if self.periods is None:
            return self.outputs, constant
        weights, shifts = self.weight[:, None] * (self.periods[:, None] == np.arange(FOLDS)), []
        for raw in (constant + np.zeros(self.outputs.shape[1:]), *(constant + self.outputs)):
            slopes, curvatures = self.loss.evaluate(raw, self.y)[1], self.loss.curvature(raw, self.y)
            shifts.append(level_shifts(slopes @ weights, curvatures @ weights)[:, self.periods])
        return self.outputs + shifts[1:] - shifts[0], constant + shifts[0]

    def balanced(self) -> "ValidationRows":
        """These rows, with more weight on those of the earlier period if there is a time column.

        The factor is the square root of the ratio of GECO's mean error on the latest rows to that on the
        earlier ones, and at least 1. Otherwise an error that no model can avoid, such as on a category that
        has only just appeared, would hide all progress.
        """
        if self.periods is None or (is_earlier := self.periods == EARLIER_FOLD).all() or not is_earlier.any():
            return self
        parts = self.metric(np.eye(len(self.outputs))[0])
        latest, earlier = (parts[rows].sum() / self.weight[rows].sum() for rows in (~is_earlier, is_earlier))
        factor = coarse(np.sqrt(max(latest / earlier, 1))) if earlier > 0 else 1
        return replace(self, weight=self.weight * np.where(is_earlier, factor, 1))

    @property
    def effective_rows(self) -> float:
        """The effective sample size: the number of equally weighted rows that would be as informative."""
        return self.weight.sum() ** 2 / (self.weight @ self.weight)

    @property
    def can_judge(self) -> bool:
        """Whether the validation rows suffice to compare models.

        There must be enough of them. In a regression, a constant prediction's error must also be spread over
        enough rows, and not come from a few outliers.
        """
        none = np.zeros(len(self.outputs))
        each, are_classes = self.metric(none), self.loss.mistakes(self.raw(none), self.y) is not None
        has_light_tail = are_classes or each.sum() ** 2 >= plan.TAIL_ROWS * (each @ each)
        return self.effective_rows >= VALIDATION_ROWS and has_light_tail

    def raw(self, weights: Floats) -> Floats:
        """The raw predictions, (outputs, rows), of the mix with these weights on the models."""
        return np.tensordot(weights, self.levelled[0], 1) + self.levelled[1]

    def metric(self, weights: Floats) -> Floats:
        """Each row's contribution to the mean validation metric of the mix with these weights on the models."""
        return self.loss.metric(self.raw(weights), self.y) * self.weight / self.weight.sum()

    def first_score(self) -> float:
        """The validation metric of the first model alone, divided by that of the constant prediction."""
        alone = np.eye(len(self.outputs))[0]
        return float(self.metric(alone).sum() / (self.metric(0 * alone).sum() or 1))


@dataclass(frozen=True)
class Mix:
    """The mixing `weights`: that of GECO's network first, and then one for each recipe.

    `ratio` is the validation score of the mix divided by that of GECO's network alone, so below 1 is a gain.
    """

    weights: Floats
    ratio: float


@dataclass(frozen=True)
class Mixed:
    """The trained stacks, and how they combine with GECO's network.

    The raw prediction is constant + weight * (GECO's prediction - constant) + the sum of the stacks' outputs.

    - stacks: the final stacks, already multiplied by their mixing weights, which sum to `layers_weight`.
    - twins: for each validation split in use, the stacks that were not trained on its validation rows.
    - ratio: the validation score of the mix divided by that of GECO's network alone.
    - notes: for each stack, what a later warm start needs to continue training it.
    - noise: the noise level that scaled the ridge penalties (`LayerState.noise`).
    """

    constant: Floats
    weight: float
    layers_weight: float
    stacks: tuple[Stack, ...]
    twins: tuple[tuple[Stack, ...], ...]
    ratio: float
    notes: tuple[dict[str, Any], ...] = ()
    noise: float = 1.0

    def lineage(self, scale: Any, offset: Any) -> dict[str, Any]:
        """What a model's file records so that a warm start can continue training the stacks.

        Each stack's note gets a `base`. A stack of the model from `added_to`, divided by its mixing weight
        and with `base` added, is a complete predictor of the target.
        """
        bases = [self.constant * scale + offset] * len(self.notes)
        bases[0] = bases[0] * (1 - (1 - self.weight) / self.notes[0]["weight"])
        return {
            "stacks": [note | {"base": base} for note, base in zip(self.notes, bases, strict=True)],
            "noise": self.noise,
        }

    def added_to(self, function: Polynomial, scale: Any = 1.0, offset: Any = 0.0) -> Deep:
        """The complete model: GECO's network, `function`, mixed with the stacks.

        The outputs of `function` are already converted to the target's units, by `scale` and `offset`. The
        same conversion is applied to the stacks here.
        """
        first, *others = self.stacks
        rest = (1 - self.weight) * (self.constant * scale + offset)
        stacks = first.scaled(scale, rest), *(stack.scaled(scale) for stack in others)
        return Deep(function.center, function.network, function.deviation, float(self.weight), stacks)


@np.errstate(over="ignore", invalid="ignore")
def mix(held: ValidationRows, optional: bool) -> Mix:
    """Fits the mixing weights on the validation rows.

    If the stacks are `optional` and improve the score too little, GECO's network gets all the weight.
    """
    alone = np.eye(len(held.outputs))[0]
    if optional and not held.can_judge:
        return Mix(alone, 1.0)
    used = np.append(True, held.outputs[1:].any(axis=(1, 2)))
    weights = _best_weights(held, used)
    if (slight := used & (weights < plan.LEAST_WEIGHT) & (alone == 0)).any():
        weights = _best_weights(held, used & ~slight)
    if not optional and not weights[1:].any():
        weights = (1 - plan.LEAST_WEIGHT) * alone + plan.LEAST_WEIGHT * np.eye(len(alone))[1]
    if held.periods is not None:
        # With a time column, weights that sum to over 1 compensate for the target's growth since the training
        # rows. The refit on all rows learns that growth itself, so the sum is capped at 1.
        weights = weights / max(weights.sum(), 1)
    # The baseline is GECO's network at its own best weight. Otherwise the stacks would get the credit for a
    # gain that merely rescaling the network gives.
    own = _best_weights(held, alone > 0)
    before, after = held.metric(own if held.periods is None else np.minimum(own, 1)), held.metric(weights)
    gains = before - after
    explained = held.metric(0 * alone).sum() - after.sum()
    least = max(
        plan.SIGNIFICANCE * np.sqrt(len(gains)) * gains.std(), plan.MARGIN * min(before.sum(), explained)
    )
    if optional and not (weights[1:].any() and gains.sum() > least):
        return Mix(alone, 1.0)
    return Mix(weights, float(after.sum() / (held.metric(alone).sum() or 1)))


def _best_weights(held: ValidationRows, used: Any) -> Floats:
    """The non-negative weights on the `used` models that minimise the validation loss plus a prior.

    The weights need not sum to 1, since a mean of classifiers is less confident than it should be.
    """
    even = used / used.sum()

    def losses(weights: Floats) -> tuple[Floats, Floats]:
        values, slopes = held.loss.evaluate(held.raw(weights), held.y)
        return values * held.weight, np.tensordot(held.levelled[0], slopes * held.weight, 2)

    starts = [even, *np.eye(len(used))[used]]
    start = min(starts, key=lambda weights: np.nan_to_num(losses(weights)[0].sum(), nan=np.inf))
    total = max((each := losses(start)[0]).sum(), 1e-300)
    # `prior_scale` is 1 / (the effective number of rows that contribute to the loss), and scales the prior.
    # If a few rows make up the loss, as with nearly separable classes, only those few count as evidence.
    prior_scale = np.sum((each / total) ** 2)

    def objective(weights: Floats) -> tuple[float, Floats]:
        (values, gradient), apart, excess = losses(weights), weights - even * weights.sum(), weights.sum() - 1
        prior = plan.EVEN_ROWS * apart @ apart + plan.SUM_ROWS * excess**2
        in_prior = 2 * (plan.EVEN_ROWS * apart + plan.SUM_ROWS * excess)
        return values.sum() / total + prior_scale * prior, gradient / total + prior_scale * in_prior

    bounds = [(0, None if each else 0) for each in used]
    return minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B").x

"""The weights with which GECO's network and the stacks are added up, from their outputs on validation rows."""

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
class Held:
    """Validation rows. `outputs` is (models, outputs, n), GECO's first, and a prediction adds `constant` to them.

    If they are the latest rows, they have `periods`, in each of which a model's level is corrected as in GECO's search.
    """

    outputs: Floats
    y: Floats
    weight: Floats
    constant: Floats
    loss: Loss
    periods: Any = None

    @cached_property
    def levelled(self) -> tuple[Floats, Floats]:
        """The outputs and the constant, (outputs, n) or (outputs, 1), with any such corrections."""
        constant = self.constant[:, None]
        if self.periods is None:
            return self.outputs, constant
        weights, shifts = self.weight[:, None] * (self.periods[:, None] == np.arange(FOLDS)), []
        for raw in (constant + np.zeros(self.outputs.shape[1:]), *(constant + self.outputs)):
            slopes, curvatures = self.loss.evaluate(raw, self.y)[1], self.loss.curvature(raw, self.y)
            shifts.append(level_shifts(slopes @ weights, curvatures @ weights)[:, self.periods])
        return self.outputs + shifts[1:] - shifts[0], constant + shifts[0]

    def balanced(self) -> "Held":
        """With a time column, the earlier rows weigh more, by the root of how much better the first model fits them.

        An error that no model can avoid, as on a category that has only just begun, would otherwise hide all progress.
        """
        if self.periods is None or (is_earlier := self.periods == EARLIER_FOLD).all() or not is_earlier.any():
            return self
        parts = self.metric(np.eye(len(self.outputs))[0])
        latest, earlier = (parts[rows].sum() / self.weight[rows].sum() for rows in (~is_earlier, is_earlier))
        factor = coarse(np.sqrt(max(latest / earlier, 1))) if earlier > 0 else 1
        return replace(self, weight=self.weight * np.where(is_earlier, factor, 1))

    @property
    def effective_rows(self) -> float:
        """So many rows of equal weight would tell as much."""
        return self.weight.sum() ** 2 / (self.weight @ self.weight)

    @property
    def can_judge(self) -> bool:
        """Whether the rows are enough, and for amounts, whether enough of them make up the loss of a constant."""
        none = np.zeros(len(self.outputs))
        each, are_classes = self.metric(none), self.loss.mistakes(self.raw(none), self.y) is not None
        has_light_tail = are_classes or each.sum() ** 2 >= plan.TAIL_ROWS * (each @ each)
        return self.effective_rows >= VALIDATION_ROWS and has_light_tail

    def raw(self, weights: Floats) -> Floats:
        return np.tensordot(weights, self.levelled[0], 1) + self.levelled[1]

    def metric(self, weights: Floats) -> Floats:
        """Each row's part of the mean validation score."""
        return self.loss.metric(self.raw(weights), self.y) * self.weight / self.weight.sum()

    def first_score(self) -> float:
        """That of the first model alone, as a share of the constant's."""
        alone = np.eye(len(self.outputs))[0]
        return float(self.metric(alone).sum() / (self.metric(0 * alone).sum() or 1))


@dataclass(frozen=True)
class Mix:
    """`weights` has GECO's first. `ratio` is the validation score of the mix, over that of GECO's network alone."""

    weights: Floats
    ratio: float


@dataclass(frozen=True)
class Mixed:
    """The prediction is `constant`, plus `weight` times what GECO's network adds to that, plus the stacks' outputs.

    For each of the first validation splits, `twins` has stacks that have not seen it. `ratio` is as in `Mix`.
    The stacks' outputs include their weights, which sum to `layers_weight`. `notes` has what a later fit needs of each
    stack, and `noise` is that of `LayerState`.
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
        """For a model's record. A stack of `added_to` predicts alone once it is divided by its weight, and has
        `base` added."""
        bases = [self.constant * scale + offset] * len(self.notes)
        bases[0] = bases[0] * (1 - (1 - self.weight) / self.notes[0]["weight"])
        return {
            "stacks": [note | {"base": base} for note, base in zip(self.notes, bases, strict=True)],
            "noise": self.noise,
        }

    def added_to(self, function: Polynomial, scale: Any = 1.0, offset: Any = 0.0) -> Deep:
        """`function` is GECO's network, with its outputs times `scale` plus `offset`."""
        first, *others = self.stacks
        rest = (1 - self.weight) * (self.constant * scale + offset)
        stacks = first.scaled(scale, rest), *(stack.scaled(scale) for stack in others)
        return Deep(function.center, function.network, function.deviation, float(self.weight), stacks)


@np.errstate(over="ignore", invalid="ignore")
def mix(held: Held, optional: bool) -> Mix:
    """If the stacks are `optional` and gain too little, GECO's network has all the weight."""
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
        # A sum above 1 makes up for growth since the training rows, which the refit then learns for itself.
        weights = weights / max(weights.sum(), 1)
    # The network alone is compared at its own best weight, or the stacks would get the credit for a mere rescaling.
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


def _best_weights(held: Held, used: Any) -> Floats:
    """They need not sum to 1, since a mean of classifiers is less confident than it should be."""
    even = used / used.sum()

    def losses(weights: Floats) -> tuple[Floats, Floats]:
        values, slopes = held.loss.evaluate(held.raw(weights), held.y)
        return values * held.weight, np.tensordot(held.levelled[0], slopes * held.weight, 2)

    starts = [even, *np.eye(len(used))[used]]
    start = min(starts, key=lambda weights: np.nan_to_num(losses(weights)[0].sum(), nan=np.inf))
    total = max((each := losses(start)[0]).sum(), 1e-300)
    # Where a few rows make up the loss, as if the classes are nearly separable, only those few are evidence.
    doubt = np.sum((each / total) ** 2)

    def objective(weights: Floats) -> tuple[float, Floats]:
        (values, gradient), apart, excess = losses(weights), weights - even * weights.sum(), weights.sum() - 1
        prior = plan.EVEN_ROWS * apart @ apart + plan.SUM_ROWS * excess**2
        in_prior = 2 * (plan.EVEN_ROWS * apart + plan.SUM_ROWS * excess)
        return values.sum() / total + doubt * prior, gradient / total + doubt * in_prior

    bounds = [(0, None if each else 0) for each in used]
    return minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B").x

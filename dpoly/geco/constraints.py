"""Interaction and monotonicity constraints, for a network with one output on curves.

A unit has non-zero weights only on the inputs of one allowed group, and descent keeps its other weights at 0.
A monotone input is in no group, so its effect is just the curve that its linear weights describe. Descent
penalises that curve's squared distance from the nearest monotone curve (its isotonic regression), and the
final model gets that nearest curve. So both constraints hold exactly, for every possible input.

A "level" is one feature of a curve: a knot, a category, or the indicator of a missing value.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Network

# A violation of monotonicity is penalised this many times as much as the loss penalises an error of the same
# size. Descent then leaves about a fiftieth of the violation that the data would produce. A larger value
# would slow descent.
STIFFNESS = 50
# The data counts as opposing a monotone constraint if the effect that the constraint suppresses is over
# OPPOSED_RATIO times the effect that remains, and is over OPPOSED_EFFECT. Both effects are root mean squares,
# on the scale of the coded raw prediction.
OPPOSED_RATIO, OPPOSED_EFFECT = 5, 0.1


@dataclass(frozen=True)
class Constraints:
    """The constraints of a fit, in terms of the inputs of `curves`.

    groups: a boolean array (groups, inputs). Each row marks inputs that may appear together in a unit.
    signs: by the index of each monotone input, 1 for increasing or -1 for decreasing.
    shares: each level's fraction of the rows.
    curvature: the loss's second derivative at the best constant, which scales the monotonicity penalty.
    """

    curves: Curves
    groups: Any
    signs: Mapping[int, int]
    shares: Floats
    curvature: float

    def masks(self, inputs: Any) -> Any:
        """Expands boolean masks over inputs, (m, inputs), into masks over the features of those inputs, (m, levels)."""
        return np.repeat(inputs, np.diff(self.curves.edges), axis=1)

    def supports(self, network: Network) -> Any:
        """A boolean array (units, inputs) that marks the inputs on which each unit has non-zero weights."""
        return np.logical_or.reduceat(network.layer[1:] != 0, self.curves.edges[:-1], axis=1)

    def by_support(self, network: Network) -> Iterator[tuple[Any, Network]]:
        """Groups the units by the inputs that they use. Yields each mask of inputs, and a network of just
        those units.
        """
        supports = self.supports(network)
        for inputs in np.unique(supports, axis=0):
            yield inputs, network.without_affine().keep((supports == inputs).all(axis=1))

    def free_weights(self, network: Network) -> Any:
        """A mask of the layer's trainable weights: all linear weights, and each unit's on the inputs that it uses."""
        return self.masks(np.vstack([np.ones(len(self.curves.inputs), bool), self.supports(network)]))

    def _nearest(self, linear: Floats) -> Iterator[tuple[int, slice, Floats, Floats, Floats]]:
        """Yields the isotonic regression of each monotone input's curve under the weights `linear`.

        Each item is the input's index, the slice of its knots among the features, the knots' weights in the
        regression, the curve's values at the knots, and the nearest monotone values.
        """
        for j, sign in self.signs.items():
            knots = slice(self.curves.edges[j], self.curves.edges[j + 1] - 1)
            mass = self.shares[knots] + 1e-3 * self.shares[knots].mean() + 1e-12
            curve = linear[knots] * (np.arange(knots.start, knots.stop) != self.curves.common[j]).astype(
                np.float64
            )
            yield j, knots, mass, curve, isotonic_regression(curve, weights=mass, increasing=sign > 0).x

    def breach(self, linear: Floats) -> tuple[float, Floats]:
        """The penalty on linear weights (on the features, not on z) for violating monotonicity, and its gradient."""
        cost, gradient = 0.0, np.zeros(len(linear))
        for _, knots, mass, curve, nearest in self._nearest(linear):
            gradient[knots] = STIFFNESS * self.curvature * mass * (curve - nearest)
            cost += float(gradient[knots] @ (curve - nearest)) / 2
        gradient[self.curves.common] = 0
        return cost, gradient

    def opposed(self, linear: Floats) -> Iterator[int]:
        """Yields the indices of the monotone inputs whose effect in the data runs mainly against their
        required direction.
        """
        for j, _, mass, curve, nearest in self._nearest(linear):
            refused = mass @ (STIFFNESS * (curve - nearest)) ** 2
            kept = mass @ (nearest - np.average(nearest, weights=mass)) ** 2
            if refused > OPPOSED_RATIO**2 * kept and refused > OPPOSED_EFFECT**2:
                yield j

    def enforced(self, network: Network, center: Floats) -> Network:
        """The network with each monotone input's curve replaced by its isotonic regression. Its input is x -
        `center`.
        """
        layer, intercept = network.layer.astype(np.float64), network.intercept.copy()
        for j, knots, _, _, nearest in self._nearest(network.layer[0]):
            levels, common = slice(knots.start, knots.stop + 1), self.curves.common[j] - knots.start
            # The input's most common level is the reference and has no feature, so its value moves into the
            # intercept.
            curve = np.append(nearest, layer[0, knots.stop] * (common != len(nearest)))
            intercept += curve[common] + (curve - curve[common] - layer[0, levels]) @ center[levels]
            layer[0, levels] = curve - curve[common]
        return replace(network, layer=layer, intercept=intercept)


def groups_of(owners: Sequence[str], allowed: Sequence[Sequence[str]] | None, monotone: Sequence[str]) -> Any:
    """Builds the mask `Constraints.groups`.

    `owners` names the column that each input comes from. `allowed` lists the groups of columns that may
    interact. If it is None, all columns except the `monotone` ones form a single group.
    """
    if allowed is None:
        return ~np.isin(owners, monotone)[None]
    return np.array([np.isin(owners, group) for group in allowed], bool).reshape(len(allowed), len(owners))

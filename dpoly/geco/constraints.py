"""Constraints on a network of one output on curves: which inputs may share a unit, and which curves are monotone.

A unit has weights only on the inputs of one group, and keeps its zeros. A monotone input is in no group, so its curve
is its linear weights. Descent pays for that curve's squared distance from the nearest monotone one, and the model gets
that nearest one. So both constraints hold exactly, for every input.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Network

# A breach of monotonicity costs this many times what an error of its size costs in the loss. Descent then leaves about
# a fiftieth of the breach that the data asks for, and a stiffer cost would slow it.
STIFFNESS = 50
# The data opposes a direction if the effect that the constraint refuses is this many times the one that it keeps, and
# has at least the second size as a root mean square, on the scale of the coded raw prediction.
OPPOSED_RATIO, OPPOSED_EFFECT = 5, 0.1


@dataclass(frozen=True)
class Constraints:
    """`groups` is (groups, inputs), and marks those that may share a unit. `signs` has 1 or -1 for each monotone input.

    `shares` is each level's share of the rows, and `curvature` the loss's.
    """

    curves: Curves
    groups: Any
    signs: Mapping[int, int]
    shares: Floats
    curvature: float

    def masks(self, inputs: Any) -> Any:
        """For rows that mark inputs, rows that mark their levels."""
        return np.repeat(inputs, np.diff(self.curves.edges), axis=1)

    def supports(self, network: Network) -> Any:
        """(units, inputs): those on which each unit has weights."""
        return np.logical_or.reduceat(network.layer[1:] != 0, self.curves.edges[:-1], axis=1)

    def by_support(self, network: Network) -> Iterator[tuple[Any, Network]]:
        """Each set of inputs on which some units have their weights, and those units alone."""
        supports = self.supports(network)
        for inputs in np.unique(supports, axis=0):
            yield inputs, network.without_affine().keep((supports == inputs).all(axis=1))

    def free_weights(self, network: Network) -> Any:
        """Marks the weights of the layer that may change: the linear ones, and each unit's on its own inputs."""
        return self.masks(np.vstack([np.ones(len(self.curves.inputs), bool), self.supports(network)]))

    def _nearest(self, linear: Floats) -> Iterator[tuple[int, slice, Floats, Floats, Floats]]:
        """For each monotone input: its place, its knots' levels and masses, its curve, and the nearest monotone one."""
        for j, sign in self.signs.items():
            knots = slice(self.curves.edges[j], self.curves.edges[j + 1] - 1)
            mass = self.shares[knots] + 1e-3 * self.shares[knots].mean() + 1e-12
            curve = linear[knots] * (np.arange(knots.start, knots.stop) != self.curves.common[j]).astype(
                np.float64
            )
            yield j, knots, mass, curve, isotonic_regression(curve, weights=mass, increasing=sign > 0).x

    def breach(self, linear: Floats) -> tuple[float, Floats]:
        """What linear weights on the features pay for not being monotone, and the gradient of that."""
        cost, gradient = 0.0, np.zeros(len(linear))
        for _, knots, mass, curve, nearest in self._nearest(linear):
            gradient[knots] = STIFFNESS * self.curvature * mass * (curve - nearest)
            cost += float(gradient[knots] @ (curve - nearest)) / 2
        gradient[self.curves.common] = 0
        return cost, gradient

    def opposed(self, linear: Floats) -> Iterator[int]:
        """The monotone inputs whose effect in the data goes mainly against their direction."""
        for j, _, mass, curve, nearest in self._nearest(linear):
            refused = mass @ (STIFFNESS * (curve - nearest)) ** 2
            kept = mass @ (nearest - np.average(nearest, weights=mass)) ** 2
            if refused > OPPOSED_RATIO**2 * kept and refused > OPPOSED_EFFECT**2:
                yield j

    def enforced(self, network: Network, center: Floats) -> Network:
        """A network on the features less `center`, with the nearest monotone curves in place of its own."""
        layer, intercept = network.layer.astype(np.float64), network.intercept.copy()
        for j, knots, _, _, nearest in self._nearest(network.layer[0]):
            levels, common = slice(knots.start, knots.stop + 1), self.curves.common[j] - knots.start
            # The common level has no feature, so its value moves to the intercept.
            curve = np.append(nearest, layer[0, knots.stop] * (common != len(nearest)))
            intercept += curve[common] + (curve - curve[common] - layer[0, levels]) @ center[levels]
            layer[0, levels] = curve - curve[common]
        return replace(network, layer=layer, intercept=intercept)


def groups_of(owners: Sequence[str], allowed: Sequence[Sequence[str]] | None, monotone: Sequence[str]) -> Any:
    """`Constraints.groups`, from the column of each input, the groups of columns that are `allowed`, and the
    monotone ones."""
    if allowed is None:
        return ~np.isin(owners, monotone)[None]
    return np.array([np.isin(owners, group) for group in allowed], bool).reshape(len(allowed), len(owners))

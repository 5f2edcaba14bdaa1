"""Making a network of named pairs straight between its knots, so that its rating table needs only interpolation.

A square (a + b)² of two curves has the product 2ab, and also a² and b², which are parabolas between two knots. Each
parabola is replaced by its chord. That changes nothing at a knot, and between two knots it changes a square by at most
a quarter of its curve's squared step.
"""

from dataclasses import replace

import numpy as np

from dpoly.geco.constraints import Constraints
from dpoly.geco.steps.descent import diagonalized
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def straightened(network: Network, constraints: Constraints, center: Floats) -> Network:
    """For a network on the features less `center`. The product of two curves then takes two squares."""
    curves, result = constraints.curves, network.affine()
    for inputs, units in constraints.by_support(network):
        parts = units = replace(units, layer=units.layer * ~np.isin(np.arange(curves.width), curves.common))
        for j in np.flatnonzero(inputs):
            if (each := curves.inputs[j]).knots is None or each.banded:
                continue
            levels, own = slice(*curves.edges[j : j + 2]), np.zeros_like(units.layer)
            own[:, levels] = units.layer[:, levels]
            squares = units.outputs[:, 0] @ (own[1:, levels] - (own[1:] @ center)[:, None]) ** 2
            # The common level has no feature, so its value goes to the intercept.
            own[0, levels] = squares - squares[each.common]
            intercept = np.array([squares[each.common] + own[0] @ center])
            parts += Network(intercept, own, -units.outputs, units.n_squares)
        result += parts.affine() + diagonalized(parts.without_affine())
    return result.keep(result.strengths() > 1e-12 * result.strengths().max(initial=0))

"""Makes a network of named pairs linear in each input between knots, so that its rating table needs only interpolation.

A square (a + b)² of two piecewise-linear curves contains the product 2ab, and also a² and b², which are
parabolas between neighbouring knots. Each parabola is replaced by its chord. That changes nothing at a knot.
Between two knots it changes the square by at most a quarter of the squared difference between the curve's
values at those knots.
"""

from dataclasses import replace

import numpy as np

from dpoly.geco.constraints import Constraints
from dpoly.geco.steps.descent import diagonalized
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


def straightened(network: Network, constraints: Constraints, center: Floats) -> Network:
    """The network with each parabola between knots replaced by its chord. Its input is x - `center`.

    The remaining product of two curves needs two squares, since 4ab = (a + b)² - (a - b)².
    """
    curves, result = constraints.curves, network.affine()
    for inputs, units in constraints.by_support(network):
        parts = units = replace(units, layer=units.layer * ~np.isin(np.arange(curves.width), curves.common))
        for j in np.flatnonzero(inputs):
            if (each := curves.inputs[j]).knots is None or each.banded:
                continue
            levels, own = slice(*curves.edges[j : j + 2]), np.zeros_like(units.layer)
            own[:, levels] = units.layer[:, levels]
            squares = units.outputs[:, 0] @ (own[1:, levels] - (own[1:] @ center)[:, None]) ** 2
            # The input's most common level is the reference and has no feature, so its value moves into the
            # intercept.
            own[0, levels] = squares - squares[each.common]
            intercept = np.array([squares[each.common] + own[0] @ center])
            parts += Network(intercept, own, -units.outputs, units.n_squares)
        result += parts.affine() + diagonalized(parts.without_affine())
    return result.keep(result.strengths() > 1e-12 * result.strengths().max(initial=0))

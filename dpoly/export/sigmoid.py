"""Approximates a sigmoid network by affine maps and squares, to within a given error (the GECO paper's Theorem 4).

Each unit's sigmoid is replaced by its Chebyshev series on the interval that its input can reach. A series of
degree n is split into about √n short series, each multiplied by a Chebyshev polynomial T(j √n), and all the
Chebyshev polynomials are computed by doubling formulas. A unit therefore takes about log₂ n layers, with a
few times √n squares in each, and no intermediate value grows large.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse
from scipy.special import expit

from dpoly.errors import DpolyError, check_number
from dpoly.export.layered import Builder, Forms, LayeredNetwork
from dpoly.linalg.krylov import Floats

# The approximate limit on the degree of one unit's Chebyshev series.
MAX_DEGREE = 4096
# The smallest error to which one unit can be approximated. Rounding in float64 prevents a smaller one.
FINEST = 1e-13


def from_sigmoid(
    network: Any, low: Any, high: Any, error: float, *, probability: bool = False
) -> LayeredNetwork:
    """Approximate a sigmoid network by a polynomial network, to within a given error on a box of inputs.

    This is Theorem 4 of the GECO paper. Interval arithmetic bounds the input of each sigmoid unit, and the unit
    becomes a Chebyshev series on that interval. Outside the box the result is meaningless, and soon overflows.

    Parameters
    ----------
    network : MLPRegressor, MLPClassifier or list of (weights, bias)
        A fitted scikit-learn MLP with `activation="logistic"`, or its layers, with weights of shape (inputs,
        outputs) and biases of shape (outputs,). The last layer is taken without an activation, so it gives a
        regressor's prediction or a classifier's logits.
    low : float or array-like of shape (n_features,)
        The lowest value of each input.
    high : float or array-like of shape (n_features,)
        The highest value of each input.
    error : float
        The largest absolute error allowed in any output, for any input with `low <= x <= high`.
    probability : bool, default=False
        Whether a sigmoid also follows the last layer. For a classifier of two classes, the result is then the
        probability of the second class.

    Returns
    -------
    LayeredNetwork
        The approximation, as affine maps and squares.

    Raises
    ------
    DpolyError
        If a unit would need a series of a degree above about 4,096, or an error below 1e-13.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.special import expit
    >>> from dpoly import from_sigmoid
    >>> layers = [(np.array([[2.0], [-1.0]]), np.zeros(1)), (np.ones((1, 1)), np.zeros(1))]
    >>> network = from_sigmoid(layers, low=0, high=1, error=1e-4)
    >>> bool(abs(network([[0.5, 0.25]])[0, 0] - expit(0.75)) < 1e-4)
    True
    """
    check_number("error", error, numbers.Real, 1e-12, 1e12)
    layers = _layers(network, probability)
    try:
        low, high = (np.broadcast_to(np.asarray(end, float), len(layers[0][0])) for end in (low, high))
    except ValueError:
        raise DpolyError(
            f"low and high must be numbers, or one for each of the {len(layers[0][0])} inputs."
        ) from None
    if not (np.isfinite(high - low) & (low <= high)).all():
        raise DpolyError("low and high must be finite, with low <= high.")

    # `spread` bounds the error of each value of a layer, supposing that every sigmoid is approximated with an
    # error of 1. Dividing by it gives `each`, the error that a single sigmoid may have.
    spread = np.zeros(len(low))
    for weights, _ in layers[:-1]:
        # An error in a sigmoid's input is divided by 4, because the sigmoid's slope is at most 1/4.
        spread = 1 + spread @ np.abs(weights) / 4
    each = 0.9 * error / max(np.max(spread @ np.abs(layers[-1][0])), 1e-300)

    # Interval arithmetic: each exact value of the current layer lies within `radius` of `middle`.
    middle, radius, spread = (low + high) / 2, (high - low) / 2, np.zeros(len(low))
    builder = Builder(middle)
    values = builder.affine(scipy.sparse.eye_array(len(low)), middle)
    for weights, bias in layers[:-1]:
        middle, radius = middle @ weights + bias, radius @ np.abs(weights)
        spread = spread @ np.abs(weights)
        reach = radius + each * spread + 1e-9
        scaled = builder.affine(weights.T / reach[:, None], (bias - middle) / reach, values)
        values = series(builder, scaled, _coefficients(middle, reach, each))
        top, bottom = expit(middle + radius), expit(middle - radius)
        middle, radius, spread = (top + bottom) / 2, (top - bottom) / 2, 1 + spread / 4
    return builder.finish(builder.affine(layers[-1][0].T, layers[-1][1], values))


def _layers(network: Any, probability: bool) -> list[tuple[Floats, Floats]]:
    """Return the network as a checked list of (weights, bias). A sigmoid follows each layer but the last.

    With `probability`, an identity layer is appended, so that a sigmoid also follows the network's own last
    layer.
    """
    if hasattr(network, "activation"):
        if network.activation != "logistic" or not hasattr(network, "coefs_"):
            raise DpolyError("The MLP must be fitted, with activation='logistic'.")
        if network.out_activation_ == "exp":
            raise DpolyError(
                "The MLP ends in an exponential. Give its (weights, bias) pairs, to get the logarithm."
            )
        if probability and network.out_activation_ != "logistic":
            raise DpolyError(
                "probability=True needs an MLP whose output is a sigmoid: a classifier of two classes."
            )
        network = zip(network.coefs_, network.intercepts_, strict=True)
    layers = [(np.asarray(weights, float), np.asarray(bias, float)) for weights, bias in network]
    ends = [bias.shape for _, bias in layers]
    if not layers or [w.shape for w, _ in layers] != [
        a + b for a, b in zip([layers[0][0].shape[:1], *ends], ends, strict=False)
    ]:
        raise DpolyError(
            "Each layer must be (weights, bias) of shapes (inputs, outputs) and (outputs,), in a chain."
        )
    return layers + [(np.eye(len(layers[-1][1])), np.zeros(len(layers[-1][1])))] * probability


def _coefficients(middle: Floats, reach: Floats, error: float) -> Floats:
    """Return the Chebyshev coefficients of sigmoid(middle + reach t) on -1 <= t <= 1, of shape (degree + 1, units).

    The series is cut where the absolute values of the dropped coefficients sum to at most `error`.
    """
    # The sigmoid's poles at ±πi make coefficient n fall at least as fast as exp(-n asinh(π / reach)), which
    # gives a degree that is enough for the error.
    enough = (5 - math.log(min(max(error, 1e-300), 1))) / math.asinh(math.pi / reach.max())
    if enough > 2 * MAX_DEGREE or error < FINEST:
        raise DpolyError(
            f"A unit's input reaches ±{reach.max():.3g} and its sigmoid must be within {error:.1g}, which takes a "
            f"degree near {enough:,.0f}. The limits are about {MAX_DEGREE:,} and {FINEST:g}. Narrow the range, "
            "allow a larger error, or train with a stronger penalty."
        )
    count = 2 * int(enough) + 16
    nodes = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    terms = scipy.fft.dct(expit(middle + np.outer(nodes, reach)), axis=0) / count
    terms[0] /= 2
    tails = np.cumsum(np.abs(terms[::-1]), axis=0)[::-1].max(axis=1)
    return terms[: max(int(np.sum(tails > error)), 2)]


def series(builder: Builder, x: Forms, coefficients: Floats) -> Forms:
    """Add the layers that compute the Chebyshev series Σ coefficients[n] Tₙ(x) for each form in x.

    It uses Paterson and Stockmeyer's method: short series in T(0) ... T(s - 1), the "baby steps", are
    multiplied by T(s), T(2s), ..., the "giant steps".
    """
    step = 2 ** math.ceil(math.log2(len(coefficients)) / 2)
    table = np.pad(coefficients, ((0, -len(coefficients) % step), (0, 0))).reshape(-1, step, x.shape[0])
    # With s = `step`, the identity T(js + i) = 2 T(js) T(i) - T(js - i) rewrites the series so that row j of
    # `table` holds the coefficients of the short series that multiplies T(js).
    for j in range(len(table) - 1, 0, -1):
        table[j - 1, :0:-1] -= table[j, 1:]
        table[j, 1:] *= 2
    babies, _ = _chebyshev(builder, x, step if len(table) > 1 else step - 1, [])
    short = [
        sum(scipy.sparse.diags_array(c) @ baby for c, baby in zip(row, babies, strict=False)) for row in table
    ]
    if len(short) == 1:
        return short[0]
    giants, short = _chebyshev(builder, babies[step], len(short) - 1, short)
    return sum(builder.multiply(*zip(short, giants, strict=True)))


def _chebyshev(
    builder: Builder, x: Forms, degree: int, carried: Sequence[Forms]
) -> tuple[list[Forms], list[Forms]]:
    """Add the layers that compute the Chebyshev polynomials T(0) to T(degree) of x. Each layer doubles the degree.

    It returns those polynomials, and the forms `carried` after they have passed unchanged through the new
    layers.
    """
    known = [builder.constant(np.ones(x.shape[0])), x]
    while (top := len(known) - 1) < degree:
        steps = range(1, min(top, degree - top) + 1)
        results = builder.multiply(
            *((form, None) for form in (*known[1:], *carried)), *((known[top], known[i]) for i in steps)
        )
        known = [builder.constant(np.ones(x.shape[0])), *results[:top]]
        carried, products = results[top : top + len(carried)], results[top + len(carried) :]
        known += [2 * product - known[top - i] for i, product in zip(steps, products, strict=True)]
    return known, list(carried)

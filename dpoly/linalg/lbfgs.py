"""Preconditioned L-BFGS with a backtracking line search. An iteration usually evaluates the objective only once."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import get_blas_funcs

from dpoly.errors import OutOfTime, Overflow
from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Descent:
    """The outcome of a descent: the point `x` that it reached, and the objective's `value` there.

    `rate` is the mean fraction by which each of the last few iterations lowered the objective. It is 0 unless
    the descent ended at its limit on iterations.
    """

    x: Floats
    value: float
    iterations: int
    converged: bool
    rate: float = 0.0


def minimize(
    objective: Callable[[Floats], tuple[float, Floats]],
    x: Floats,
    precondition: Callable[[Floats], Floats],
    iterations: int,
    tol: float,
    history: int,
    window: int,
    first: tuple[float, Floats] | None = None,
) -> Descent:
    """Minimises `objective`, which returns a value and a gradient, for at most `iterations` iterations from `x`.

    `first` is the value and the gradient at `x`, if they are already known. `precondition` applies an
    estimate of the inverse Hessian, which L-BFGS improves with the last `history` steps.

    The descent has converged when the last `window` iterations lowered the value by at most the fraction
    `tol` on average, or when no step lowers it. If the objective raises `OutOfTime`, the point reached so far
    is returned.
    """
    value, gradient = first or objective(x)
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        raise Overflow
    pairs: deque[tuple[Floats, Floats, float]] = deque(maxlen=history)
    gains, scale = deque[float](maxlen=window), 1.0
    for iteration in range(iterations):
        direction = _inverse_hessian(-gradient, pairs, precondition, scale)
        slope, length = float(gradient @ direction), 1.0
        if not np.isfinite(slope):
            raise Overflow
        while True:
            if not -slope * length > max(1e-3 * tol, 1e-25) * abs(value) + 1e-40:
                return Descent(x, value, iteration, converged=True)
            try:
                # Overflow is not an error here, since the line search shortens a step whose objective is not
                # finite.
                with np.errstate(over="ignore", invalid="ignore"):
                    trial, trial_gradient = objective(point := x + (step := length * direction))
            except OutOfTime:
                return Descent(x, value, iteration, converged=False)
            gain = value - trial
            if abs(gain) <= 1e-13 * abs(value):
                # The difference of the two values is lost in rounding, so the decrease is estimated from the
                # directional derivatives at both ends of the step.
                gain = -length * (slope + float(trial_gradient @ direction)) / 2
            # This is Armijo's condition of sufficient decrease. It is false if the objective is NaN.
            if gain >= -1e-4 * length * slope:
                break
            parabola = -slope * length / (2 * (-gain - slope * length)) if np.isfinite(trial) else 0
            length *= min(max(parabola, 0.1), 0.5)
        change = trial_gradient - gradient
        bend, expected = float(step @ change), float(change @ precondition(change))
        if bend > 1e-10 * -slope * length and expected > 0:
            pairs.append((step, change, bend))
            scale = bend / expected
        else:
            # The objective is concave along the step, as it is near a saddle point, so the next step is made
            # longer.
            scale *= 2
        x, value, gradient = point, trial, trial_gradient
        gains.append(gain)
        if len(gains) == window and sum(gains) <= window * tol * abs(value):
            return Descent(x, value, iteration + 1, converged=True)
    return Descent(
        x, value, iterations, converged=False, rate=sum(gains) / max(len(gains), 1) / (abs(value) or 1.0)
    )


def _inverse_hessian(
    gradient: Floats,
    pairs: Sequence[tuple[Floats, Floats, float]],
    precondition: Callable[[Floats], Floats],
    scale: float,
) -> Floats:
    """Multiplies `gradient` by L-BFGS's estimate of the inverse Hessian (the two-loop recursion). It
    overwrites `gradient`.
    """
    axpy, vector, amounts = get_blas_funcs("axpy", (gradient,)), gradient, []
    for step, change, bend in reversed(pairs):
        amounts.append(step @ vector / bend)
        vector = axpy(change, vector, a=-amounts[-1])
    vector = scale * precondition(vector)
    for (step, change, bend), amount in zip(pairs, reversed(amounts), strict=True):
        vector = axpy(step, vector, a=amount - change @ vector / bend)
    return vector

"""Preconditioned L-BFGS that spends about one evaluation an iteration, and never goes uphill."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import get_blas_funcs

from dpoly.errors import OutOfTime, Overflow
from dpoly.linalg.krylov import Floats


@dataclass(frozen=True)
class Descent:
    """`rate` is the share of the value that each of the last iterations gained, or 0 if it has converged."""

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
    """Descend from `x`, where the objective's value and gradient are `first`, if they are known.

    `precondition` applies an estimate of the inverse Hessian, which the last `history` steps improve. The
    descent has converged when the last `window` iterations gained less than `tol` of the value each, or when
    no step gains anything. If the objective runs out of time, the descent ends at the point it has reached.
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
                # A step that overflows is shortened below.
                with np.errstate(over="ignore", invalid="ignore"):
                    trial, trial_gradient = objective(point := x + (step := length * direction))
            except OutOfTime:
                return Descent(x, value, iteration, converged=False)
            gain = value - trial
            if abs(gain) <= 1e-13 * abs(value):  # Rounding hides this gain, so the two slopes estimate it.
                gain = -length * (slope + float(trial_gradient @ direction)) / 2
            if gain >= -1e-4 * length * slope:  # Armijo's condition, which NaN fails.
                break
            parabola = -slope * length / (2 * (-gain - slope * length)) if np.isfinite(trial) else 0
            length *= min(max(parabola, 0.1), 0.5)
        change = trial_gradient - gradient
        bend, expected = float(step @ change), float(change @ precondition(change))
        if bend > 1e-10 * -slope * length and expected > 0:
            pairs.append((step, change, bend))
            scale = bend / expected
        else:  # The objective is concave along the step, as near a saddle, so the next step is longer.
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
    """The two-loop recursion. It overwrites `gradient`."""
    axpy, vector, amounts = get_blas_funcs("axpy", (gradient,)), gradient, []
    for step, change, bend in reversed(pairs):
        amounts.append(step @ vector / bend)
        vector = axpy(change, vector, a=-amounts[-1])
    vector = scale * precondition(vector)
    for (step, change, bend), amount in zip(pairs, reversed(amounts), strict=True):
        vector = axpy(step, vector, a=amount - change @ vector / bend)
    return vector

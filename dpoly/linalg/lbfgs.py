"""Preconditioned L-BFGS that spends about one evaluation an iteration, and never goes uphill."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dpoly.linalg.krylov import Floats

HISTORY_BYTES = 300_000_000
WINDOW = 3  # iterations over which progress is judged


@dataclass(frozen=True)
class Descent:
    x: Floats
    value: float
    iterations: int
    converged: bool


def minimize(
    objective: Callable[[Floats], tuple[float, Floats]],
    x: Floats,
    precondition: Callable[[Floats], Floats],
    iterations: int,
    tol: float,
    first: tuple[float, Floats] | None = None,
) -> Descent:
    """Descend from `x`, where the objective's value and gradient are `first`, if they are known.

    `precondition` applies an estimate of the inverse Hessian. The descent has converged when recent
    iterations gained less than `tol` of the value each, or when no step gains anything.
    """
    value, gradient = first or objective(x)
    pairs: deque[tuple[Floats, Floats, float]] = deque(
        maxlen=int(np.clip(HISTORY_BYTES / 2 / x.nbytes, 3, 20))
    )
    gains, scale = deque[float](maxlen=WINDOW), 1.0
    for iteration in range(iterations):
        direction = -_inverse_hessian(gradient, pairs, precondition, scale)
        slope, length = float(gradient @ direction), 1.0
        while True:
            if not -slope * length > max(1e-3 * tol, 1e-25) * abs(value) + 1e-40:
                return Descent(x, value, iteration, converged=True)
            trial, trial_gradient = objective(x + length * direction)
            gain = value - trial
            if abs(gain) <= 1e-13 * abs(value):  # lost in the values' rounding, but not in the slopes'
                gain = -length * (slope + float(trial_gradient @ direction)) / 2
            if gain >= -1e-4 * length * slope:
                break
            parabola = -slope * length / (2 * (-gain - slope * length)) if np.isfinite(trial) else 0
            length *= min(max(parabola, 0.1), 0.5)
        step, change = length * direction, trial_gradient - gradient
        bend, expected = float(step @ change), float(change @ precondition(change))
        if bend > 1e-10 * -slope * length and expected > 0:
            pairs.append((step, change, bend))
            scale = bend / expected
        else:  # concave along the step, as near a saddle: longer steps pay
            scale *= 2
        x, value, gradient = x + step, trial, trial_gradient
        gains.append(gain)
        if len(gains) == WINDOW and sum(gains) <= WINDOW * tol * abs(value):
            return Descent(x, value, iteration + 1, converged=True)
    return Descent(x, value, iterations, converged=False)


def _inverse_hessian(
    gradient: Floats,
    pairs: Sequence[tuple[Floats, Floats, float]],
    precondition: Callable[[Floats], Floats],
    scale: float,
) -> Floats:
    """The two-loop recursion."""
    vector, amounts = gradient.copy(), []
    for step, change, bend in reversed(pairs):
        amounts.append(step @ vector / bend)
        vector -= amounts[-1] * change
    vector = scale * precondition(vector)
    for (step, change, bend), amount in zip(pairs, reversed(amounts), strict=True):
        vector += (amount - change @ vector / bend) * step
    return vector
